"""Answers to the evaluation sets, in a run or from a saved model. It changes no training state."""

import dataclasses
import json
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

from jaxrl.config.memory import MemoryConfig
from jaxrl.config.sections import Config
from jaxrl.credentials import as_stored
from jaxrl.data.datasets import DataSets
from jaxrl.data.rows import Row
from jaxrl.errors import ConfigError, FolderError, error_prefix
from jaxrl.evaluation.results import Answers, EvalResult
from jaxrl.job.job import EvaluationJob, open_evaluation
from jaxrl.job.storage import RunStorage
from jaxrl.models.decoder import Decoder, Params
from jaxrl.reporting import console
from jaxrl.reporting.estimates import with_failures
from jaxrl.rewards.config import RewardConfig
from jaxrl.rewards.correctness import CHECKERS
from jaxrl.rewards.reward import TrainerState
from jaxrl.rewards.scores import Scores
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.episodes import Player, last_replies
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.requests import Rollout
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.rollout.sizes import EngineSizes, bucket_length, choose_sizes
from jaxrl.rollout.vision_runner import tower_work_bytes
from jaxrl.sharding import multihost
from jaxrl.sharding.compilation import on_long_wait
from jaxrl.sharding.rules import bytes_per_device
from jaxrl.weights import folders, hub
from jaxrl.weights.loader import read_model
from jaxrl.workers.model_set import choose_kernels, open_model
from jaxrl.workers.policy import Policy
from jaxrl.workers.reward_models.spec import open_reward_models

logger = logging.getLogger(__name__)


def evaluate_policy(
    job: EvaluationJob, policy: Policy, params: Params, state: TrainerState, reserved: int
) -> EvalResult:
    """`params` are the sampler's copy, and `reserved` is the memory in use on each device, that copy included."""
    config = job.config
    rows = [row for prompts in job.eval_sets.values() for row in prompts.rows]
    unanswered = [job.reward_manager.recipe(row) for prompts in job.eval_sets.values() for row in prompts.left_out]

    def answer(settings: RolloutConfig) -> Answers:
        rollout = _complete(job, rows, policy, params, settings, reserved)
        texts = last_replies(job, rollout)
        scores = _score(job, rows, texts, rollout, state)
        scores = scores.with_forfeits(rollout.episode_results, config.scoring.total_of_nothing)
        scores = scores.with_unscored([recipe for recipe in unanswered for _ in range(settings.group_size)])
        return Answers(texts, rollout, scores, *_accuracy(scores, config))

    greedy = answer(config.eval_rollout(greedy=True))
    sampled = answer(config.eval_rollout(greedy=False)) if config.evaluation.samples else None
    return EvalResult(job.eval_sets, rows, config.data.answer_column, greedy, sampled, config.scoring.total_of_nothing)


def _accuracy(scores: Scores, config: Config) -> tuple[np.ndarray, np.ndarray]:
    """A reward that was only guessed to judge correctness is not believed once it scores outside 0 to 1."""

    def is_believed(reward: RewardConfig) -> bool:
        part = scores.parts[reward.label]
        is_known = reward.name in CHECKERS or reward.label == config.eval_reward or config.run.keeps_most_accurate
        return is_known or not ((part < 0) | (part > 1)).any()

    values, is_judged = scores.correctness(config.rewards, config.eval_reward)
    _, has_believed = scores.correctness(list(filter(is_believed, config.rewards)), config.eval_reward)
    is_judged &= has_believed
    return np.where(is_judged, values, np.nan), is_judged


def _score(job: EvaluationJob, rows: list[Row], texts: list[str], rollout: Rollout, state: TrainerState) -> Scores:
    """Rewards get images decoded, so of rows that may have any they get as many at once as in a step."""
    size = rollout.group_size
    at_once = job.config.rollout.prompts if job.encoder.sees else len(rows)

    def score_from(start: int) -> Scores:
        shown = [
            row for row in map(job.encoder.with_decoded_images, rows[start : start + at_once]) for _ in range(size)
        ]
        episodes = slice(start * size, start * size + len(shown))
        episode_results = None if rollout.episode_results is None else rollout.episode_results[episodes]
        return job.reward_manager(shown, texts[episodes], rollout.last_turns[episodes], state, episode_results)

    return Scores.join(list(map(score_from, range(0, len(rows), at_once))))


def _complete(
    job: EvaluationJob, rows: list[Row], policy: Policy, params: Params, settings: RolloutConfig, reserved: int
) -> Rollout:
    """All sets go through the sampler together, so that it is compiled once and its slots stay full."""
    config = job.config
    prompts = [ids for one in job.eval_sets.values() for ids in one.ids]
    # No more environments are open at once than in a step.
    in_a_step = max(config.rollout.prompts * config.sampled.group_size // settings.group_size, 1)
    at_once = min(in_a_step, len(rows)) if job.environments else len(rows)
    settings = settings.model_copy(update={"prompts": at_once})
    usual = max(map(len, prompts))

    def sizes(prompts: Sequence[Sequence[int]]) -> EngineSizes:
        width = bucket_length(max(map(len, prompts)), usual)
        context = config.longest_context(settings)
        tower = tower_work_bytes(policy.model, width, job.mesh, job.device.is_cpu, backward=False)
        return choose_sizes(policy.inference_model, settings, width, job.mesh, job.device, reserved + tower, context)

    play = Player(
        job, settings, dataclasses.replace(policy, sampling=SamplingParams.of(settings)).decode_step, params, sizes
    )
    # The same keys at every step, so that two evaluations differ only by their weights.
    key = jax.random.key(config.run.seed)
    parts = [slice(at, at + at_once) for at in range(0, len(rows), at_once)]
    return Rollout.join([play(rows[part], prompts[part], jax.random.fold_in(key, part.start)) for part in parts])


def _load_model(job: EvaluationJob) -> tuple[Policy, Params]:
    config = job.config
    saved = open_model(job.config)
    kernels = choose_kernels(config, job.device, saved)
    model = Decoder(saved.spec, job.device.compute_type(config.model.dtype), expert_kernel=kernels.experts)
    with error_prefix("model.path"):
        params = read_model(saved, job.mesh, model.dtype, for_sampling=True)
    params.pop("draft", None)
    return Policy(InferenceModel(model), SamplingParams(), kernels.attention), params


def evaluate_saved_model(config: Config, output: Path | None = None) -> EvalResult:
    if config.memory != MemoryConfig():
        logger.warning("model.path is evaluated bare. For a trained memory, give its run's folder as model.path.")
    output = output or _default_output(config)
    title = config.model.source
    with error_prefix("model.path"):
        path, commit = hub.split(hub.pinned(config.model.source))
    model = config.model.model_copy(update={"path": path, "revision": commit})
    return evaluate_saved(config.model_copy(update={"model": model}), output, title, _load_model, write_conversations)


def evaluate_saved(
    config: Config,
    output: Path,
    title: str,
    load: Callable[[EvaluationJob], tuple[Policy, Params]],
    write_more: Callable[[EvalResult, Path], object],
) -> EvalResult:
    """Evaluates what `load` gives, shows the results, and writes them and every answer to the folder `output`."""
    if not (config.data.eval or config.data.holdout):
        raise ConfigError("data.eval is missing. Name a file of prompts, or set data.holdout.")
    if config.lora.adapter:
        logger.warning("lora.adapter is where training starts. model.path is evaluated as it is, without it.")
    job = open_evaluation(config, DataSets(config.data, config.run.seed, vision=config.vision))
    output = output.expanduser()
    if folders.kind_of(output) == "run":
        raise FolderError(f"--output is {output}, a run with answers of its own. Choose another folder.")
    multihost.on_first(lambda: _claim(output))
    count = sum(len(prompts.ids) for prompts in job.eval_sets.values())
    samples = config.evaluation.samples
    console.print_message(
        f"Answering {count:,} prompts greedily{f', and {samples} more times each' if samples else ''}."
    )
    policy, params = load(job)
    reserved = bytes_per_device(params) + sum(
        it.weight_bytes(job.mesh) for it in open_reward_models(config, job.device)
    )
    job.reward_manager.load(reserved)
    with on_long_wait(console.print_compiling):
        evaluation = evaluate_policy(job, policy, params, TrainerState(), reserved)
    evaluation.show(title)
    multihost.on_first(lambda: _write(evaluation, config, output, write_more))
    console.print_message(
        f"Every answer is in {output / 'answers.jsonl'}, and the results are in results.json beside it."
    )
    return evaluation


def _default_output(config: Config) -> Path:
    """A folder for each model, so that a run's answers do not replace those of its base."""
    return (
        RunStorage(config.run.dir).local / "evaluate" / "-".join(re.findall(r"\w[\w.-]*", config.model.source))[-100:]
    )


def _claim(folder: Path) -> None:
    """A folder that cannot be written is found before the work, not after it."""
    with folders.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "answers.jsonl").touch()


def _write(
    evaluation: EvalResult, config: Config, folder: Path, write_more: Callable[[EvalResult, Path], object]
) -> None:
    metrics = {name: value for name, value in evaluation.metrics.items() if np.isfinite(value)}
    with folders.writing(folder):
        with (folder / "answers.jsonl").open("w", encoding="utf-8") as stream:
            stream.writelines(json.dumps(record, default=str) + "\n" for record in evaluation.records())
        settings = as_stored(config.model_dump(mode="json"))
        folders.write_json(folder / "results.json", {"metrics": metrics, "config": settings})
        write_more(evaluation, folder)


def write_conversations(evaluation: EvalResult, folder: Path) -> bool:
    """Writes the greedy episodes in MemGen's layout. Returns whether there are any, which takes an environment."""
    answers = evaluation.greedy
    if answers.rollout.episode_results is None:
        return False
    lines = ["Evaluation Results", ""]
    scores = with_failures(answers.score)
    for episode_result, score in zip(answers.rollout.episode_results, scores, strict=False):
        lines += ["Conversation:", episode_result.transcript, f"Reward: {score:.4f}", "-" * 40]
    lines += ["", "Final Results", "=" * 40, f"Average Reward: {scores.mean():.4f}", ""]
    (folder / "conversations.txt").write_text("\n".join(lines), encoding="utf-8", errors="backslashreplace")
    return True
