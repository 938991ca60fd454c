"""A whole run: step, evaluate, log and save, then export."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import jax

from jaxrl.config.checks import check_for_training
from jaxrl.config.sections import Config
from jaxrl.errors import ConfigError, DataError, EpisodeError, RewardError, Stopped
from jaxrl.models.decoder import parameter_count, weight_shapes
from jaxrl.reporting import console
from jaxrl.reporting.health import HealthCheck
from jaxrl.training.export import export
from jaxrl.training.job import Job
from jaxrl.training.results import Evaluation
from jaxrl.training.run_folder import RunFolder
from jaxrl.training.stopping import SIGNALS
from jaxrl.training.trainer import Trainer
from jaxrl.training.update import Metrics
from jaxrl.weights.folders import checkpoints_of, kind_of

# Gets each step's metrics once they are logged. If it returns True, the run is saved and ends there.
Callback = Callable[[Metrics], bool | None]


def train_model(config: Config, callbacks: Sequence[Callback] = ()) -> Path:
    """Trains to `run.steps`, from the last checkpoint if there is one. Returns the folder of the final model."""
    check_for_training(config)
    config = with_fixed_start(config)
    folder = RunFolder(config)
    with folder.locked():
        trainer = Trainer(Job.open(config), folder)
        history = Course(trainer, folder).run(callbacks)
        exported = export(folder.path, trainer.job, trainer.networks, trainer.state)
    say_accuracy(history)
    for title, path in exported.items():
        console.say(f"The {title} is in {path}")
    return exported["trained model"]


def say_accuracy(history: list[Metrics]) -> None:
    if history and history[0]["step"] == 0 and all("eval/accuracy" in history[end] for end in (0, -1)):
        console.say(f"Accuracy went from {history[0]['eval/accuracy']:.3f} to {history[-1]['eval/accuracy']:.3f}.")


def with_fixed_start(config: Config) -> Config:
    """Another run's folder stands for its newest checkpoint, which could be a different one when this run resumes."""
    path = Path(config.model.path).expanduser()
    if kind_of(path) != "run" or not (checkpoints := checkpoints_of(path)):
        return config
    return config.model_copy(update={"model": config.model.model_copy(update={"path": str(checkpoints[-1])})})


@dataclasses.dataclass
class Course:
    """A trainer's steps from its last checkpoint to its end, with the evaluations between them."""

    trainer: Trainer
    folder: RunFolder

    def run(self, callbacks: Sequence[Callback] = (), steps: int | None = None) -> list[Metrics]:
        """Goes on from the trainer's step, to the end or for so many `steps`. Returns the whole history."""
        trainer, folder = self.trainer, self.folder
        with folder.begun(trainer.resolved_config, trainer.state.step) as history, SIGNALS.listening():
            if steps is None:
                _introduce(trainer)
            try:
                self._catch_up_evaluation(history)
                self.prepare()
                self._take_steps(history, callbacks, steps)
            except (ConfigError, DataError, EpisodeError, RewardError, Stopped):
                SIGNALS.hold()
                self._rescue(history)
                raise
        return history

    def _rescue(self, history: list[Metrics]) -> None:
        """Keeps the last whole step, unless the optimiser was at work on it or it has not been logged."""
        state = self.trainer.state
        is_whole = not any(leaf.is_deleted() for leaf in jax.tree.leaves(state))
        if is_whole and history and history[-1]["step"] == state.step > self.folder.saved_step:
            self.folder.save(self.trainer.networks, state)
            console.say(f"Saved step {state.step}. The same command goes on from there.")

    @property
    def has_exams(self) -> bool:
        return bool(self.trainer.job.eval_sets)

    def was_examined(self, line: Metrics) -> bool:
        return "eval/length" in line

    def prepare(self) -> None:
        """Is called before the first step."""

    def examine(self) -> Metrics:
        return self.report(self.trainer.evaluate())

    def report(self, evaluation: Evaluation) -> Metrics:
        state = self.trainer.state
        is_finished = self.trainer.clock.is_finished(state.progress)
        title = "After training" if is_finished else None if state.step else "Before training"
        evaluation.show(title or f"Step {state.step}", examples=4 if title else 0)
        self.folder.journal.log("answers", state.step, list(evaluation.records()))
        return evaluation.metrics

    def _take_steps(self, history: list[Metrics], callbacks: Sequence[Callback], steps: int | None) -> None:
        trainer, folder = self.trainer, self.folder
        run, clock = trainer.job.config.run, trainer.clock
        total = clock.total_steps(trainer.state.progress)
        check_health, last = HealthCheck(total), math.inf if steps is None else trainer.state.step + steps
        with console.progress(trainer.state.step, total) as show_progress:
            while not clock.is_finished(trainer.state.progress) and trainer.state.step < last:
                step = trainer.state.step + 1
                is_traced = step == run.profile_step
                with jax.profiler.trace(folder.path / "profile") if is_traced else contextlib.nullcontext():
                    lesson = trainer.step()
                is_logged = clock.is_due(run.log_every, lesson.progress)
                history.append(lesson.metrics | {"step": step})
                show_progress(history, clock.total_steps(lesson.progress), is_logged)
                try:
                    check_health(history)
                    SIGNALS.release()
                    history[-1] |= self.examine() if self._exam_is_due else {}
                finally:
                    SIGNALS.hold()
                    folder.journal.log("groups", step, lesson.groups)
                    folder.journal.log("metrics", step, history[-1:] if is_logged or self._exam_is_due else [])
                    folder.journal.log("extras", step, [lesson.extras])
                    folder.journal.log("trajectories", step, lesson.trajectories)
                if clock.is_due(run.save_every, lesson.progress):
                    folder.save(trainer.networks, trainer.state)
                SIGNALS.release()
                if any([callback(history[-1]) is True for callback in callbacks]):  # noqa: C419 (all are called)
                    SIGNALS.hold()
                    folder.save(trainer.networks, trainer.state)
                    last = step
                SIGNALS.release()

    def _catch_up_evaluation(self, history: list[Metrics]) -> None:
        """Gives the evaluation before the first step, or one that failed just before the run was saved."""
        step = self.trainer.state.step
        line: Metrics = history[-1] if history and history[-1]["step"] == step else {"step": step}
        if not self.was_examined(line) and self._exam_is_due and (metrics := self.examine()):
            history[:] = [*self.folder.journal.rewind_metrics(step - 1), line | metrics]
            self.folder.journal.log("metrics", step, history[-1:])

    @property
    def _exam_is_due(self) -> bool:
        trainer = self.trainer
        return self.has_exams and trainer.clock.is_due(trainer.job.config.run.eval_every, trainer.state.progress)


def _introduce(trainer: Trainer) -> None:
    job, model, survey = trainer.job, trainer.networks.policy.model, trainer.job.stream.survey
    trained = sum(leaf.size for leaf in jax.tree.leaves(weight_shapes(model).trained))
    size = f"{parameter_count(model.spec):,} parameters" + (f", {trained:,} trained" if model.tuning.is_partial else "")
    console.say(
        f"Training {job.config.model.path} ({size}, {model.dtype}) by {job.config.algorithm.name} "
        f"on {len(job.stream.rows):,} prompts, with {job.mesh.size} x {job.mesh.devices.flat[0].device_kind}."
    )
    if survey.dropped:
        console.say(
            f"{survey.dropped:,} of {survey.dropped + len(survey.rows):,} prompts checked are longer than "
            f"{job.stream.limit}, and are dropped."
        )
    if trainer.state.step:
        console.say(f"Resuming from step {trainer.state.step} of {trainer.clock.total_steps(trainer.state.progress)}.")
