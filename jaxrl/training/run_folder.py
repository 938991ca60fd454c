"""Reads and writes a run's folder: its config, logs, checkpoints and exports."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl.checkpoint.changes import CodeVersions
from jaxrl.checkpoint.damage import read_twice
from jaxrl.checkpoint.dependents import claim_checkpoints
from jaxrl.checkpoint.export import export
from jaxrl.checkpoint.manager import CheckpointManager
from jaxrl.checkpoint.resume import check_unchanged, resume_keys
from jaxrl.checkpoint.revisions import record_commits
from jaxrl.checkpoint.state import CheckpointMetadata, StateRestorer, read_config, stored_trees, write_files
from jaxrl.config.loading import dump_config
from jaxrl.config.memory import STAGES
from jaxrl.config.sections import Config
from jaxrl.credentials import without_secrets
from jaxrl.errors import FolderError, JaxrlError, ModelError, UnavailableError, error_prefix
from jaxrl.job.job import Job
from jaxrl.job.storage import RunStorage
from jaxrl.reporting import console
from jaxrl.sharding import multihost
from jaxrl.sharding.distributed import HostsConfig
from jaxrl.sharding.signals import SIGNALS
from jaxrl.training.run_logger import RunLogger
from jaxrl.weights import atomic, buckets, folders
from jaxrl.workers.fingerprints import fingerprint_objects, fingerprint_rows
from jaxrl.workers.model_set import ModelSet
from jaxrl.workers.reward_models.spec import fingerprint_reward_models
from jaxrl.workers.state import TrainState
from jaxrl.workers.update import Metrics


class RunFolder:
    def __init__(self, config: Config, stage: str = "", whole: Config | None = None):
        """Checks that the folder is free, or holds a run that `config` continues. Nothing is written yet.

        A MemGen `stage` has checkpoints of its own, and shares the logs of the job whose config is `whole`.
        """
        self.storage = RunStorage(config.run.dir)
        self.path = self.storage.path
        self.run_logger = RunLogger(self.storage.local, stage)
        self._config = config
        self._stage = stage
        self._whole_config = whole
        self._config_text = _config_yaml(self._with_starting_model(config))
        self._fingerprints = dict[str, str]()
        self.exported_step: int | None = None
        self.versions = CodeVersions({}, "")
        """The fingerprints of this job's code and evaluation. Each checkpoint stores them."""
        settings = without_secrets(self._with_starting_model(config).model_dump(mode="json", exclude={"hosts"}))
        multihost.require_same(settings, "have different settings. Give all the same, but for hosts.index.")
        multihost.gather(self._open_checkpoints)

    def _open_checkpoints(self) -> None:
        """Sets `checkpoints`, and checks that this config may go on from what the folder holds."""
        config = self._with_starting_model(self._config)
        stage = self._stage
        checkpoints = self.path / "checkpoints"
        self.storage.check_usable()
        if stage:
            holds_other_kind = bool(folders.checkpoints_in(checkpoints))
        else:
            holds_other_kind = any((checkpoints / name).exists() for name in STAGES)
        if holds_other_kind:
            kind = "without" if stage else "with"
            raise FolderError(f"run.dir ({self.path}) holds a run {kind} memory.stages. Choose another folder.")
        stage_metric = "-validation/loss" if config.algorithm.is_supervised else "validation/reward"
        keep_best = stage_metric if stage else config.run.keep_best
        self.checkpoints = CheckpointManager(checkpoints / stage, config.run, keep_best)
        has_exports = bool(folders.by_step(self.path / "exports"))
        if self.checkpoints.latest or has_exports:
            stored = read_config(self.checkpoints.latest or self.path)
            check_unchanged(resume_keys(stored), resume_keys(config), "settings", config, self.path)
        has_model = (self.path / "hf").exists() or (has_exports and not stored.run.keep_checkpoints)
        has_memory = (self.path / "memory").exists() and not any(folders.by_step(checkpoints / name) for name in STAGES)
        if not self.checkpoints.latest and (has_model or has_memory):
            raise FolderError(
                f"run.dir ({self.path}) holds a trained model but no checkpoint to resume. "
                "Choose another run.dir; to start there from that model, give this folder as model.path."
            )
        if self.checkpoints.latest and not config.run.keep_checkpoints:
            raise FolderError(f"run.keep_checkpoints is 0, but the run in {self.path} has checkpoints. Raise it.")
        if isinstance(config.run.steps, int) and config.run.steps < self.checkpoints.step:
            raise FolderError(
                f"run.steps is {config.run.steps}, but the run in {self.path} is at step {self.checkpoints.step}. "
                "Raise run.steps, or choose another run.dir."
            )

    def _with_starting_model(self, config: Config) -> Config:
        """Returns `config` with the `model.path` that the whole job started from.

        A stage's model is the reasoner, but the whole job may have started from one of that reasoner's memories.
        """
        model = config.model.model_copy(update={"path": (self._whole_config or config).model.path})
        return config.model_copy(update={"model": model})

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the folder, and checks that nobody has trained in it since it was read."""
        with self.storage.locked(min(self._config.hosts.timeout, 60)):
            self.checkpoints.wait()
            if not all(multihost.gather(lambda: self.checkpoints.is_current)):
                raise FolderError(
                    f"run.dir ({self.path}) has been trained in by another trainer or process since this one read it. "
                    "Start again, to go on from what is there."
                )
            multihost.require_same(
                self.checkpoints.step, f"see different checkpoints in {self.path}. Start the job again."
            )
            yield

    def check_inputs(self, job: Job, models: ModelSet) -> None:
        """Checks that the data and the models are those of the checkpoint, and the same on all hosts.

        It compares fingerprints, since a file can change while its name stays. This takes no weights to the devices.
        """
        data = {"data.train": job.stream.rows if job.config.memory.is_on else job.rows}
        if job.pretrain_stream:
            data["pretrain.data"] = job.pretrain_stream.rows
        self._fingerprints = {key: fingerprint_rows(rows) for key, rows in data.items()}
        self._fingerprints |= {f"{key} (arrays and objects)": fingerprint_objects(rows) for key, rows in data.items()}
        self._fingerprints |= models.fingerprints() | fingerprint_reward_models(self._config)
        multihost.require_same(self._fingerprints, "have different data or models under the same names.")
        if self.checkpoints.latest:
            stored = self.checkpoints.kept[self.checkpoints.step].inputs
            check_unchanged(stored, self._fingerprints, "files", self._config, self.path)
        elif self._config.run.init_from:
            with error_prefix("run.init_from", JaxrlError):
                checkpoint_named(self._config.run.init_from)
        multihost.on_first(lambda: claim_checkpoints(self._with_starting_model(self._config)))

    def restore(self, state: TrainState, models: ModelSet) -> TrainState:
        """Returns the state of the newest sound checkpoint, or else that of `run.init_from`, or else `state`."""
        restorer = StateRestorer(state, self._config, models)
        checkpoints = self.checkpoints
        while checkpoints.latest:
            try:
                resume = functools.partial(restorer.resumed, checkpoints.latest, checkpoints.kept[checkpoints.step])
                return read_twice(checkpoints.latest, resume, is_collective=True)
            except FolderError as error:
                if isinstance(error, UnavailableError) or not multihost.raised_on_all_hosts(error):
                    raise
                checkpoints.reject_latest(str(error))
        if not self._config.run.init_from:
            return state
        with error_prefix("run.init_from", JaxrlError):
            origin = checkpoint_named(self._config.run.init_from)
            state = restorer.started_from(origin, self._fingerprints)
        console.print_message(f"Starting from the state in {origin}")
        return state

    @contextlib.contextmanager
    def opened(self, resolved: Config, step: int) -> Iterator[list[Metrics]]:
        """Opens the folder for training from `step`, and yields the metrics up to it.

        It writes the config, and clears away what came after `step`. An error waits for any save that is under way.
        """

        def begin() -> list[Metrics]:
            with folders.writing(self.path, key="run.dir"):
                self.storage.local.mkdir(parents=True, exist_ok=True)
                if folders.kind_of(self.path) is None:
                    folders.mark(self.path, "run")
                folders.replace_text(self.path / "config.yaml", _config_yaml(self._whole_config or resolved))
                record_commits(self.path, self._whole_config or self._config)
                for folder in (self.path, *folders.by_step(self.path / "exports")):
                    atomic.clear_unfinished(folder)
                self.storage.fetch_logs()
                self.checkpoints.cleanup()
            stack.callback(self._secure_logs)
            return stack.enter_context(self.run_logger.opened(self._whole_config or resolved, step))

        self._config_text = _config_yaml(self._with_starting_model(resolved))
        with contextlib.ExitStack() as stack:
            history = multihost.gather(lambda: begin() if multihost.is_first() else self.checkpoints.cleanup())[0]
            try:
                yield history or []
            except BaseException as error:
                if multihost.raised_on_all_hosts(error):
                    with SIGNALS.deferred():
                        self.checkpoints.wait()
                raise

    def _secure_logs(self) -> None:
        with folders.writing(self.path):
            self.storage.secure_logs()

    def log(self, name: str, step: int, records: Sequence[Mapping[str, Any]]) -> None:
        """Appends records to `<name>.jsonl`, on host 0."""
        if multihost.is_first():
            self.run_logger.log(name, step, records)

    def rewind_metrics(self, last_step: int) -> list[Metrics]:
        """Drops the metrics after `last_step`, and returns the rest."""
        return multihost.on_first(lambda: self.run_logger.rewind_metrics(last_step))

    def replace_metrics(self, step: int, metrics: Metrics) -> list[Metrics]:
        """Writes the newest step's line anew, and returns the whole history."""
        earlier = self.rewind_metrics(step - 1)
        self.log("metrics", step, [metrics])
        return [*earlier, metrics]

    def forget_answers(self, step: int) -> None:
        """Drops the logged evaluation answers from `step` on."""
        multihost.on_first(lambda: self.run_logger.rewind_answers(step - 1))

    def save(
        self,
        models: ModelSet,
        state: TrainState,
        metrics: Metrics | None = None,
        *,
        is_last: bool = False,
        block: bool = True,
    ) -> None:
        """Saves a checkpoint or, if this step has one, updates its scores.

        Of the step's `metrics`, those of its evaluation are stored.
        """
        scores = scores_in(metrics or {})
        metadata = {"metrics": scores, "is_last": is_last} | dataclasses.asdict(self.versions)
        if state.step in self.checkpoints.kept:
            self.checkpoints.update_metadata(state.step, **(metadata if scores else {}))
            self.checkpoints.wait()
            self.checkpoints.prune()
        elif self._config.run.keep_checkpoints:
            trees = stored_trees(state, self._config, models)
            self.checkpoints.save(
                state.step,
                trees,
                CheckpointMetadata.of(trees, inputs=self._fingerprints, **metadata),
                lambda folder: write_files(folder, state, self._config, models, self._config_text),
                self.storage.secure_logs,
            )
        self.checkpoints.wait(block=block)

    def export(self, job: Job, models: ModelSet, state: TrainState, *, is_final: bool) -> dict[str, Path]:
        """Writes the model for use elsewhere. Returns the folders, by what they hold."""
        destination = self.path if is_final else self.path / "exports" / str(state.step)
        written = export(destination, job, models, state)
        self.exported_step = state.step
        if is_final and multihost.is_first():
            with folders.writing(self.path):
                folders.mark(self.path, "run", exported_step=state.step)
        return written


def metrics_at(step: int, history: list[Metrics]) -> Metrics:
    """Returns the metrics of the newest step. With `run.log_every`, it may have logged none."""
    return history[-1] if history and history[-1]["step"] == step else {"step": step}


def scores_in(metrics: Metrics) -> Metrics:
    """Returns the metrics that an evaluation gave."""
    return {
        key: value
        for key, value in metrics.items()
        if key.startswith(("eval/", "validation/")) and math.isfinite(value)
    }


def checkpoint_named(name: str) -> Path:
    """Returns the checkpoint at a path or, given a run folder, its newest checkpoint."""
    path = buckets.as_path(name)
    checkpoints = folders.checkpoints_in(path / "checkpoints") if folders.kind_of(path) == "run" else [path]
    if not (checkpoints and folders.is_checkpoint(checkpoints[-1])):
        raise ModelError(f"{name} is neither a checkpoint nor a run that has one. A model goes in model.path.")
    return checkpoints[-1]


def _config_yaml(config: Config) -> str:
    """Returns the text of `config.yaml`. It leaves out `hosts`, since where they were is no part of a run."""
    return dump_config(config.model_copy(update={"hosts": HostsConfig()}))
