"""What a run tells of itself as it goes: its logs and warnings, and through them its report and loggers."""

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
from jaxrl.reporting.monitor import Monitor
from jaxrl.reporting.record import RunRecord, name_of
from jaxrl.reporting.series import MetricHistory
from jaxrl.reporting.warning_log import WarningLog
from jaxrl.weights import folders


@dataclasses.dataclass
class RunLogger:
    path: Path
    stage: str = ""
    first_step: int = 0
    """The stages of a job share its logs, so the steps of earlier ones count there."""

    def __post_init__(self) -> None:
        self._warnings = WarningLog.of(self.path)
        self._monitor: Monitor | None = None
        self._close_loggers: Callable[[], object] = lambda: None
        self._history: list[dict[str, Any]] = []
        self._step = 0
        self._openings = 0
        self._left_as: tuple[Any, ...] | None = None

    @contextlib.contextmanager
    def opened(self, config: Config, step: int) -> Iterator[list[dict[str, Any]]]:
        """Forgets what came after `step`, and yields the metrics up to it. `config` is the whole job's.

        A journal that is opened a second time, as in a notebook, will be again. From then on its loggers stay open in
        between, and as long as nothing else has changed its logs, they are not read again.
        """
        self._openings += 1
        if self._left_as != self._state(config, step):
            self._read_back(config, step)
        self._left_as, self._step, monitor = None, step, self._monitor
        assert monitor is not None
        with self._warnings.opened(self.first_step + step), contextlib.ExitStack() as at_last:
            at_last.callback(monitor.refresh)
            try:
                yield list(self._history)
                if self._openings > 1:
                    self._left_as = self._state(config, self._step)
            except Exception:
                monitor.close_loggers(failed=True)
                raise
            finally:
                if self._left_as is None:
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
        self._step, self._warnings.step = step, self.first_step + step
        with folders.writing(self.path):
            lines = [log_file.append_step(file, self.first_step + step, {**stage, **it}) for it in records if it]
        if name == "metrics":
            self._history += [line | {"step": step} for line in lines]
        if self._monitor and lines:
            self._monitor.add(name, lines)

    def _read_back(self, config: Config, step: int) -> None:
        self._close_loggers()
        last_step = self.first_step + step or -1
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

    def _state(self, config: Config, step: int) -> tuple[Any, ...]:
        files = [file.stat() for file in self.path.glob("metrics.jsonl")]
        return config, step, [(it.st_size, it.st_mtime_ns) for it in files]
