"""A memory's whole run: its stages in order, each starting from the best of the one before."""

import dataclasses
import functools
import math
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl.config.memory import STAGES
from jaxrl.config.sections import Config
from jaxrl.data.prompts import Prompts, encode_all
from jaxrl.data.sets import DataSets
from jaxrl.errors import FolderError
from jaxrl.memory.evaluation import evaluate_bare, evaluate_memory, write_answers
from jaxrl.memory.lessons import MemoryTrainer
from jaxrl.memory.networks import MemoryNetworks
from jaxrl.memory.saved import SavedMemory
from jaxrl.memory.stages import Stage, naming_stage, stages_of
from jaxrl.reporting import console
from jaxrl.sharding.devices import Device
from jaxrl.training.checkpoint import read_progress
from jaxrl.training.dry_run import dry_run
from jaxrl.training.job import EvaluationJob, Job, as_questions, open_evaluation
from jaxrl.training.loop import Course, say_accuracy, with_fixed_start
from jaxrl.training.progress import Clock
from jaxrl.training.run_folder import RunFolder
from jaxrl.training.update import Metrics
from jaxrl.weights import folders


def run_stages(config: Config) -> Path:
    """Returns the folder of the saved memory."""
    given, start = with_fixed_start(config), SavedMemory.find(config.model.path)
    config = start.applied_to(given) if start else given
    stages = stages_of(config, start)
    stage_folders = [RunFolder(stage.config, stage.name, whole=given) for stage in stages]
    with stage_folders[0].locked():
        return _train(config, start, stages, stage_folders)


def _train(config: Config, start: SavedMemory | None, stages: list[Stage], stage_folders: list[RunFolder]) -> Path:
    modules = dict[str, ModuleType]()
    tests = open_evaluation(config, DataSets(config.data, config.run.seed, modules))
    opened = [_open(stage, start, modules, tests) for stage in stages]
    _check_order(stage_folders, [job for job, _ in opened])
    tests.scorer.load(0)
    first_step = 0
    for stage, folder, (job, validation) in zip(stages, stage_folders, opened, strict=True):
        folder.journal.first_step = first_step
        if not _is_finished(folder, job):
            networks = MemoryNetworks.of(job.config, job.device, job.encoder, start, stage.trains)
            console.say(f"Stage {stage.name}, with {len(validation.ids):,} rows to choose its best checkpoint by.")
            StageCourse(MemoryTrainer(job, folder, networks), folder, tests, validation).run()
        start, first_step = _best(folder), first_step + folder.saved_step
    assert start is not None
    with folders.staged(path := stage_folders[0].path / "memory", replace=True) as staging:
        start.write(staging)
    say_accuracy(stage_folders[0].journal.rewind_metrics(first_step))
    console.say(f"The memory is in {path}")
    return path


def plan_stages(config: Config, device_count: int | None, device_gib: float | None) -> None:
    """`--dry-run`, for each stage."""
    start = SavedMemory.find(config.model.path)
    for stage in stages_of(start.applied_to(config) if start else config, start):
        console.say(f"Stage {stage.name}:")
        with naming_stage(stage.name):
            networks = functools.partial(_described, stage, start)
            dry_run(stage.config, device_count, device_gib, _data_of(stage, {}), networks)


def _described(stage: Stage, start: SavedMemory | None, device: Device, job: Job) -> MemoryNetworks:
    return MemoryNetworks.of(stage.config, device, job.encoder, start, stage.trains, weights=False)


def _data_of(stage: Stage, modules: dict[str, ModuleType]) -> DataSets:
    config, memory = stage.config, stage.config.memory
    return DataSets(config.data, config.run.seed, modules, memory.validation, memory.max_validation_rows)


def _open(
    stage: Stage, start: SavedMemory | None, modules: dict[str, ModuleType], tests: EvaluationJob
) -> tuple[Job, Prompts[Any]]:
    """Returns the stage's job, and its validation rows under the same filter as the rows that it trains on."""
    with naming_stage(stage.name):
        # The test data is no stage's, and is never filtered by a stage's limit.
        job = Job.open(stage.config, sets := _data_of(stage, modules), evaluates=False)
        _described(stage, start, job.device, job)
    if (job.config.rewards, job.config.scoring) == (tests.config.rewards, tests.config.scoring):
        job = dataclasses.replace(job, scorer=tests.scorer)  # A scorer holds its reward models' weights.
    rows = (
        sets.validation
        if job.config.algorithm.is_supervised
        else as_questions(sets.validation, job.config, job.encoder)
    )
    return job, encode_all(rows, job.stream.encode, job.stream.limit)


def _is_finished(folder: RunFolder, job: Job) -> bool:
    """A last evaluation that failed is still to be done."""
    clock = Clock(job.config, len(job.stream.rows))
    is_chosen = _choice(folder).get("final_step") == folder.saved_step
    return bool(folder.latest and clock.is_finished(read_progress(folder.latest)) and is_chosen)


def _check_order(stage_folders: list[RunFolder], jobs: list[Job]) -> None:
    names = [folder.checkpoints.name for folder in stage_folders]
    begun = {name for name in STAGES if folders.checkpoints_of(stage_folders[0].path, name)}
    done = next(
        (at for at, pair in enumerate(zip(stage_folders, jobs, strict=True)) if not _is_finished(*pair)), len(names)
    )
    if others := sorted(begun - set(names[: done + 1])):
        raise FolderError(
            f"run.dir ({stage_folders[0].path}) holds the stage {others[0]}, which these stages would have to redo or "
            "leave out. Choose another run.dir; to start from this run's memory, give it as model.path."
        )


def _best(folder: RunFolder) -> SavedMemory:
    if (best := SavedMemory.find(folder.checkpoints / "best")) is None:
        raise FolderError(f"{folder.checkpoints / 'best'} is missing, which is what that stage ended with.")
    return best


def _choice(folder: RunFolder) -> dict[str, Any]:
    file = folder.checkpoints / "best" / "choice.json"
    return folders.read_json(file) if file.exists() else {}


@dataclasses.dataclass
class StageCourse(Course):
    trainer: MemoryTrainer
    tests: EvaluationJob
    validation: Prompts[Any]

    @property
    def has_exams(self) -> bool:
        return True

    def was_examined(self, line: Metrics) -> bool:
        if self.trainer.clock.is_finished(self.trainer.state.progress):
            return _is_finished(self.folder, self.trainer.job)
        return "eval/length" in line or "validation/best_step" in line

    def prepare(self) -> None:
        """What a stage starts from is its first candidate. Before a checkpoint, any other may be of other settings."""
        if not (self.trainer.state.step and _choice(self.folder)):
            self._validate()

    def examine(self) -> Metrics:
        """The test data sees the bare reasoner first, then the weights as they are, and at a stage's end its best."""
        trainer, step = self.trainer, self.trainer.state.step
        if not step:
            return self.report(evaluate_bare(self.tests, trainer)) if self.tests.eval_sets else {}
        metrics, is_last = self._validate(), trainer.clock.is_finished(trainer.state.progress)
        best = _best(self.folder) if is_last else None
        if self.tests.eval_sets:
            evaluation = evaluate_memory(self.tests, trainer, best)
            metrics |= self.report(evaluation)
            write_answers(evaluation, self.folder.path / "evaluate")
        choice: dict[str, Any] = _choice(self.folder) | {"final_step": step if is_last else None}
        folders.write_json(self.folder.checkpoints / "best" / "choice.json", choice)
        return metrics | {"validation/best_step": self.folder.journal.first_step + choice["step"]}

    def _validate(self) -> Metrics:
        trainer, job = self.trainer, self.trainer.job
        if job.config.algorithm.is_supervised:
            merit = -trainer.mean_loss(self.validation.ids)
            metrics = {"validation/loss": -merit}
        else:
            evaluation = evaluate_memory(dataclasses.replace(job, eval_sets={"validation": self.validation}), trainer)
            merit = evaluation.metrics["eval/reward"]
            metrics = {"validation/reward": merit}
        # Of two that are as good, the later is kept: a trigger may by then need fewer insertions.
        if not (best := trainer.state.step and _choice(self.folder)) or merit >= best["merit"]:
            with folders.staged(self.folder.checkpoints / "best", replace=True) as folder:
                trainer.networks.as_saved(trainer.state.policy.result).write(folder)
                choice = {"step": trainer.state.step, "merit": merit if math.isfinite(merit) else -1e300}
                folders.write_json(folder / "choice.json", choice)
        return metrics
