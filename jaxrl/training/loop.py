"""Runs a whole job: step, evaluate, log and save, and at the end export."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import jax

from jaxrl.algorithms.algorithm import Algorithm
from jaxrl.algorithms.sft import SFTAlgorithm, with_pretraining
from jaxrl.algorithms.validation import describe_validation, validate
from jaxrl.checkpoint.changes import CodeVersions
from jaxrl.checkpoint.export import serving_advice
from jaxrl.checkpoint.start import with_fixed_start, with_hub_commits
from jaxrl.checkpoint.state import read_progress, read_result
from jaxrl.config.checks import check_for_training
from jaxrl.config.sections import Config, with_values
from jaxrl.errors import ConfigError, FolderError, HostError, Stopped, TrainingError, suggest
from jaxrl.evaluation.evaluator import evaluate_weights, serving_bytes
from jaxrl.evaluation.results import EvalResult
from jaxrl.job.job import EvaluationJob, Job
from jaxrl.models.trainable import SplitParams
from jaxrl.reporting import console
from jaxrl.reporting.health import HealthCheck
from jaxrl.reporting.stopwatch import Stopwatch
from jaxrl.sharding import multihost
from jaxrl.sharding.compilation import on_long_wait
from jaxrl.sharding.devices import GIB, oom_hint
from jaxrl.sharding.rules import bytes_per_device
from jaxrl.sharding.signals import SIGNALS
from jaxrl.training.callbacks import Callback, run_callbacks
from jaxrl.training.changed_run import record_changes
from jaxrl.training.messages import print_accuracy, print_introduction
from jaxrl.training.precompile import compile_ahead
from jaxrl.training.resolved_config import resolve_config
from jaxrl.training.run_folder import RunFolder, metrics_at
from jaxrl.training.step import make_algorithm, train_step
from jaxrl.workers.memory_plan import SHRINK_THE_JOB, check_plan, plan_memory, usual_workload
from jaxrl.workers.state import initial_state
from jaxrl.workers.update import Metrics, TrainBatch

logger = logging.getLogger(__name__)


def train_model(config: Config, callbacks: Sequence[Callback] = ()) -> Path:
    """Trains to `run.steps`, from the last checkpoint if there is one. Returns the folder of the final model."""
    config = with_fixed_start(config)
    check_for_training(config)
    config = with_hub_commits(config)
    folder = RunFolder(config)
    with folder.locked(), contextlib.closing(make_algorithm(Job.open(config))) as algorithm:
        loop = TrainLoop(algorithm, folder, will_train=True)
        history = loop.run(callbacks)
        if not loop.exported:  # A callback ended the run early.
            loop.export()

    if loop.job.eval_sets:
        print_accuracy(history, folder)
    for title, path in loop.exported.items():
        console.print_message(f"The {title} is in {path}")
    advice = serving_advice(loop.exported, loop.models.policy.model.dtype)
    if advice:
        console.print_message(advice)
    if folder.checkpoints.best_step is not None:
        best = folder.checkpoints.path / str(folder.checkpoints.best_step)
        console.print_message(f"The best checkpoint by {config.run.keep_best} is {best}")
    return loop.exported["trained model"]


class TrainLoop:
    """Holds a run's state, and takes an algorithm's steps from the last checkpoint to the end."""

    def __init__(
        self, algorithm: Algorithm, folder: RunFolder, *, will_train: bool = False, versions: CodeVersions | None = None
    ):
        """Plans the memory and loads the models. If it `will_train`, a step's programs compile meanwhile."""
        self.algorithm = algorithm
        job = algorithm.job
        self.job = job
        self.models = algorithm.models
        self.folder = folder
        self.stopped_by_callback = False
        self.exported: dict[str, Path] = {}
        """The folders of the result, by what they hold, once it has been exported."""

        workload = usual_workload(job.config, job.stream.length_sample)
        self.plan = plan_memory(job.config, self.models, workload, job.mesh, job.device)
        check_plan(job.config, self.plan)
        folder.check_inputs(job, self.models)
        folder.versions = versions or CodeVersions.of(job)
        if self.plan.peak > job.device.memory:
            needed = self.plan.peak / GIB
            usable = job.device.memory / GIB
            logger.warning(
                "This needs about %.1f GiB a device, of %.1f; if it fails, %s.", needed, usable, SHRINK_THE_JOB
            )
        if will_train and not folder.checkpoints.step:
            compile_ahead(job, self.models, self.plan)
        job.reward_manager.load(sum(self.plan.always.values()))
        self.load_state()

    def load_state(self) -> None:
        """Reads the weights, and then the folder's newest checkpoint if it has one."""
        state = initial_state(self.job.config, self.models, self.job.mesh)
        self.state = self.folder.restore(state, self.models)

    def run(
        self, callbacks: Sequence[Callback] = (), steps: int | None = None, algorithm: Algorithm | None = None
    ) -> list[Metrics]:
        """Trains to the end of the run, or for so many `steps`. Returns the metrics of all its steps so far.

        Another `algorithm` may prepare these steps, as when a user's own loop has sampled already.
        """
        with (
            SIGNALS.listening(),
            on_long_wait(console.print_compiling),
            self.folder.opened(resolve_config(self.job, self.models, self.plan), self.state.step) as history,
        ):
            if steps is None:
                print_introduction(self.job, self.models.policy.model, self.state.progress)
            last_step = math.inf if steps is None else self.state.step + steps
            try:
                self.before_steps(history)
                self._take_steps(history, callbacks, last_step, algorithm or self.algorithm)
                with SIGNALS.deferred():  # The last steps are nowhere else until this is done.
                    self.folder.checkpoints.wait()
                    if self.is_finished:
                        self.export()
            except (FolderError, HostError, TrainingError):  # There is nowhere to save to, or nothing worth saving.
                raise
            except (Exception, SystemExit, Stopped) as error:
                if multihost.raised_on_all_hosts(error):
                    # A scheduler signals a reward's processes too. Their failure then ends as the stop that it was.
                    with SIGNALS.deferred():
                        self._save_after_failure(history)
                raise
        return history

    def _take_steps(
        self, history: list[Metrics], callbacks: Sequence[Callback], last_step: float, algorithm: Algorithm
    ) -> None:
        schedule = self.job.schedule
        with console.progress(self.state.step, schedule.total_steps(self.state.progress)) as show_progress:
            while not self.is_finished and self.state.step < last_step:
                # Ctrl-C takes effect at once while the step samples or is evaluated, and otherwise once it is logged.
                with SIGNALS.deferred():
                    with self._profiled():
                        batch = self.step(algorithm)
                    metrics = batch.metrics | {"step": self.state.step}
                    history.append(metrics)
                    is_logged = self._is_due(self.job.config.run.log_every)
                    show_progress(history, schedule.total_steps(batch.progress), is_logged)
                    try:
                        self._check_health(history)
                        if self._eval_is_due:
                            with SIGNALS.allowed():
                                metrics |= self.run_evaluation()
                    finally:
                        self._log(batch, metrics if is_logged or self._eval_is_due else {})
                    self._save_if_due(metrics)
                if run_callbacks(callbacks, metrics):
                    with SIGNALS.deferred():
                        self.folder.save(self.models, self.state)
                        self.stopped_by_callback = True
                    return

    def step(self, algorithm: Algorithm | None = None) -> TrainBatch:
        """Prepares a batch and trains on it. Returns it with all of the step's metrics, and without its minibatches."""
        algorithm = algorithm or self.algorithm
        stopwatch = Stopwatch()
        with stopwatch("time/step"), oom_hint("updating", self.plan.update_advice):
            with SIGNALS.allowed():
                if algorithm is self.algorithm:
                    compile_ahead(self.job, self.models, self.plan)
                batch = algorithm.prepare(self.state, stopwatch)
                batch = with_pretraining(batch, self.job, self.models)
            self.state, update_metrics = train_step(self.state, batch, self.job)

        seconds = stopwatch.seconds
        metrics = batch.metrics | update_metrics | seconds
        metrics["time/update"] = seconds["time/step"] - seconds.get("time/rollout", 0) - seconds.get("time/reward", 0)
        metrics["speed/tokens_per_second"] = metrics["data/tokens"] / seconds["time/step"]
        metrics["data/epoch"] = self.job.schedule.epoch(self.state.progress)
        return dataclasses.replace(batch, policy=[], critic=[], metrics=metrics)

    def before_steps(self, history: list[Metrics]) -> None:
        """Evaluates before the first step. On a resume, does what was left undone at the checkpoint's step."""
        step = self.state.step
        if step and step == self.folder.checkpoints.step:
            record_changes(self.folder, history, self.run_evaluation if self.has_eval else None, self.score_checkpoint)
        self.folder.checkpoints.prune()
        metrics = metrics_at(step, history)
        if self._eval_is_due and not self.was_evaluated(metrics):
            scores = self.run_evaluation()
            if scores:
                metrics = metrics | scores
                history[:] = self.folder.replace_metrics(step, metrics)
        if step:
            with SIGNALS.deferred():
                self._save_if_due(metrics)

    def set_length(self, steps: int) -> None:
        """Changes `run.steps`."""
        self.job = dataclasses.replace(self.job, config=with_values(self.job.config, "run", steps=steps))
        self.algorithm = dataclasses.replace(self.algorithm, job=self.job)

    @property
    def is_finished(self) -> bool:
        return self.job.schedule.is_finished(self.state.progress)

    # Evaluation

    @property
    def has_eval(self) -> bool:
        return bool(self.job.eval_sets or self.job.loss_sets)

    @property
    def result(self) -> SplitParams:
        """The weights that the run would export now, in the compute type."""
        return self.state.policy.result_in(self.models.policy.model.dtype)

    def evaluate(self, job: EvaluationJob | None = None, weights: SplitParams | None = None) -> EvalResult:
        """Answers the sets of `job` with `weights`: by default the run's own sets, with its `result`."""
        reserved = serving_bytes(self.models, self.plan, self.job.mesh)
        trainer_state = self.job.trainer_state(self.state.progress)
        return evaluate_weights(job or self.job, self.models, weights or self.result, trainer_state, reserved)

    def evaluate_checkpoint(self, step: int, job: EvaluationJob | None = None) -> EvalResult:
        """Evaluates an earlier step, whose weights are meanwhile on the devices beside the present ones."""
        checkpoint = self.folder.checkpoints.path / str(step)
        weights = read_result(checkpoint, self.result, self.models)
        reserved = serving_bytes(self.models, self.plan, self.job.mesh) + bytes_per_device(weights.trained)
        trainer_state = self.job.trainer_state(read_progress(checkpoint))
        return evaluate_weights(job or self.job, self.models, weights, trainer_state, reserved)

    def validate(self, job: EvaluationJob, weights: SplitParams | None = None) -> Metrics:
        """Returns a supervised run's own loss on the sets of `job`, if it has any, by default under its `result`."""
        if not (job.loss_sets and isinstance(self.algorithm, SFTAlgorithm)):
            return {}
        return validate(self.algorithm, self.state, weights or self.result, job.loss_sets)

    def run_evaluation(self) -> Metrics:
        """Evaluates this step, shows and logs the answers, and returns the metrics."""
        metrics = self.report(self.evaluate()) if self.job.eval_sets else {}
        if validation := self.validate(self.job):
            console.print_message(f"{self._evaluation_title}: {describe_validation(validation)}")
            metrics = metrics | validation
        keep_best = self.job.config.run.keep_best
        if not keep_best:
            return metrics
        name = keep_best.removeprefix("-")
        if name not in metrics:
            raise ConfigError(f"run.keep_best is {keep_best!r}, which the evaluation lacks. {suggest(name, metrics)}")
        return metrics

    def score_checkpoint(self, step: int) -> Metrics:
        """Returns the metrics by which an earlier step competes for `best`."""
        metrics = self.evaluate_checkpoint(step).metrics if self.job.eval_sets else {}
        if not self.job.loss_sets:
            return metrics
        weights = read_result(self.folder.checkpoints.path / str(step), self.result, self.models)
        return metrics | self.validate(self.job, weights)

    def was_evaluated(self, metrics: Metrics) -> bool:
        return "eval/length" in metrics or "eval/loss" in metrics

    def report(self, result: EvalResult) -> Metrics:
        """Prints an evaluation, logs its answers, and returns its metrics."""
        step = self.state.step
        result.show(self._evaluation_title, examples=4 if self.is_finished or not step else 0)
        self.folder.log("answers", step, list(result.records()))
        return result.metrics

    @property
    def _evaluation_title(self) -> str:
        if self.is_finished:
            return "After training"
        return f"Step {self.state.step}" if self.state.step else "Before training"

    # Logs, checkpoints and exports

    def export(self) -> None:
        self.exported = self.folder.export(self.job, self.models, self.state, is_final=True)

    def _log(self, batch: TrainBatch, metrics: Metrics) -> None:
        step = self.state.step
        self.folder.log("groups", step, batch.groups)
        self.folder.log("metrics", step, [metrics])
        self.folder.log("extras", step, [batch.extras])
        self.folder.log("trajectories", step, batch.trajectories)

    def _save_if_due(self, metrics: Metrics) -> None:
        # The export comes first, since a run that is resumed from the checkpoint does not come back to it.
        self._export_if_due()
        checkpoints = self.folder.checkpoints
        needs_new_scores = self.state.step in checkpoints.kept
        if self._is_due(self.job.config.run.save_every) or checkpoints.would_be_best(metrics) or needs_new_scores:
            self.folder.save(self.models, self.state, metrics, is_last=self.is_finished, block=False)
        else:
            checkpoints.wait(block=False)

    def _export_if_due(self) -> None:
        is_new = self.state.step not in (*self.folder.checkpoints.kept, self.folder.exported_step)
        if is_new and not self.is_finished and self._is_due(self.job.config.run.export_every):
            self.folder.export(self.job, self.models, self.state, is_final=False)

    def _save_after_failure(self, history: list[Metrics]) -> None:
        """Saves the last whole step, unless the optimiser was at work on it or it has not been logged."""
        step = self.state.step
        is_logged = bool(history) and history[-1]["step"] == step
        if not (self.state.is_whole and is_logged and step > self.folder.checkpoints.step):
            return
        if self.job.config.run.keep_checkpoints:
            self._export_if_due()
            self.folder.save(self.models, self.state)
            console.print_message(f"Saved step {step}. The same command goes on from there.")
        elif self.folder.exported_step != step:
            written = self.folder.export(self.job, self.models, self.state, is_final=False)
            console.print_message(f"The model of step {step} is in {written['trained model']}")

    @functools.cached_property
    def _check_health(self) -> HealthCheck:
        """One for all calls of `run`, so that a loop of single steps is warned only once."""
        return HealthCheck(self.job.schedule.total_steps(self.state.progress))

    def _profiled(self) -> contextlib.AbstractContextManager:
        if self.state.step + 1 != self.job.config.run.profile_step:
            return contextlib.nullcontext()
        return jax.profiler.trace(self.folder.storage.local / "profile")

    def _is_due(self, every: int | str) -> bool:
        return self.job.schedule.is_due(every, self.state.progress)

    @property
    def _eval_is_due(self) -> bool:
        return self.has_eval and self._is_due(self.job.config.run.eval_every)
