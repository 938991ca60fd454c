"""Keeps a run's warnings in `warnings.jsonl`: each once, however often the run is resumed."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from jaxrl.credentials import for_sharing
from jaxrl.display import printable
from jaxrl.errors import FolderError
from jaxrl.reporting import log_file

_FILE = "warnings.jsonl"
# An environment's errors can differ in every episode.
_MAX_WARNINGS = 100
_MAX_CHARACTERS = 2000


def read_warnings(folder: Path) -> dict[str, int]:
    warnings: dict[str, int] = {}
    for number, line in log_file.numbered(folder / _FILE):
        if not isinstance(line.get("message"), str):
            raise FolderError(f"{folder / _FILE}, line {number}, has no message. Mend or remove that line.")
        warnings.setdefault(line["message"], line["step"])
    return warnings


class WarningLog(logging.Handler):
    """A logging handler that writes jaxrl's warnings to a run's folder.

    Many warnings come while a job is checked and loaded, before it has a folder. Those wait until it is `opened`.
    """

    def __init__(self, folder: Path | str):
        """Takes jaxrl's warnings from now on, until another run does."""
        super().__init__(logging.WARNING)
        self.folder = Path(folder).expanduser().absolute()
        self.step = 0
        self.messages: dict[str, int] = {}
        self._waiting: dict[str, None] = {}
        self._is_open = False
        self._listen()

    @classmethod
    def of(cls, folder: Path) -> "WarningLog":
        """Returns the handler that has been listening for this folder, or else a new one."""
        for handler in logging.getLogger("jaxrl").handlers:
            if isinstance(handler, cls) and handler.folder == folder.absolute():
                return handler
        return cls(folder)

    def load(self, *, afresh: bool) -> None:
        if afresh:
            (self.folder / _FILE).unlink(missing_ok=True)
        log_file.rewind(self.folder / _FILE, sys.maxsize)
        self.messages = read_warnings(self.folder)

    @contextlib.contextmanager
    def opened(self, step: int) -> Iterator[None]:
        self._listen()
        self.step = step
        self._is_open = True
        try:
            self._write_waiting()
            yield
        finally:
            self._is_open = False

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        logger = logging.getLogger("jaxrl")
        # Python prints a warning only while no handler at all is set, and this one must not silence it.
        if logger.handlers == [self] and not (logger.propagate and logging.root.handlers):
            print(printable(message), file=sys.stderr)
        if len(self._waiting) < _MAX_WARNINGS:
            self._waiting[for_sharing(message)[:_MAX_CHARACTERS]] = None
        if self._is_open:
            self._write_waiting()

    def _listen(self) -> None:
        logger = logging.getLogger("jaxrl")
        others = [handler for handler in logger.handlers if not isinstance(handler, WarningLog)]
        logger.handlers = [*others, self]

    def _write_waiting(self) -> None:
        waiting = self._waiting
        self._waiting = {}
        for message in waiting:
            if message not in self.messages and len(self.messages) < _MAX_WARNINGS:
                self.messages[message] = self.step
                # The warning may be that the disk is full. It has been printed, and the report still gets it.
                with contextlib.suppress(OSError):
                    log_file.append_step(self.folder / _FILE, self.step, {"message": message})
