"""A run's folder: its config, logs, checkpoints and final model."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from jaxrl.config.loading import dump_config, load_config
from jaxrl.config.sections import Config
from jaxrl.errors import FolderError
from jaxrl.rewards.config import EndpointConfig
from jaxrl.training.checkpoint import write_state
from jaxrl.training.journal import Journal
from jaxrl.training.networks import Networks
from jaxrl.training.state import TrainState
from jaxrl.weights import folders

# What may differ between a run and its continuation. Any other change would mix two experiments in one history.
MAY_CHANGE = (
    "mesh.",
    "update.",
    "evaluation.",
    "trajectories.",
    "monitoring.",
    "critic.export",
    "model.attention",
    "model.dtype",
    *(f"teacher.{key}" for key in EndpointConfig.model_fields),
    "data.eval",
    "environment.timeout",
    "environment.concurrency",
    "data.max_eval_rows",
    "vision.replicate",
    "vision.skip_unreadable",
    "rollout.slots",
    "rollout.cache_tokens",
    "run.dir",
    "run.steps",
    "run.save_every",
    "run.keep_checkpoints",
    "run.eval_every",
    "run.log_every",
    "run.profile_step",
)
# What a new run's folder may hold already, such as the file that its output is sent to, or its base's results.
HARMLESS = (".*", "lost+found", "*.log", "*.out", "*.err", "evaluate")


class RunFolder:
    def __init__(self, config: Config, stage: str = "", whole: Config | None = None):
        """Checks that the folder is free, or holds a run that `config` continues. Nothing is written yet.

        A `stage` of a `whole` job has checkpoints of its own, and shares the logs.
        """
        self.path = Path(config.run.dir).expanduser()
        self.checkpoints, self.journal = self.path / "checkpoints" / stage, Journal(self.path, stage)
        self._config, self._stage, self._whole = config, stage, whole
        config = self._as_started(config)
        self._config_text = dump_config(config)
        with folders.writing(self.path, key="run.dir"):
            others = [path for path in self.path.glob("*") if not any(map(path.match, HARMLESS))]
            nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise FolderError(f"Cannot write run.dir {self.path}: {nearest} is not a writable folder.")
        if others and folders.kind_of(self.path) != "run":
            raise FolderError(f"run.dir is {self.path}, which holds something other than a run. Choose another folder.")
        if any(path.name.isdecimal() == bool(stage) for path in self.path.glob("checkpoints/[!.]*")):
            kind = "without" if stage else "with"
            raise FolderError(f"run.dir ({self.path}) holds a run {kind} memory.stages. Choose another folder.")
        if self.latest is not None:
            self._check_continues(load_config(self.latest / "config.yaml"), config)
        elif (self.path / "hf").exists():
            raise FolderError(f"run.dir ({self.path}) holds a finished model but no checkpoint. Choose another folder.")

    @property
    def latest(self) -> Path | None:
        return next(reversed(folders.checkpoints_of(self.path, self._stage)), None)

    @property
    def saved_step(self) -> int:
        return int(self.latest.name) if self.latest else 0

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes out. The system frees the lock of one that dies."""
        new, file = [path for path in (self.path, *self.path.parents) if not path.exists()], self.path / ".lock"
        with folders.writing(self.path, key="run.dir"):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock = filelock.FileLock(file).acquire(blocking=False)
            except filelock.Timeout:
                raise FolderError(
                    f"run.dir ({self.path}) is in use by another process. Stop that one, or choose another run.dir."
                ) from None
        try:
            with lock:
                yield
        finally:
            # A job that was refused before it began leaves nothing behind.
            with contextlib.suppress(OSError):
                if folders.kind_of(self.path) is None:
                    file.unlink(missing_ok=True)
                    for path in new:
                        path.rmdir()

    def _as_started(self, config: Config) -> Config:
        """A stage's model is the reasoner, but the whole job may have started from one of that reasoner's memories."""
        model = config.model.model_copy(update={"path": (self._whole or config).model.path})
        return config.model_copy(update={"model": model})

    def _check_continues(self, saved: Config, config: Config) -> None:
        before, now = (
            it.by_key() | {"rewards": [reward.essentials for reward in it.rewards]} for it in (saved, config)
        )
        changes = [
            f"{key} was {before[key]!r} and is now {value!r}"
            for key, value in now.items()
            if value != before[key] and not key.startswith(MAY_CHANGE)
        ]
        if changes:
            raise FolderError(
                f"run.dir ({self.path}) holds a run with other settings: {'; '.join(changes)}. "
                "Choose another run.dir; to start from this run's weights, give it as model.path."
            )
        if isinstance(config.run.steps, int) and config.run.steps < self.saved_step:
            raise FolderError(
                f"run.steps is {config.run.steps}, but the run in {self.path} is at step {self.saved_step}. "
                "Raise run.steps, or choose another run.dir."
            )

    @contextlib.contextmanager
    def begun(self, resolved: Config, step: int) -> Iterator[list[dict[str, Any]]]:
        """Clears away what came after `step`, and yields the metrics up to it."""
        self._config_text = dump_config(self._as_started(resolved))
        with folders.writing(self.path, key="run.dir"):
            self.path.mkdir(parents=True, exist_ok=True)
            folders.mark(self.path, "run")
            (self.path / "config.new").write_text(dump_config(self._whole or resolved), encoding="utf-8")
            (self.path / "config.new").replace(self.path / "config.yaml")
            for unfinished in list(self.path.glob(f"**/{folders.UNFINISHED}*")):
                shutil.rmtree(unfinished)
        with self.journal.opened(self._whole or resolved, step) as history:
            yield history

    def save(self, networks: Networks, state: TrainState) -> None:
        if state.step == self.saved_step:
            return
        with folders.staged(self.checkpoints / str(state.step)) as folder:
            write_state(folder, state, self._config, networks)
            (folder / "config.yaml").write_text(self._config_text, encoding="utf-8")
        for old in folders.checkpoints_of(self.path, self._stage)[: -self._config.run.keep_checkpoints]:
            folders.discard(old)
