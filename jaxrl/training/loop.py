"""A whole run: step, evaluate, log and save, then export."""

import contextlib
from pathlib import Path

import jax

from jaxrl.config.checks import check_for_training
from jaxrl.config.sections import Config
from jaxrl.errors import DataError, RewardError
from jaxrl.models.decoder import parameter_count
from jaxrl.reporting import console
from jaxrl.reporting.health import HealthCheck
from jaxrl.training.job import Job
from jaxrl.training.run_folder import RunFolder
from jaxrl.training.trainer import Trainer


def run_training(config: Config) -> Path:
    """Trains to `run.steps`, from the last checkpoint if there is one. Returns the folder of the final model."""
    check_for_training(config)
    folder = RunFolder(config)
    trainer = Trainer(Job.open(config), folder)
    run, history, check_health = config.run, folder.begin(trainer.resolved_config), HealthCheck(config.run.steps)
    _introduce(trainer)
    if trainer.eval_prompts and not history:
        history.append(_evaluate(trainer, "Before training", samples=4))
        folder.log(0, history[-1], {})

    with console.progress(trainer.state.step, run.steps) as show_progress:
        for step in range(trainer.state.step + 1, run.steps + 1):
            try:
                with (
                    jax.profiler.trace(folder.path / "profile")
                    if step == run.profile_step
                    else contextlib.nullcontext()
                ):
                    metrics, extras = trainer.step()
            except (DataError, RewardError):
                # These come before the update, so the last whole step is still here to be kept.
                folder.save(trainer.model, trainer.state)
                raise
            history.append(metrics | {"step": step})
            show_progress(history)
            check_health(history)
            if trainer.eval_prompts and step == run.steps:
                history[-1] |= _evaluate(trainer, "After training", samples=4)
            elif trainer.eval_prompts and _is_due(step, run.eval_every):
                history[-1] |= _evaluate(trainer, f"Step {step}", samples=0)
            folder.log(step, history[-1], extras)
            if step == run.steps or _is_due(step, run.save_every):
                folder.save(trainer.model, trainer.state)

    exported = folder.export(
        trainer.model, trainer.state.params, trainer.policy.model.dtype, trainer.job.encoder.stop_ids
    )
    if accuracies := [entry["eval/accuracy"] for entry in history if "eval/accuracy" in entry]:
        console.say(f"Accuracy went from {accuracies[0]:.3f} to {accuracies[-1]:.3f}.")
    console.say(f"The trained model is in {exported}")
    return exported


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _evaluate(trainer: Trainer, title: str, *, samples: int) -> dict[str, float]:
    evaluation = trainer.evaluate()
    evaluation.show(title, trainer.job.config.data.answer_column, samples)
    return evaluation.metrics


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
