"""Shows how far a slow task has come: as a bar in a terminal, and as a line now and then on stderr elsewhere.

A task that ends soon shows nothing, and neither does a host other than the first.
"""

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

import rich
from rich import filesize
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from jaxrl.display import printable

BYTES = "bytes"
SECONDS_TO_BAR = 1.0
SECONDS_TO_LINE = 5.0
SECONDS_BETWEEN_LINES = 30.0
_Item = TypeVar("_Item")


class SlowTask:
    """A context whose `advance` and `update` may be called from any thread."""

    def __init__(self, title: str, total: int, unit: str):
        self._title = printable(title)
        self._total = total
        self._unit = unit
        self._done = 0
        self._console = rich.get_console()
        self._next_time = time.monotonic() + (SECONDS_TO_BAR if self._console.is_interactive else SECONDS_TO_LINE)
        self._bar: Progress | None = None
        self._lock = threading.RLock()

    def __enter__(self) -> "SlowTask":
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            # A thread that outlives the task must not bring its bar back.
            self._next_time = float("inf")
            if self._bar:
                self._bar.stop()

    def track(self, items: Iterable[_Item]) -> Iterator[_Item]:
        """Yields the items, and counts each as done when the next is asked for."""
        for item in items:
            yield item
            self.advance()

    def advance(self, amount: int = 1) -> None:
        with self._lock:
            self.update(self._done + amount, self._total)

    def update(self, done: int, total: int) -> None:
        with self._lock:
            self._done = done
            self._total = total
            if self._console.quiet or done >= total or time.monotonic() < self._next_time:
                return
            if self._console.is_interactive:
                self._draw_bar()
            else:
                print(f"{self._title}: {self._count}", file=sys.stderr, flush=True)
                self._next_time = time.monotonic() + SECONDS_BETWEEN_LINES

    @property
    def _count(self) -> str:
        if self._unit == BYTES:
            return f"{filesize.decimal(self._done)} of {filesize.decimal(self._total)}"
        return f"{self._done:,} of {self._total:,} {self._unit}"

    def _draw_bar(self) -> None:
        if self._bar is None:
            title = TextColumn("{task.description}", markup=False)
            columns = title, BarColumn(20), TextColumn("{task.fields[count]}"), TimeRemainingColumn()
            self._bar = Progress(*columns, console=self._console, transient=True, refresh_per_second=4)
            self._bar.add_task(self._title, completed=self._done, total=self._total, count=self._count)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=self._done, total=self._total, count=self._count)
