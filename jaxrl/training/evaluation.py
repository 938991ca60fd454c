"""Answers to the evaluation sets, in a run or from a saved model. It changes no training state."""

import dataclasses
import json
import logging
import re
from pathlib import Path

import jax
import numpy as np

from jaxrl.config.sections import Config
from jaxrl.data.rows import Row
from jaxrl.data.sets import DataSets
from jaxrl.errors import ConfigError, FolderError
from jaxrl.models.decoder import Decoder, Params
from jaxrl.reporting import console
from jaxrl.rewards.reward import TrainerState
from jaxrl.rewards.scores import Scores
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.sampler import Rollout, sample
from jaxrl.rollout.sampling import Sampling
from jaxrl.rollout.served import Served
from jaxrl.rollout.sizes import choose_sizes, width_class
from jaxrl.rollout.viewer import tower_work_bytes
from jaxrl.sharding.rules import bytes_per_device
from jaxrl.training.job import EvaluationJob, open_evaluation
from jaxrl.training.networks import choose_kernel, naming_key, open_model
from jaxrl.training.policy import Policy
from jaxrl.training.results import Answers, Evaluation
from jaxrl.training.reward_models import open_graders
from jaxrl.weights import folders
from jaxrl.weights.reading import read_model

logger = logging.getLogger(__name__)


def evaluate_policy(
    job: EvaluationJob, policy: Policy, params: Params, state: TrainerState, reserved: int
) -> Evaluation:
    """`params` are the sampler's copy, and `reserved` is the memory in use on each device, that copy included."""
    config, rows = job.config, [row for prompts in job.eval_sets.values() for row in prompts.rows]

    def answer(settings: RolloutConfig) -> Answers:
        rollout = _complete(job, policy, params, settings, reserved)
        texts = job.encoder.decode(rollout.completions, job.stops.ids)
        scores = _score(job, rows, texts, rollout, state)
        return Answers(texts, rollout.length, rollout.truncated, scores, scores.accuracy(config.eval_reward))

    greedy = answer(config.eval_rollout(greedy=True))
    sampled = answer(config.eval_rollout(greedy=False)) if config.evaluation.samples else None
    return Evaluation(job.eval_sets, rows, config.data.answer_column, greedy, sampled)


def _score(job: EvaluationJob, rows: list[Row], texts: list[str], rollout: Rollout, state: TrainerState) -> Scores:
    """Rewards get images decoded, so of rows that may have any they get as many at once as in a step."""
    size, at_once = rollout.group_size, job.config.rollout.prompts if job.encoder.sees else len(rows)

    def score_from(start: int) -> Scores:
        shown = [row for row in map(job.encoder.shown, rows[start : start + at_once]) for _ in range(size)]
        episodes = slice(start * size, start * size + len(shown))
        return job.scorer(shown, texts[episodes], rollout.completions[episodes], state)

    return Scores.join(list(map(score_from, range(0, len(rows), at_once))))


def _complete(job: EvaluationJob, policy: Policy, params: Params, settings: RolloutConfig, reserved: int) -> Rollout:
    """All sets go through the sampler together, so that it is compiled once and its slots stay full."""
    prompts = [ids for one in job.eval_sets.values() for ids in one.ids]
    settings, longest = settings.model_copy(update={"prompts": len(prompts)}), max(map(len, prompts))
    width = width_class(longest, usual=longest)
    reserved += tower_work_bytes(policy.model, width, job.mesh, job.device.is_cpu, backward=False)
    sizes = choose_sizes(policy.served, settings, width, job.mesh, job.device, reserved)
    step = dataclasses.replace(policy, sampling=Sampling.of(settings)).decode_step
    # The same key at every step, so that two evaluations differ only by their weights.
    return sample(step, sizes, job.mesh, params, prompts, key=jax.random.key(job.config.run.seed), stops=job.stops)


def evaluate_saved_model(config: Config, output: Path | None = None) -> Evaluation:
    """Evaluates `model.path`, shows the results, and writes them and every answer to the folder `output`."""
    if not (config.data.eval or config.data.holdout):
        raise ConfigError("data.eval is missing. Name a file of prompts, or set data.holdout.")
    if config.lora.adapter:
        logger.warning("lora.adapter is where training starts. model.path is evaluated as it is, without it.")
    job, saved = open_evaluation(config, DataSets(config.data, config.run.seed)), open_model(config)
    output = (output or _default_output(config)).expanduser()
    if folders.kind_of(output) == "run":
        raise FolderError(f"--output is {output}, a run with answers of its own. Choose another folder.")
    with folders.writing(output):  # Before the work, not after it.
        output.mkdir(parents=True, exist_ok=True)
        (output / "answers.jsonl").touch()
    count, samples = sum(len(prompts.ids) for prompts in job.eval_sets.values()), config.evaluation.samples
    console.say(f"Answering {count:,} prompts greedily{f', and {samples} more times each' if samples else ''}.")
    model = Decoder(saved.spec, job.device.compute_type(config.model.dtype))
    with naming_key("model.path"):
        params = read_model(saved, job.mesh, model.dtype, for_sampling=True)
    params.pop("draft", None)
    policy = Policy(Served(model), Sampling(), choose_kernel(config, model.dtype, saved))
    reserved = bytes_per_device(params) + sum(it.weight_bytes(job.mesh) for it in open_graders(config, job.device))
    job.scorer.load(reserved)
    evaluation = evaluate_policy(job, policy, params, TrainerState(), reserved)
    evaluation.show(config.model.path)
    _write(evaluation, config, output)
    console.say(f"Every answer is in {output / 'answers.jsonl'}, and the results are in results.json beside it.")
    return evaluation


def _default_output(config: Config) -> Path:
    """A folder for each model, so that a run's answers do not replace those of its base."""
    return Path(config.run.dir) / "evaluate" / "-".join(re.findall(r"\w[\w.-]*", config.model.path))[-100:]


def _write(evaluation: Evaluation, config: Config, folder: Path) -> None:
    metrics = {name: value for name, value in evaluation.metrics.items() if np.isfinite(value)}
    with folders.writing(folder):
        with (folder / "answers.jsonl").open("w", encoding="utf-8") as stream:
            stream.writelines(json.dumps(record, default=str) + "\n" for record in evaluation.records())
        folders.write_json(folder / "results.json", {"metrics": metrics, "config": config.model_dump(mode="json")})
