"""Keeps a run between the cells of a notebook. While none is running, it holds no lock and no signal handler."""

import contextlib
import gc
import logging
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

from jaxrl.algorithms.algorithm import Algorithm
from jaxrl.api.offload import OffloadedState
from jaxrl.api.seeds import Seeds
from jaxrl.checkpoint.start import with_fixed_start, with_hub_commits
from jaxrl.config.checks import check_for_training
from jaxrl.config.sections import Config
from jaxrl.errors import ConfigError, FolderError
from jaxrl.job.job import Job
from jaxrl.job.storage import RunStorage
from jaxrl.reporting.warning_log import WarningLog
from jaxrl.sharding import multihost
from jaxrl.sharding.devices import prepare_runtime
from jaxrl.training.callbacks import Callback
from jaxrl.training.loop import TrainLoop
from jaxrl.training.run_folder import RunFolder
from jaxrl.training.step import make_algorithm
from jaxrl.workers.progress import Progress

logger = logging.getLogger(__name__)
_SESSIONS = weakref.WeakSet["Session"]()


class Session:
    """A `TrainLoop` that can be stopped and taken up again, and that shares the devices with other sessions."""

    def __init__(self, config: Config):
        if max(config.hosts.count or 1, multihost.count()) > 1:
            raise ConfigError("A Trainer runs on one host. For several, use jaxrl.run_training.")
        prepare_runtime(deterministic=bool(config.run.deterministic))
        WarningLog(RunStorage(config.run.dir).local)  # The checks of the config come before the run has a logger.
        config = with_fixed_start(config)
        check_for_training(config)
        config = with_hub_commits(config)
        self._offloaded: OffloadedState | None = None
        self._users = 0
        self._is_training = False
        self.seeds = Seeds()
        self.folder = RunFolder(config)
        with self.folder.locked():
            job = Job.open(config)
            gc.collect()  # Weights that nothing refers to any more need no moving.
            self._offload_others()
            self.loop = TrainLoop(make_algorithm(job), self.folder)
            """Its arrays may be used only while the session is `active`."""
            self.folder.storage.fetch_logs()
            self._last_log_version = self._log_version()
        _SESSIONS.add(self)

    @property
    def metrics_file(self) -> Path:
        return self.folder.storage.local / "metrics.jsonl"

    @contextlib.contextmanager
    def active(self) -> Iterator[TrainLoop]:
        """Yields the loop, whole and on the devices."""
        if not self._users:
            self._offload_others()
            self._restore()
        self._users += 1
        try:
            yield self.loop
        except KeyboardInterrupt:
            self.seeds.restart()
            raise
        finally:
            self._users -= 1

    @property
    def progress(self) -> Progress:
        if self._offloaded or self.loop.state.is_whole:
            return self.loop.state.progress
        with self.active() as loop:  # This goes back to the last checkpoint.
            return loop.state.progress

    @property
    def steps_left(self) -> int:
        progress = self.progress
        return self.loop.job.schedule.total_steps(progress) - progress.step

    def run(self, callbacks: Sequence[Callback], steps: int | None, algorithm: Algorithm | None = None) -> None:
        with self._training() as loop:
            if steps and not self.steps_left:
                raise ConfigError(
                    f"The run has taken all its {loop.state.step} steps (run.steps). For ten more, call extend(10)."
                )
            loop.run(callbacks, steps, algorithm)

    def extend(self, steps: int) -> None:
        with self._training() as loop:
            loop.set_length(loop.state.step + self.steps_left + steps)

    @contextlib.contextmanager
    def _training(self) -> Iterator[TrainLoop]:
        if self._is_training:
            raise ConfigError("This trainer is in the middle of a run. A callback or a reward cannot also train it.")
        with self.active() as loop, self.folder.locked():
            if self._log_version() != self._last_log_version:
                raise FolderError(
                    f"run.dir ({self.folder.path}) has been trained in by another trainer, or cleared, since this one "
                    "last used it. This one can still generate and save. To go on from the folder, build a new one."
                )
            self._is_training = True
            try:
                yield loop
            finally:
                self._is_training = False
                self._last_log_version = self._log_version()

    def _log_version(self) -> tuple[int, int] | None:
        """Returns a value that changes whenever anyone trains in the folder."""
        log = self.metrics_file
        return (log.stat().st_mtime_ns, log.stat().st_size) if log.exists() else None

    def _offload_others(self) -> None:
        """Moves the arrays of idle sessions to the host.

        A cell that is run again builds its new trainer while the old one is still alive.
        """
        for other in list(_SESSIONS):
            if other is not self and not other._users and other._offloaded is None and other.loop.state.is_whole:
                other._offloaded = OffloadedState(other.loop.state)
                other._offloaded.leave_devices()

    def _restore(self) -> None:
        """Brings the state back to the devices or, if an update was cut short, reads the last checkpoint."""
        if self._offloaded:
            self.loop.state = self._offloaded.restore()
            self._offloaded = None
        if not self.loop.state.is_whole:  # A second Ctrl-C does not wait for the optimiser.
            self.folder.checkpoints.wait()
            logger.warning("An update was cut short, so the run goes back to step %d.", self.folder.checkpoints.step)
            for array in jax.tree.leaves(self.loop.state):
                if not array.is_deleted():
                    array.delete()
            self.loop.load_state()
