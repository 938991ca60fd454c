"""Encodes the prompts and texts that a user hands to a trainer, in the same way as its training data."""

import dataclasses
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl.algorithms.preference import PreferenceAlgorithm
from jaxrl.algorithms.sft import sft_batch
from jaxrl.data.config import Source
from jaxrl.data.prompts import PromptBatch, encode_all
from jaxrl.data.readers.in_memory import as_sources
from jaxrl.data.readers.sources import read_rows
from jaxrl.data.rows import Row, Rows
from jaxrl.data.sft import SFTEncoder, SFTExample
from jaxrl.errors import ConfigError, DataError
from jaxrl.evaluation.evaluator import serving_bytes
from jaxrl.evaluation.results import number
from jaxrl.inline import InlineObject
from jaxrl.job.job import Job, as_questions
from jaxrl.rollout.generation import Completion, TextGenerator
from jaxrl.rollout.speculation import step_for
from jaxrl.training.loop import TrainLoop

# The rest of `rollout` is about how a step explores, or is sized for one.
_KEPT_IN_GENERATION = {
    "max_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "min_new_tokens",
    "stop_ids",
    "stop_strings",
}


def as_rows(job: Job, prompts: Any, key: str = "prompts") -> Rows:
    """Reads `prompts` as rows to answer."""
    return as_questions(given_rows(job, prompts, key), job.config, job.encoder)


def given_rows(job: Job, prompts: Any, key: str = "prompts") -> Rows:
    """Reads `prompts` as rows. It takes what `data.train` does from Python, or a list of texts and conversations."""
    config = job.config
    if isinstance(prompts, list | tuple):
        records = [
            dict(prompt) if isinstance(prompt, Mapping) else {config.data.prompt_column: prompt} for prompt in prompts
        ]
        source: Any = InlineObject.of(records, key)
    else:
        source = as_sources(prompts, key)
        if not isinstance(source, InlineObject):
            raise DataError(f"{key} is {reprlib.repr(prompts)}; it should be a list of texts, conversations or dicts.")
    reads_pairs = config.algorithm.learns_pairs
    return read_rows(Source(path=source), key, config.data, modules=job.modules, reads_pairs=reads_pairs)


def step_prompts(job: Job, prompts: Any) -> PromptBatch[list[int]]:
    """Returns prompts that can take the place of the data's next ones."""
    rows = as_rows(job, prompts)
    wanted = job.config.rollout.prompts
    if len(rows) != wanted:
        raise DataError(f"prompts has {len(rows)} rows, but a step takes rollout.prompts, which is {wanted}.")
    job.check_rewards_on(rows, needs_scores=False)
    encoded = encode_all(rows, job.stream.encode, job.stream.limit)
    if len(encoded.ids) < wanted:
        place = encoded.too_long[0].place if encoded.too_long else "One of the prompts"
        raise DataError(f"{place} is longer than {job.stream.limit}, or has an image that cannot be read.")
    return encoded


def completions_of(loop: TrainLoop, prompts: Any, seed: int, sampling: dict[str, Any]) -> list[Completion]:
    job = loop.job
    _check_is_language_model(job)
    policy = loop.models.policy.for_evaluation()
    ids = [_prompt_ids(job, row) for row in as_rows(job, prompts)]
    params = policy.inference_model.params(loop.result, job.mesh)
    return TextGenerator(loop.models.saved["model"], job.mesh, job.encoder).complete(
        lambda sampling_params: step_for(policy.inference_model, sampling_params, policy.kernel),
        params,
        ids,
        seed,
        job.config.rollout.model_dump(include=_KEPT_IN_GENERATION) | sampling,
        reserved=serving_bytes(loop.models, loop.plan, job.mesh),
    )


def rewards_of(loop: TrainLoop, prompts: Any, completions: Sequence[str]) -> list[dict[str, Any]]:
    job = loop.job
    config = loop.job.config
    rows = as_rows(job, prompts)
    ids = _completion_ids(job, rows, completions)
    if config.algorithm.trains_reward_model:
        return [{"reward": score, "rewards": {}} for score in _own_scores(loop, rows, completions)]
    job.check_rewards_on(rows, needs_scores=False)
    if config.shaping.dense_rewards and max(map(len, ids)) > config.rollout.max_new_tokens:
        raise DataError("With shaping.dense_rewards, a completion cannot be longer than rollout.max_new_tokens.")
    decoded_rows = list(map(job.encoder.with_decoded_images, rows))
    scores = job.reward_manager(decoded_rows, completions, ids, job.trainer_state(loop.state.progress))
    return [
        {"reward": number(total), "rewards": {label: number(part[index]) for label, part in scores.parts.items()}}
        for index, total in enumerate(scores.total)
    ]


def log_probs_of(loop: TrainLoop, prompts: Any, completions: Sequence[str]) -> list[np.ndarray]:
    job = loop.job
    _check_is_language_model(job)
    rows = as_rows(job, prompts)
    pairs = zip(rows, _completion_ids(job, rows, completions), strict=True)
    examples = [SFTExample(_prompt_ids(job, row), ids, [True] * len(ids)) for row, ids in pairs]
    batch, runner = sft_batch(job, loop.models, examples, examples, is_bare=True)
    log_probs = runner.compute_outputs(loop.result, batch)()
    return [row[:length] for row, length in zip(log_probs, batch.lengths, strict=True)]


def _own_scores(loop: TrainLoop, rows: Rows, completions: Sequence[str]) -> Iterator[float]:
    """Yields the score that the reward model in training gives each completion."""
    assert isinstance(loop.algorithm, PreferenceAlgorithm)
    stream = loop.job.stream
    pairs = []
    for row, text in zip(rows, completions, strict=True):
        pair = stream.encode(dataclasses.replace(row, columns=row.own_columns | {"chosen": text, "rejected": ""}))
        if pair is None or len(pair) > stream.limit.tokens:
            raise DataError(f"{row.place}, with its completion, is longer than {stream.limit}, or cannot be read.")
        pairs.append(pair)
    size = loop.job.config.rollout.prompts
    for start in range(0, len(pairs), size):
        yield from loop.algorithm.measure(loop.state, loop.result, pairs[start : start + size])[
            "chosen_reward"
        ].tolist()


def _check_is_language_model(job: Job) -> None:
    if job.config.algorithm.trains_reward_model:
        raise ConfigError("algorithm.name is reward_model, which predicts no tokens. Use score_texts or evaluate.")


def _prompt_ids(job: Job, row: Row) -> list[int]:
    """Encodes a prompt as training does, with the schemas of the run's tools."""
    encoder = job.environments.encoder_for(row) if job.environments else job.encoder
    encoder.check(row)
    return encoder.encode(row)


def _completion_ids(job: Job, rows: Rows, texts: Any) -> list[list[int]]:
    """Encodes each text as if the model had written it, and then stopped."""
    has_one_each = isinstance(texts, list | tuple) and len(texts) == len(rows)
    if not (has_one_each and all(isinstance(text, str) for text in texts)):
        raise DataError(
            f"completions is {reprlib.repr(texts)}; it should list a text for each of the {len(rows)} prompts."
        )
    end = _end_of_turn(job)
    return [job.encoder.completion_ids(text, f"Completion {place}") + end for place, text in enumerate(texts, 1)]


def _end_of_turn(job: Job) -> list[int]:
    """Returns the stop token with which the chat template ends a turn, if any. It may not be the tokenizer's own."""
    sft_encoder = SFTEncoder(job.encoder, "answer", all_tokens=False, other_stops=job.config.rollout.stop_ids)
    last = sft_encoder(Row("a", {"answer": "a"}, "A trial conversation")).rest[-1]
    return [last] if last in job.encoder.stop_ids.union(sft_encoder.other_stops) else []
