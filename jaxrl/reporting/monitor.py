"""Refreshes a run's report and feeds its loggers. Whatever goes wrong there, the run goes on."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl.reporting.change_log import Change
from jaxrl.reporting.config import MonitoringConfig
from jaxrl.reporting.groups import GroupRecord
from jaxrl.reporting.history import MetricHistory, numbers_of
from jaxrl.reporting.loggers import Logger, TensorBoard, WeightsAndBiases
from jaxrl.reporting.page import write_report
from jaxrl.reporting.record import RunRecord

logger = logging.getLogger(__name__)

Lines = Sequence[Mapping[str, Any]]


class Monitor:
    def __init__(self, folder: Path, record: RunRecord, settings: MonitoringConfig):
        self._folder = folder
        self._record = record
        self._settings = settings
        self._loggers: dict[str, Logger] = {}
        self._started = time.monotonic()
        self._next_refresh = self._started
        self._has_warned = False

    def start_loggers(self, history: Lines, last_step: int) -> None:
        """Starts the loggers that are switched on. One that is new to the run gets its `history` first."""
        folder = self._folder
        settings = self._settings
        kinds: list[tuple[str, bool, Callable[[], Logger]]] = [
            ("TensorBoard", settings.tensorboard, lambda: TensorBoard(folder, last_step)),
            ("Weights & Biases", settings.wandb, lambda: WeightsAndBiases(folder, last_step, settings, self._record)),
        ]
        for name, is_on, start in kinds:
            if not is_on:
                continue
            with self._dropping_on_error(name):
                backend = start()
                self._loggers[name] = backend
                if backend.is_new:
                    for line in history:
                        backend.metrics(line["step"], numbers_of(line))

    def add(self, log: str, lines: Lines) -> None:
        """Passes on the lines that one step has added to a log."""
        step = lines[0]["step"]
        if log == "groups":
            groups = [GroupRecord(**line) for line in lines]
            self._record.add_groups(groups)
            self._call_loggers(
                lambda backend: backend.samples(step, [row for group in groups for row in group.table()])
            )
        elif log == "changes":
            self._record.changes += [Change(step, line["changed"]) for line in lines]
        elif log == "metrics":
            (line,) = lines
            self._record.history.add(line)
            self._call_loggers(lambda backend: backend.metrics(step, numbers_of(line)))
            if time.monotonic() >= self._next_refresh:
                self.refresh()

    def rewind(self, history: Lines, last_step: int) -> None:
        self._record.history = MetricHistory(history)
        self._call_loggers(lambda backend: backend.rewind(last_step))

    def refresh(self) -> None:
        """Flushes the loggers and rewrites the report.

        The next refresh waits a tenth of the run so far, up to a minute, and long enough to cost only 1% of the time.
        """
        self._call_loggers(lambda backend: backend.flush())
        start = time.monotonic()
        file = self._folder / "report.html"
        try:
            write_report([self._record], file)
        except Exception as error:  # noqa: BLE001 (no report is worth a run)
            if not self._has_warned:
                logger.warning("Cannot write %s: %s. Training goes on.", file, _reason(error))
            self._has_warned = True
        now = time.monotonic()
        wait_for_cost = 100 * (now - start)
        wait_for_age = min((now - self._started) / 10, 60)
        self._next_refresh = now + max(wait_for_cost, wait_for_age)

    def close_loggers(self, *, failed: bool = False) -> None:
        self._call_loggers(lambda backend: backend.close(failed=failed))
        self._loggers.clear()

    def _call_loggers(self, call: Callable[[Logger], None]) -> None:
        for name, backend in list(self._loggers.items()):
            with self._dropping_on_error(name):
                call(backend)

    @contextlib.contextmanager
    def _dropping_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 (another's library, with a network and a disk behind it)
            logger.warning("%s failed: %s. Training goes on without it.", name, _reason(error))
            if broken := self._loggers.pop(name, None):
                with contextlib.suppress(Exception):
                    broken.close(failed=True)


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"{type(error).__name__}: {error}".rstrip(". ")
