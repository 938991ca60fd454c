"""A whole run: step, evaluate, log and save, then export."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import jax

from jaxrl.checkpoint.changes import Versions, changed_code, kind_of_change, scores_differ
from jaxrl.checkpoint.export import serving_advice
from jaxrl.checkpoint.start import with_fixed_start
from jaxrl.config.checks import check_for_training
from jaxrl.config.sections import Config
from jaxrl.errors import ConfigError, FolderError, HostError, Stopped, TrainingError, suggest
from jaxrl.evaluation.results import EvalResult
from jaxrl.job.job import Job
from jaxrl.models.decoder import parameter_count, weight_shapes
from jaxrl.reporting import console
from jaxrl.reporting.change_log import last_change, read_changes
from jaxrl.reporting.health import HealthCheck
from jaxrl.sharding import multihost
from jaxrl.sharding.compilation import on_long_wait
from jaxrl.sharding.signals import SIGNALS
from jaxrl.training.run_folder import RunFolder, scores_in
from jaxrl.training.step import Trainer
from jaxrl.user_code import describe_exception
from jaxrl.workers.update import Metrics, TrainBatch

logger = logging.getLogger(__name__)
# Gets each step's metrics once they are logged. If it returns True, the run is saved and ends there.
Callback = Callable[[Metrics], bool | None]


def train_model(config: Config, callbacks: Sequence[Callback] = ()) -> Path:
    """Trains to `run.steps`, from the last checkpoint if there is one. Returns the folder of the final model."""
    config = with_fixed_start(config)
    check_for_training(config)
    folder = RunFolder(config)
    with folder.locked():
        course = Course(Trainer(Job.open(config), folder, will_train=True), folder)
        history = course.run(callbacks)
        if not course.exported:  # A callback ended the run early.
            course.export()
    if course.has_eval:
        print_accuracy(history, folder)
    for title, path in course.exported.items():
        console.print_message(f"The {title} is in {path}")
    if advice := serving_advice(course.exported, course.trainer.models.policy.model.dtype):
        console.print_message(advice)
    if (best := folder.checkpoints.best_step) is not None:
        console.print_message(f"The best checkpoint by {config.run.keep_best} is {folder.checkpoints.path / str(best)}")
    return course.exported["trained model"]


def print_accuracy(history: list[Metrics], folder: RunFolder) -> None:
    if not history or "eval/accuracy" not in history[-1]:
        return
    accuracy = history[-1]["eval/accuracy"]
    if changed_at := last_change(read_changes(folder.storage.local), "evaluation"):
        console.print_message(f"Accuracy is {accuracy:.3f}. Before step {changed_at}, it was measured another way.")
    elif history[0]["step"] == 0 and "eval/accuracy" in history[0]:
        console.print_message(f"Accuracy went from {history[0]['eval/accuracy']:.3f} to {accuracy:.3f}.")


@dataclasses.dataclass
class Course:
    """A trainer's steps from its last checkpoint to its end, with the evaluations between them."""

    trainer: Trainer
    folder: RunFolder
    stopped_by_callback: bool = dataclasses.field(default=False, init=False)
    """Whether a callback has ended a `run`."""
    exported: dict[str, Path] = dataclasses.field(default_factory=dict, init=False)
    """The folders of the result, by what they hold, after `export`. A `run` that reaches the end calls that."""

    def __post_init__(self) -> None:
        self.folder.versions = Versions.of(self.trainer.job)

    def run(self, callbacks: Sequence[Callback] = (), steps: int | None = None) -> list[Metrics]:
        """Goes on from the trainer's step, to the end or for so many `steps`. Returns the whole history."""
        trainer = self.trainer
        folder = self.folder
        with (
            SIGNALS.listening(),
            on_long_wait(console.print_compiling),
            folder.begun(trainer.resolved_config, trainer.state.step) as history,
        ):
            if steps is None:
                _introduce(trainer)
            try:
                self._catch_up_changes(history)
                folder.checkpoints.prune()
                self._catch_up_evaluation(history)
                self.prepare()
                self._take_steps(history, callbacks, math.inf if steps is None else trainer.state.step + steps)
                self._conclude()
            except (FolderError, HostError, TrainingError):  # There is nowhere to save to, or nothing worth saving.
                raise
            except (Exception, SystemExit, Stopped) as error:
                SIGNALS.hold()
                if multihost.raised_on_all_hosts(error):
                    self._rescue(history)
                    # A scheduler signals a reward's processes too. Their failure is then part of the stop.
                    SIGNALS.release()
                raise
        return history

    def _take_steps(self, history: list[Metrics], callbacks: Sequence[Callback], last: float) -> None:
        """Signals are held from the optimiser's first change until the step is logged, and during a save."""
        trainer = self.trainer
        schedule = self.trainer.schedule
        run = self.trainer.job.config.run
        with console.progress(trainer.state.step, schedule.total_steps(trainer.state.progress)) as show_progress:
            while not self._is_finished and trainer.state.step < last:
                with self._profiled():
                    train_batch = trainer.step()
                history.append(line := train_batch.metrics | {"step": trainer.state.step})
                show_progress(history, schedule.total_steps(train_batch.progress), self._is_due(run.log_every))
                try:
                    self._check_health(history)
                    SIGNALS.release()
                    line |= self.evaluate() if self._eval_is_due else {}
                finally:
                    SIGNALS.hold()
                    self._log(line, train_batch)
                self._store(line)
                SIGNALS.release()
                if _call_back(callbacks, line):
                    SIGNALS.hold()
                    self.folder.save(trainer.models, trainer.state)
                    last = trainer.state.step
                    self.stopped_by_callback = True
                SIGNALS.release()

    def _conclude(self) -> None:
        """A stop waits for this, since the last steps are nowhere else until it is done."""
        SIGNALS.hold()
        self.folder.checkpoints.wait()
        if self._is_finished:
            self.export()
        SIGNALS.release()

    def export(self) -> None:
        self.exported = self.folder.export(self.trainer.job, self.trainer.models, self.trainer.state, is_final=True)

    @functools.cached_property
    def _check_health(self) -> HealthCheck:
        """One for all calls of `run`, so that a loop of single steps is warned only once."""
        return HealthCheck(self.trainer.schedule.total_steps(self.trainer.state.progress))

    def _log(self, line: Metrics, train_batch: TrainBatch) -> None:
        step = self.trainer.state.step
        is_logged = self._is_due(self.trainer.job.config.run.log_every)
        self.folder.log("groups", step, train_batch.groups)
        self.folder.log("metrics", step, [line] if is_logged or self._eval_is_due else [])
        self.folder.log("extras", step, [train_batch.extras])
        self.folder.log("trajectories", step, train_batch.trajectories)

    def _store(self, line: Metrics) -> None:
        """The export comes first, since a run that is resumed from the checkpoint does not come back to it."""
        trainer = self.trainer
        folder = self.folder
        run = self.trainer.job.config.run
        self._export_if_due()
        if (
            self._is_due(run.save_every)
            or folder.checkpoints.would_be_best(line)
            or trainer.state.step in folder.checkpoints.kept
        ):
            folder.save(trainer.models, trainer.state, line, is_last=self._is_finished, block=False)
        else:
            folder.checkpoints.wait(block=False)

    def _export_if_due(self) -> None:
        trainer = self.trainer
        every = self.trainer.job.config.run.export_every
        is_new = trainer.state.step not in (*self.folder.checkpoints.kept, self.folder.exported_step)
        if is_new and not self._is_finished and self._is_due(every):
            self.folder.export(trainer.job, trainer.models, trainer.state, is_final=False)

    def _rescue(self, history: list[Metrics]) -> None:
        """Keeps the last whole step, unless the optimiser was at work on it or it has not been logged."""
        trainer = self.trainer
        state = self.trainer.state
        is_whole = not any(leaf.is_deleted() for leaf in jax.tree.leaves(state))
        if not (is_whole and history and history[-1]["step"] == state.step > self.folder.checkpoints.step):
            return
        if trainer.job.config.run.keep_checkpoints:
            self._export_if_due()
            self.folder.save(trainer.models, state)
            console.print_message(f"Saved step {state.step}. The same command goes on from there.")
        elif self.folder.exported_step != state.step:
            written = self.folder.export(trainer.job, trainer.models, state, is_final=False)
            console.print_message(f"The model of step {state.step} is in {written['trained model']}")

    def _catch_up_changes(self, history: list[Metrics]) -> None:
        """Remarks on code that has changed since the checkpoint, and renews the scores of another evaluation."""
        checkpoints = self.folder.checkpoints
        versions = self.folder.versions
        step = self.trainer.state.step
        if not step or step not in checkpoints.kept:
            return
        before = checkpoints.kept[step]
        for title in changed_code(before.code, versions.code):
            logger.warning("The code or data of %s has changed since step %d. The run goes on with it.", title, step)
            self.folder.log("changes", step, [{"changed": kind_of_change(title)}])
        for earlier in checkpoints.outdated(versions.evaluation):
            console.print_message(f"Evaluating step {earlier} again, to choose the best.")
            checkpoints.update_metadata(
                earlier, metrics=scores_in(self.examine_checkpoint(earlier)), evaluation=versions.evaluation
            )
        if before.evaluation != versions.evaluation and self.has_eval and any(map(scores_in, history)):
            checkpoints.update_metadata(step, metrics={})
            # Where a checkpoint does not say how it was evaluated, only other scores show that this has changed.
            if self._evaluate_again(history) or before.evaluation:
                logger.warning("The evaluation has changed since step %d. Earlier scores do not compare.", step)
                self.folder.log("changes", step, [{"changed": "evaluation"}])
        checkpoints.update_metadata(step, **dataclasses.asdict(versions))

    def _evaluate_again(self, history: list[Metrics]) -> bool:
        """Renews this step's evaluation, if it had one. Returns whether the scores differ."""
        line = _line_of(self.trainer.state.step, history)
        if not (old := scores_in(line)):
            return False
        self.folder.forget_answers(self.trainer.state.step)
        new = self.evaluate()
        self._replace_line(history, {key: value for key, value in line.items() if key not in old} | new)
        return scores_differ(old, new)

    def _replace_line(self, history: list[Metrics], line: Metrics) -> None:
        step = self.trainer.state.step
        history[:] = [*self.folder.rewind_metrics(step - 1), line]
        self.folder.log("metrics", step, [line])

    def _catch_up_evaluation(self, history: list[Metrics]) -> None:
        """Gives the evaluation before the first step, or one that failed just before the run was saved."""
        step = self.trainer.state.step
        line = _line_of(step, history)
        if not self.was_evaluated(line) and self._eval_is_due and (metrics := self.evaluate()):
            self._replace_line(history, line := line | metrics)
        if step:
            SIGNALS.hold()
            self._store(line)
            SIGNALS.release()

    @property
    def has_eval(self) -> bool:
        return bool(self.trainer.job.eval_sets)

    def was_evaluated(self, line: Metrics) -> bool:
        return "eval/length" in line

    def prepare(self) -> None:
        """Is called before the first step."""

    def evaluate(self) -> Metrics:
        metrics = self.report(self.trainer.evaluate())
        best_by = self.trainer.job.config.run.keep_best
        if best_by and (name := best_by.removeprefix("-")) not in metrics:
            raise ConfigError(f"run.keep_best is {best_by!r}, which the evaluation lacks. {suggest(name, metrics)}")
        return metrics

    def examine_checkpoint(self, step: int) -> Metrics:
        return self.trainer.evaluate_checkpoint(self.folder.checkpoints.path / str(step)).metrics

    def report(self, evaluation: EvalResult) -> Metrics:
        step = self.trainer.state.step
        title = "After training" if self._is_finished else None if step else "Before training"
        evaluation.show(title or f"Step {step}", examples=4 if title else 0)
        self.folder.log("answers", step, list(evaluation.records()))
        return evaluation.metrics

    def _profiled(self) -> contextlib.AbstractContextManager:
        is_traced = self.trainer.state.step + 1 == self.trainer.job.config.run.profile_step
        return jax.profiler.trace(self.folder.storage.local / "profile") if is_traced else contextlib.nullcontext()

    def _is_due(self, every: int | str) -> bool:
        return self.trainer.schedule.is_due(every, self.trainer.state.progress)

    @property
    def _is_finished(self) -> bool:
        return self.trainer.schedule.is_finished(self.trainer.state.progress)

    @property
    def _eval_is_due(self) -> bool:
        return self.has_eval and self._is_due(self.trainer.job.config.run.eval_every)


def _line_of(step: int, history: list[Metrics]) -> Metrics:
    return history[-1] if history and history[-1]["step"] == step else {"step": step}


def _call_back(callbacks: Sequence[Callback], line: Metrics) -> bool:
    """Returns whether one of them ends the run. If one raises, all hosts do, so that they can still save together."""
    verdicts = list[bool]()
    failure = None
    try:
        verdicts = [callback(line) is True for callback in callbacks]
    except (Exception, SystemExit) as error:  # noqa: BLE001 (it is raised below)
        failure = error
    outcomes = multihost.gather(lambda: (any(verdicts), failure and describe_exception(failure)))
    if multihost.count() == 1 and failure:
        raise failure
    for host, (_, description) in enumerate(outcomes):
        if description:
            shared = ConfigError(f"On host {host}, a callback raised {description}")
            shared.is_on_all_hosts = True
            raise shared from failure
    return any(ends for ends, _ in outcomes)


def _introduce(trainer: Trainer) -> None:
    job = trainer.job
    model = trainer.models.policy.model
    length_sample = trainer.job.stream.length_sample
    trained = sum(leaf.size for leaf in jax.tree.leaves(weight_shapes(model).trained))
    size = f"{parameter_count(model.spec):,} parameters" + (f", {trained:,} trained" if model.tuning.is_partial else "")
    console.print_message(
        f"Training {job.config.model.path} ({size}, {model.dtype}) by {job.config.algorithm.name} "
        f"on {len(job.stream.rows):,} prompts, with {job.mesh.size} x {job.mesh.devices.flat[0].device_kind}."
    )
    if length_sample.dropped:
        console.print_message(
            f"{length_sample.dropped:,} of {length_sample.dropped + len(length_sample.rows):,} prompts checked are longer than "
            f"{job.stream.limit}, and are dropped."
        )
    if trainer.state.step:
        console.print_message(
            f"Resuming from step {trainer.state.step} of {trainer.schedule.total_steps(trainer.state.progress)}."
        )
