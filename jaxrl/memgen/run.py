"""Runs a memory's stages in order, each starting from the best checkpoint of the one before."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl.algorithms.algorithm import Algorithm
from jaxrl.checkpoint.changes import CodeVersions
from jaxrl.checkpoint.defaults import CHANGED_DEFAULTS, with_defaults_of
from jaxrl.checkpoint.start import with_fixed_start, with_hub_commits
from jaxrl.checkpoint.state import read_config, read_progress
from jaxrl.config.memory import STAGES
from jaxrl.config.sections import Config
from jaxrl.data.datasets import DataSets
from jaxrl.data.prompts import PromptBatch, encode_all
from jaxrl.errors import ConfigError, FolderError, error_prefix
from jaxrl.job.job import EvaluationJob, Job, as_questions, open_evaluation
from jaxrl.memgen.algorithms import WeaverSFTAlgorithm, make_memory_algorithm
from jaxrl.memgen.evaluation import evaluate_memory, evaluate_reasoner, write_answers
from jaxrl.memgen.model_set import MemoryModelSet
from jaxrl.memgen.saved import SavedMemory
from jaxrl.memgen.stages import TrainingStage, check_stages, stages_of
from jaxrl.reporting import console
from jaxrl.sharding import multihost
from jaxrl.sharding.devices import Device
from jaxrl.training.callbacks import Callback
from jaxrl.training.dry_run import dry_run
from jaxrl.training.loop import TrainLoop
from jaxrl.training.messages import print_accuracy
from jaxrl.training.run_folder import RunFolder
from jaxrl.weights import buckets, folders
from jaxrl.weights.atomic import staged
from jaxrl.workers.update import Metrics


def run_stages(config: Config, callbacks: Sequence[Callback] = ()) -> Path:
    """Trains all stages, and returns the folder of the saved memory.

    If a callback ends the run, that memory is the best of its stage so far.
    """
    run_config = with_fixed_start(config)
    start = SavedMemory.find(run_config.model.path)
    check_stages(start.applied_to(run_config) if start else run_config, start)
    run_config = with_hub_commits(run_config)
    config = start.applied_to(run_config) if start else run_config
    stages = list(map(_as_begun, stages_of(config, start)))
    stage_folders = [RunFolder(stage.config, stage.name, whole=run_config) for stage in stages]
    with stage_folders[0].locked():
        return _train(config, start, stages, stage_folders, callbacks)


def _as_begun(stage: TrainingStage) -> TrainingStage:
    """Gives a stage that has a checkpoint the defaults that it began with."""
    checkpoints = folders.checkpoints_in(buckets.as_path(stage.config.run.dir) / "checkpoints" / stage.name)
    if not (checkpoints and any(default.applies_to(stage.config) for default in CHANGED_DEFAULTS)):
        return stage
    return dataclasses.replace(stage, config=with_defaults_of(read_config(checkpoints[-1]), stage.config))


def _train(
    config: Config,
    start: SavedMemory | None,
    stages: list[TrainingStage],
    stage_folders: list[RunFolder],
    callbacks: Sequence[Callback],
) -> Path:
    modules = dict[str, ModuleType]()
    tests = open_evaluation(config, DataSets(config.data, config.run.seed, modules, vision=config.vision))
    opened = [_open(stage, start, modules, tests) for stage in stages]
    _check_order(stage_folders, [job for job, _ in opened])
    for folder, (job, _) in zip(stage_folders, opened, strict=True):
        folder.versions = CodeVersions.of(job, tests)
    tests.reward_manager.load(0)
    first_step = 0
    stopped_by_callback = False
    for stage, folder, (job, validation) in zip(stages, stage_folders, opened, strict=True):
        folder.run_logger.first_step = first_step
        if not _is_finished(folder, job) or (stage is stages[-1] and _evaluation_has_changed(folder)):
            models = MemoryModelSet.of(job.config, job.device, job.encoder, start, stage.trains)
            console.print_message(
                f"Stage {stage.name}, with {len(validation.ids):,} rows to choose its best checkpoint by."
            )
            loop = StageLoop(make_memory_algorithm(job, models), folder, tests, validation)
            loop.run([functools.partial(_call_with_stage, callback, stage.name, first_step) for callback in callbacks])
            stopped_by_callback = loop.stopped_by_callback
            del loop  # Its weights have to make room for the next stage's.
        start = _best_memory(folder)
        first_step += folder.checkpoints.step
        if stopped_by_callback:
            break
    assert start is not None
    path = stage_folders[0].path / "memory"
    with staged(path, replace=True) as unfinished:
        start.write(unfinished)
    if tests.eval_sets:
        print_accuracy(stage_folders[0].rewind_metrics(first_step), stage_folders[0])
    console.print_message(f"The memory is in {path}")
    return path


def _call_with_stage(callback: Callback, stage: str, first_step: int, line: Metrics) -> bool | None:
    """Calls a callback with the line as it is logged: with its stage, and a step counted through all stages."""
    position: dict[str, Any] = {"stage": stage, "step": first_step + line["step"]}
    return callback(line | position)


def plan_stages(config: Config, device_count: int | None, device_gib: float | None) -> None:
    """Prints the plan of `--dry-run` for each stage."""
    start = SavedMemory.find(config.model.path)
    for stage in stages_of(start.applied_to(config) if start else config, start):
        console.print_message(f"Stage {stage.name}:")
        with error_prefix(f"memory.stages.{stage.name}", ConfigError):
            models = functools.partial(_models_without_weights, stage, start)
            dry_run(stage.config, device_count, device_gib, _data_of(stage, {}), models)


def _models_without_weights(
    stage: TrainingStage, start: SavedMemory | None, device: Device, job: Job
) -> MemoryModelSet:
    return MemoryModelSet.of(stage.config, device, job.encoder, start, stage.trains, weights=False)


def _data_of(stage: TrainingStage, modules: dict[str, ModuleType]) -> DataSets:
    config = stage.config
    memory = stage.config.memory
    validation = memory.validation, memory.max_validation_rows
    return DataSets(config.data, config.run.seed, modules, *validation, vision=config.vision)


def _open(
    stage: TrainingStage, start: SavedMemory | None, modules: dict[str, ModuleType], tests: EvaluationJob
) -> tuple[Job, PromptBatch[Any]]:
    """Returns the stage's job, and its validation rows under the same filter as the rows that it trains on."""
    with error_prefix(f"memory.stages.{stage.name}", ConfigError):
        data_sets = _data_of(stage, modules)
        # The test data is no stage's, and is never filtered by a stage's limit.
        job = Job.open(stage.config, data_sets, evaluates=False)
        # Only for its checks, so that a later stage's mistake shows before any stage trains.
        _models_without_weights(stage, start, job.device, job)
    if (job.config.rewards, job.config.scoring) == (tests.config.rewards, tests.config.scoring):
        # A reward manager holds its reward models' weights, so one is shared.
        job = dataclasses.replace(job, reward_manager=tests.reward_manager)
    rows = data_sets.validation
    if not job.config.algorithm.is_supervised:
        rows = as_questions(rows, job.config, job.encoder)
    validation = encode_all(rows, job.stream.encode, job.stream.limit)
    return job, dataclasses.replace(validation, left_out=())


def _is_finished(folder: RunFolder, job: Job) -> bool:
    """Returns whether a stage has trained all its steps and been evaluated. A failed evaluation is still to do."""
    checkpoints = folder.checkpoints
    return bool(
        checkpoints.latest
        and checkpoints.kept[checkpoints.step].is_last
        and job.schedule.is_finished(read_progress(checkpoints.latest))
    )


def _evaluation_has_changed(folder: RunFolder) -> bool:
    return folder.checkpoints.kept[folder.checkpoints.step].evaluation != folder.versions.evaluation


def _check_order(stage_folders: list[RunFolder], jobs: list[Job]) -> None:
    """Raises if the run folder holds a stage that these stages would have to redo or leave out."""
    names = [folder.checkpoints.path.name for folder in stage_folders]
    saved = {name: folders.checkpoints_in(stage_folders[0].checkpoints.path.with_name(name)) for name in STAGES}
    begun = {name for name, paths in saved.items() if paths and int(paths[-1].name)}
    finished_count = 0
    for folder, job in zip(stage_folders, jobs, strict=True):
        if not _is_finished(folder, job):
            break
        finished_count += 1
    if others := sorted(begun - set(names[: finished_count + 1])):
        raise FolderError(
            f"run.dir ({stage_folders[0].path}) holds the stage {others[0]}, which these stages would have to redo or "
            "leave out. Choose another run.dir; to start from this run's memory, give it as model.path."
        )


def _best_memory(folder: RunFolder) -> SavedMemory:
    """Returns the memory of a stage's best checkpoint. If no validation had a score, the newest will do."""
    checkpoints = folder.checkpoints
    checkpoints.wait()
    step = checkpoints.step if checkpoints.best_step is None else checkpoints.best_step
    best = SavedMemory.find(checkpoints.path / str(step))
    assert best is not None
    return best


class StageLoop(TrainLoop):
    """Trains one stage. Validation rows choose its best checkpoint, and the job's test sets are only reported on."""

    def __init__(self, algorithm: Algorithm, folder: RunFolder, tests: EvaluationJob, validation: PromptBatch[Any]):
        super().__init__(algorithm, folder, versions=folder.versions)
        self._tests = tests
        self._validation = validation

    @property
    def has_eval(self) -> bool:
        return True

    def was_evaluated(self, metrics: Metrics) -> bool:
        if self.is_finished:
            return _is_finished(self.folder, self.job)
        return "eval/length" in metrics or "validation/best_step" in metrics

    def before_steps(self, history: list[Metrics]) -> None:
        """Also saves what the stage starts from, as its first candidate."""
        super().before_steps(history)
        if not self.state.step:
            self.folder.save(self.models, self.state, self._validate(), block=False)

    def export(self) -> None:
        """Does nothing, since only the whole run has a result."""

    def run_evaluation(self) -> Metrics:
        """Tests the bare reasoner first, then the weights as they are, and at the stage's end its best."""
        step = self.state.step
        checkpoints = self.folder.checkpoints
        if not step:
            return self.report(evaluate_reasoner(self._tests, self)) if self._tests.eval_sets else {}
        metrics = self._validate()
        best_step = checkpoints.best_step
        if best_step is None or checkpoints.would_be_best(metrics):
            best_step = step
        if self._tests.eval_sets:
            best = _best_memory(self.folder) if self.is_finished and best_step != step else None
            result = evaluate_memory(self._tests, self, best)
            metrics |= self.report(result)
            multihost.on_first(lambda: write_answers(result, self.folder.storage.local / "evaluate"))
        return metrics | {"validation/best_step": self.folder.run_logger.first_step + best_step}

    def score_checkpoint(self, step: int) -> Metrics:
        """Validates an earlier step again. No reward changes the loss of SFT, so that is kept."""
        if self.job.config.algorithm.is_supervised:
            return {"validation/loss": self.folder.checkpoints.kept[step].metrics.get("validation/loss", math.nan)}
        return {"validation/reward": self.evaluate_checkpoint(step, self._validation_job).metrics["eval/reward"]}

    def _validate(self) -> Metrics:
        if isinstance(self.algorithm, WeaverSFTAlgorithm):
            return {"validation/loss": self.algorithm.mean_loss(self._validation.ids, self.result)}
        return {"validation/reward": evaluate_memory(self._validation_job, self).metrics["eval/reward"]}

    @property
    def _validation_job(self) -> EvaluationJob:
        return dataclasses.replace(self.job, eval_sets={"validation": self._validation})
