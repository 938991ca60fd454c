"""Writes a run's logs and warnings as it goes, and passes them on to its report and its loggers."""

import atexit
import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl.config.sections import Config
from jaxrl.credentials import for_sharing
from jaxrl.reporting import log_file
from jaxrl.reporting.change_log import read_changes
from jaxrl.reporting.history import MetricHistory
from jaxrl.reporting.monitor import Monitor
from jaxrl.reporting.record import RunRecord, name_of
from jaxrl.reporting.warning_log import WarningLog
from jaxrl.weights import folders


@dataclasses.dataclass
class RunLogger:
    path: Path
    stage: str = ""
    first_step: int = 0
    """How many steps earlier stages took. All stages share the logs, whose steps count on from there."""

    def __post_init__(self) -> None:
        self._warnings = WarningLog.of(self.path)
        self._monitor: Monitor | None = None
        self._close_loggers: Callable[[], object] = lambda: None
        self._history: list[dict[str, Any]] = []
        self._step = 0
        self._openings = 0
        self._last_snapshot: tuple[Any, ...] | None = None

    @contextlib.contextmanager
    def opened(self, config: Config, step: int) -> Iterator[list[dict[str, Any]]]:
        """Forgets what came after `step`, and yields the metrics up to it. `config` is the whole job's.

        A second opening, as in a notebook, means that more will follow. From then on the loggers stay open in between,
        and as long as nothing else has changed the logs, they are not read again.
        """
        self._openings += 1
        if self._last_snapshot != self._snapshot(config, step):
            self._read_back(config, step)
        self._last_snapshot = None
        self._step = step
        monitor = self._monitor
        assert monitor is not None
        with self._warnings.opened(self.first_step + step), contextlib.ExitStack() as on_exit:
            on_exit.callback(monitor.refresh)
            try:
                yield list(self._history)
                if self._openings > 1:
                    self._last_snapshot = self._snapshot(config, self._step)
            except Exception:
                monitor.close_loggers(failed=True)
                raise
            finally:
                if self._last_snapshot is None:
                    self._close_loggers()

    def rewind_metrics(self, last_step: int) -> list[dict[str, Any]]:
        lines = self._rewind_metrics(self.first_step + last_step)
        if self._monitor:
            self._monitor.rewind(lines, self.first_step + last_step)
        return list(self._history)

    def rewind_answers(self, last_step: int) -> None:
        with folders.writing(self.path):
            log_file.rewind(self.path / "answers.jsonl", self.first_step + last_step)

    def log(self, name: str, step: int, records: Sequence[Mapping[str, Any]]) -> None:
        stage = {"stage": self.stage} if self.stage else {}
        file = self.path / f"{name}.jsonl"
        self._step = step
        self._warnings.step = self.first_step + step
        with folders.writing(self.path):
            lines = [
                log_file.append_step(file, self.first_step + step, {**stage, **record}) for record in records if record
            ]
        if name == "metrics":
            self._history += [line | {"step": step} for line in lines]
        if self._monitor and lines:
            self._monitor.add(name, lines)

    def _read_back(self, config: Config, step: int) -> None:
        """Cuts the logs back to `step`, and starts the report and the loggers from what is left."""
        self._close_loggers()
        last_step = (self.first_step + step) or -1  # A run that starts afresh keeps nothing, not even step 0.
        with folders.writing(self.path, key="run.dir"):
            for name in ("extras", "trajectories", "answers", "groups", "changes"):
                log_file.rewind(self.path / f"{name}.jsonl", last_step)
            lines = self._rewind_metrics(last_step)
            self._warnings.load(afresh=last_step < 0 and self._openings == 1)
        name = name_of(Path(config.run.dir))
        settings = for_sharing(config.model_dump(mode="json"))
        record = RunRecord(name, settings, MetricHistory(lines), self._warnings.messages)
        record.read_groups(self.path)
        record.changes += read_changes(self.path)
        self._monitor = Monitor(self.path, record, config.monitoring)
        self._close_loggers = weakref.finalize(self, self._monitor.close_loggers)
        self._monitor.start_loggers(lines, last_step)
        atexit.register(self._close_loggers)  # The last to register is called first, so before wandb shuts down.

    def _rewind_metrics(self, last_step: int) -> list[dict[str, Any]]:
        """Counts steps as the file does, and returns the lines of all stages."""
        lines = log_file.rewind(self.path / "metrics.jsonl", last_step)
        first = self.first_step
        self._history = [line | {"step": line["step"] - first} for line in lines if line["step"] >= first]
        return lines

    def _snapshot(self, config: Config, step: int) -> tuple[Any, ...]:
        """Returns a value that changes if the config, the step or the metrics file does."""
        stats = [file.stat() for file in self.path.glob("metrics.jsonl")]
        return config, step, [(stat.st_size, stat.st_mtime_ns) for stat in stats]
