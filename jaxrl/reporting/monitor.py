"""Keeps a run's report fresh and its loggers fed. Whatever goes wrong there, the run goes on."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl.reporting.change_log import Change
from jaxrl.reporting.config import MonitoringConfig
from jaxrl.reporting.groups import GroupRecord
from jaxrl.reporting.loggers import Logger, TensorBoard, WeightsAndBiases
from jaxrl.reporting.page import write_report
from jaxrl.reporting.record import RunRecord
from jaxrl.reporting.series import MetricHistory, numbers_of

logger = logging.getLogger(__name__)

Lines = Sequence[Mapping[str, Any]]


class Monitor:
    def __init__(self, folder: Path, record: RunRecord, settings: MonitoringConfig):
        self._folder = folder
        self._record = record
        self._settings = settings
        self._loggers: dict[str, Logger] = {}
        self._began = self._next_refresh = time.monotonic()
        self._has_warned = False

    def start_loggers(self, history: Lines, last_step: int) -> None:
        """One that is new to the run gets its `history` first."""
        folder = self._folder
        settings = self._settings
        kinds: list[tuple[str, bool, Callable[[], Logger]]] = [
            ("TensorBoard", settings.tensorboard, lambda: TensorBoard(folder, last_step)),
            ("Weights & Biases", settings.wandb, lambda: WeightsAndBiases(folder, last_step, settings, self._record)),
        ]
        for name, start in ((name, start) for name, is_on, start in kinds if is_on):
            with self._guarding(name):
                self._loggers[name] = started = start()
                for line in history if started.is_new else ():
                    started.metrics(line["step"], numbers_of(line))

    def add(self, log: str, lines: Lines) -> None:
        """Takes the lines that one step has added to a log."""
        step = lines[0]["step"]
        if log == "groups":
            groups = [GroupRecord(**line) for line in lines]
            self._record.add_groups(groups)
            self._tell(lambda it: it.samples(step, [row for group in groups for row in group.table()]))
        elif log == "changes":
            self._record.changes += [Change(step, line["changed"]) for line in lines]
        elif log == "metrics":
            (line,) = lines
            self._record.series.add(line)
            self._tell(lambda it: it.metrics(step, numbers_of(line)))
            if time.monotonic() >= self._next_refresh:
                self.refresh()

    def rewind(self, history: Lines, last_step: int) -> None:
        self._record.series = MetricHistory(history)
        self._tell(lambda it: it.rewind(last_step))

    def refresh(self) -> None:
        """The next one waits a tenth of the run so far, up to a minute, and long enough to cost 1% of the time."""
        self._tell(lambda it: it.flush())
        start = time.monotonic()
        file = self._folder / "report.html"
        try:
            write_report([self._record], file)
        except Exception as error:  # noqa: BLE001 (no report is worth a run)
            if not self._has_warned:
                logger.warning("Cannot write %s: %s. Training goes on.", file, _reason(error))
            self._has_warned = True
        now = time.monotonic()
        self._next_refresh = now + max(100 * (now - start), min((now - self._began) / 10, 60))

    def close_loggers(self, *, failed: bool = False) -> None:
        self._tell(lambda it: it.close(failed=failed))
        self._loggers.clear()

    def _tell(self, call: Callable[[Logger], None]) -> None:
        for name, each in list(self._loggers.items()):
            with self._guarding(name):
                call(each)

    @contextlib.contextmanager
    def _guarding(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 (another's library, with a network and a disk behind it)
            logger.warning("%s failed: %s. Training goes on without it.", name, _reason(error))
            if broken := self._loggers.pop(name, None):
                with contextlib.suppress(Exception):
                    broken.close(failed=True)


def _reason(error: Exception) -> str:
    return (isinstance(error, OSError) and error.strerror) or f"{type(error).__name__}: {error}".rstrip(". ")
