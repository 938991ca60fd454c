"""A whole run: step, evaluate, log and save, then export."""

import contextlib
from pathlib import Path

import jax

from jaxrl.config.checks import check_for_training
from jaxrl.config.sections import Config
from jaxrl.errors import ConfigError, DataError, RewardError
from jaxrl.models.decoder import parameter_count
from jaxrl.reporting import console
from jaxrl.reporting.health import HealthCheck
from jaxrl.training.job import Job
from jaxrl.training.run_folder import RunFolder
from jaxrl.training.trainer import Trainer
from jaxrl.weights.folders import checkpoints_of, kind_of

Metrics = dict[str, float]


def run_training(config: Config) -> Path:
    """Trains to `run.steps`, from the last checkpoint if there is one. Returns the folder of the final model."""
    check_for_training(config)
    config = _with_fixed_start(config)
    folder = RunFolder(config)
    trainer = Trainer(Job.open(config), folder)
    history = folder.begin(trainer.resolved_config)
    _introduce(trainer)
    try:
        _catch_up_evaluation(trainer, folder, history)
        _take_steps(trainer, folder, history)
    except (ConfigError, DataError, RewardError):
        # The last whole step is still here to be kept, unless the optimiser was at work on it.
        if not any(leaf.is_deleted() for leaf in jax.tree.leaves(trainer.state)):
            folder.save(trainer.model, trainer.state)
        raise
    dtype, stop_ids = trainer.policy.model.dtype, trainer.job.encoder.stop_ids
    exported = folder.export(trainer.model, trainer.state.params, dtype, stop_ids)
    if history[0]["step"] == 0 and all("eval/accuracy" in history[end] for end in (0, -1)):
        console.say(f"Accuracy went from {history[0]['eval/accuracy']:.3f} to {history[-1]['eval/accuracy']:.3f}.")
    console.say(f"The trained model is in {exported}")
    return exported


def _with_fixed_start(config: Config) -> Config:
    """Another run's folder stands for its newest checkpoint, which could be a different one when this run resumes."""
    path = Path(config.model.path).expanduser()
    if kind_of(path) != "run" or not (checkpoints := checkpoints_of(path)):
        return config
    return config.model_copy(update={"model": config.model.model_copy(update={"path": str(checkpoints[-1])})})


def _take_steps(trainer: Trainer, folder: RunFolder, history: list[Metrics]) -> None:
    run = trainer.job.config.run
    check_health = HealthCheck(run.steps)
    with console.progress(trainer.state.step, run.steps) as show_progress:
        for step in range(trainer.state.step + 1, run.steps + 1):
            with jax.profiler.trace(folder.path / "profile") if step == run.profile_step else contextlib.nullcontext():
                metrics, extras = trainer.step()
            history.append(metrics | {"step": step})
            show_progress(history)
            check_health(history)
            try:
                history[-1] |= _evaluate_if_due(trainer)
            finally:
                folder.log(step, history[-1], extras)
            if _is_due(step, run.save_every, run.steps):
                folder.save(trainer.model, trainer.state)


def _catch_up_evaluation(trainer: Trainer, folder: RunFolder, history: list[Metrics]) -> None:
    """Gives the evaluation before the first step, or one that failed just before the run was saved."""
    step = trainer.state.step
    line = history[-1] if history and history[-1]["step"] == step else {"step": step}
    if "eval/length" not in line and (metrics := _evaluate_if_due(trainer)):
        history[:] = [*folder.rewind_metrics(step - 1), line | metrics]
        folder.log(step, history[-1], {})


def _evaluate_if_due(trainer: Trainer) -> Metrics:
    config, step = trainer.job.config, trainer.state.step
    if not (trainer.eval_prompts and _is_due(step, config.run.eval_every, config.run.steps)):
        return {}
    evaluation, title = trainer.evaluate(), {0: "Before training", config.run.steps: "After training"}.get(step)
    evaluation.show(title or f"Step {step}", config.data.answer_column, samples=4 if title else 0)
    return evaluation.metrics


def _is_due(step: int, every: int, last: int) -> bool:
    return step in (0, last) or (every > 0 and step % every == 0)


def _introduce(trainer: Trainer) -> None:
    job, survey = trainer.job, trainer.stream.survey
    size = parameter_count(trainer.model.spec)
    console.say(
        f"Training {job.config.model.path} ({size:,} parameters, {trainer.policy.model.dtype}) "
        f"on {len(job.train_rows):,} prompts, with {job.mesh.size} x {job.mesh.devices.flat[0].device_kind}."
    )
    if survey.dropped:
        console.say(
            f"{survey.dropped:,} of {survey.dropped + len(survey.rows):,} prompts checked are longer than "
            f"data.max_prompt_tokens ({job.config.data.max_prompt_tokens}), and are dropped."
        )
    if trainer.state.step:
        console.say(f"Resuming from step {trainer.state.step} of {job.config.run.steps}.")
