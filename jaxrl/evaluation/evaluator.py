"""Answers the evaluation sets, in a run or from a saved model. It changes no training state."""

import dataclasses
import json
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl.config.memory import MemoryConfig
from jaxrl.config.sections import Config
from jaxrl.credentials import as_stored
from jaxrl.data.batch import RolloutBatch
from jaxrl.data.rows import Row
from jaxrl.data.scores import Scores
from jaxrl.errors import ConfigError, FolderError, error_prefix
from jaxrl.evaluation.results import EvalResult
from jaxrl.job.job import EvaluationJob, data_sets, open_evaluation
from jaxrl.job.storage import RunStorage
from jaxrl.models.decoder import Decoder, Params
from jaxrl.models.trainable import SplitParams
from jaxrl.progress import SlowTask
from jaxrl.reporting import console
from jaxrl.reporting.estimates import with_failures
from jaxrl.rewards.reward import TrainerState
from jaxrl.rewards.scores import with_forfeits
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.engine import Engine
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.rollout.sizes import bucket_length, choose_sizes
from jaxrl.rollout.vision_runner import tower_work_bytes
from jaxrl.sharding import multihost
from jaxrl.sharding.compilation import on_long_wait
from jaxrl.sharding.rules import bytes_per_device
from jaxrl.weights import folders, hub
from jaxrl.weights.loader import read_model
from jaxrl.workers.memory_plan import MemoryPlan
from jaxrl.workers.model_set import ModelSet, choose_kernels, open_model
from jaxrl.workers.policy import Policy
from jaxrl.workers.reward_models.spec import open_reward_models

logger = logging.getLogger(__name__)


def evaluate_weights(
    job: EvaluationJob, models: ModelSet, weights: SplitParams, trainer_state: TrainerState, reserved: int
) -> EvalResult:
    """Evaluates a run's policy with these weights. `reserved` is the memory in use on each device meanwhile."""
    policy = models.policy.for_evaluation()
    return evaluate_policy(job, policy, policy.inference_model.params(weights, job.mesh), trainer_state, reserved)


def serving_bytes(models: ModelSet, plan: MemoryPlan, mesh: Mesh) -> int:
    """Returns what each device holds while a run's result is sampled from."""
    engine_copy = models.policy.for_evaluation().inference_model.copied_bytes(mesh)
    return sum(plan.always.values()) + plan.always["average"] + engine_copy


def evaluate_policy(
    job: EvaluationJob, policy: Policy, params: Params, trainer_state: TrainerState, reserved: int
) -> EvalResult:
    """Answers and scores all sets. `params` are the engine's copy, which `reserved` includes."""
    config = job.config
    rows = [row for prompts in job.eval_sets.values() for row in prompts.rows]
    left_out = [job.reward_manager.recipe(row) for prompts in job.eval_sets.values() for row in prompts.left_out]

    def answer(settings: RolloutConfig) -> RolloutBatch:
        batch = _generate(job, rows, policy, params, settings, reserved)
        scores = _score(job, batch, trainer_state)
        scores = with_forfeits(scores, batch.episode_results, config.scoring.zero_reward_total)
        return dataclasses.replace(batch, scores=scores)

    greedy = answer(config.eval_rollout(greedy=True))
    sampled = answer(config.eval_rollout(greedy=False)) if config.evaluation.samples else None
    return EvalResult(config, job.eval_sets, left_out, greedy, sampled)


def _score(job: EvaluationJob, batch: RolloutBatch, trainer_state: TrainerState) -> Scores:
    """Scores the batch in parts. Rewards may decode images, so they get no more such rows at once than in a step."""
    rows_at_once = job.config.rollout.prompts if job.encoder.is_multimodal else len(batch.rows)
    last_turn_ids = batch.last_turn_ids
    parts = []
    for start in range(0, len(batch.rows), rows_at_once):
        decoded_rows = map(job.encoder.with_decoded_images, batch.rows[start : start + rows_at_once])
        rows = [row for row in decoded_rows for _ in range(batch.group_size)]
        episodes = slice(start * batch.group_size, start * batch.group_size + len(rows))
        results = None if batch.episode_results is None else batch.episode_results[episodes]
        parts.append(job.reward_manager(rows, batch.texts[episodes], last_turn_ids[episodes], trainer_state, results))
        del rows  # Their images make room for the next part's.
    return Scores.concat(parts)


def _generate(
    job: EvaluationJob, rows: list[Row], policy: Policy, params: Params, settings: RolloutConfig, reserved: int
) -> RolloutBatch:
    """Sends all sets through the engine together, so that it is compiled once and its slots stay full."""
    config = job.config
    prompt_ids = [ids for prompts in job.eval_sets.values() for ids in prompts.ids]
    # No more environments are open at once than in a step.
    rows_in_a_step = max(config.rollout.prompts * config.sampled.group_size // settings.group_size, 1)
    rows_at_once = min(rows_in_a_step, len(rows)) if job.environments else len(rows)
    settings = settings.model_copy(update={"prompts": rows_at_once})
    longest_prompt = max(map(len, prompt_ids))
    step = dataclasses.replace(policy, sampling=SamplingParams.of(settings)).decode_step

    def make_engine(prompts: Sequence[Sequence[int]]) -> Engine:
        width = bucket_length(max(map(len, prompts)), longest_prompt)
        context = config.longest_context(settings)
        tower = tower_work_bytes(policy.model, width, job.mesh, job.device.is_cpu, backward=False)
        sizes = choose_sizes(policy.inference_model, settings, width, job.mesh, job.device, reserved + tower, context)
        return Engine(step, params, job.mesh, job.stops, sizes, in_lockstep=job.in_lockstep, on_done=task.advance)

    batches = []
    with SlowTask("Evaluating", len(rows), "prompts") as task:
        for start in range(0, len(rows), rows_at_once):
            part = slice(start, start + rows_at_once)
            # The same keys at every step, so that two evaluations differ only by their weights.
            key = jax.random.fold_in(jax.random.key(config.run.seed), start)
            batches.append(job.generate(make_engine, settings, rows[part], prompt_ids[part], key))
    return RolloutBatch.concat(batches)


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
    """Evaluates `model.path`, and writes the results to `output` or to a folder in `run.dir`."""
    if config.algorithm.trains_reward_model:
        raise ConfigError(
            "algorithm.name is reward_model, which answers no prompts. Its run ranks the pairs of data.eval, and "
            "Trainer.evaluate any others."
        )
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
    job = open_evaluation(config, data_sets(config))
    output = output.expanduser()
    if folders.kind_of(output) == "run":
        raise FolderError(f"--output is {output}, a run with answers of its own. Choose another folder.")
    multihost.on_first(lambda: _create_output(output))
    count = sum(len(prompts.ids) for prompts in job.eval_sets.values())
    samples = config.evaluation.samples
    sampling = f", and {samples} more times each" if samples else ""
    console.print_message(f"Answering {count:,} prompts greedily{sampling}.")
    policy, params = load(job)
    reward_model_bytes = sum(spec.weight_bytes(job.mesh) for spec in open_reward_models(config, job.device))
    reserved = bytes_per_device(params) + reward_model_bytes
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
    """Returns a folder named for the model, so that a run's answers do not replace those of its base."""
    name = "-".join(re.findall(r"\w[\w.-]*", config.model.source))[-100:]
    return RunStorage(config.run.dir).local / "evaluate" / name


def _create_output(folder: Path) -> None:
    """Creates the folder, so that one that cannot be written is found before the work, not after it."""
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
    if answers.episode_results is None:
        return False
    lines = ["Evaluation Results", ""]
    scores = with_failures(evaluation.greedy_grades.score)
    for episode_result, score in zip(answers.episode_results, scores, strict=False):
        lines += ["Conversation:", episode_result.transcript, f"Reward: {score:.4f}", "-" * 40]
    lines += ["", "Final Results", "=" * 40, f"Average Reward: {scores.mean():.4f}", ""]
    (folder / "conversations.txt").write_text("\n".join(lines), encoding="utf-8", errors="backslashreplace")
    return True
