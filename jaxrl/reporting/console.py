"""Prints a run's progress: a bar in a terminal, or a line for each step in a log file."""

import contextlib
import datetime
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence

import rich
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column, Table
from rich.text import Text

from jaxrl.display import printable

Metrics = Mapping[str, float]
# A step's line has those of these that the run measures.
_SHOWN = {
    "reward/mean": "reward {:.3f}",
    "teacher_kl": "KL to teacher {:.3f}",
    "teacher_divergence": "divergence from teacher {:.3f}",
    "cross_entropy": "loss {:.3f}",
    "pairs/loss": "loss {:.3f}",
    "pairs/accuracy": "ranked right {:.0%}",
    "completion/length": "length {:,.1f}",
    "completion/truncated": "cut off {:.0%}",
    "kl": "KL {:.4f}",
}


def print_message(text: str) -> None:
    if not rich.get_console().quiet:
        print(printable(text), flush=True)


def print_compiling(title: str) -> None:
    print_message(f"Compiling {title}...")


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*header, box=None, padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # A log file has no edge, at which rich would cut cells short.
    console = rich.get_console() if rich.get_console().is_terminal else Console(width=1000, force_jupyter=False)
    with console.capture() as captured:
        console.print(table)
    if not rich.get_console().quiet:
        print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def excerpt(text: str, width: int = 60) -> str:
    """Returns the end of `text` on one line; the end is where questions and answers are."""
    line = " ".join(text.split())
    return line if len(line) <= width else f"...{line[3 - width :]}"


@contextlib.contextmanager
def progress(done: int, total: int) -> Iterator[Callable[[Sequence[Metrics], int, bool], None]]:
    """Yields a function to call after each step: with the history, the total, and whether a log should get a line."""
    console = rich.get_console()
    # In a narrow terminal the figures wrap, where by default they would be cut short.
    figures = TextColumn("{task.description}", table_column=Column(no_wrap=False))
    columns = TextColumn("step"), MofNCompleteColumn(table_column=Column(no_wrap=True)), BarColumn(10), figures
    with Progress(*columns, console=console, disable=not console.is_interactive, refresh_per_second=1) as bar:
        task = bar.add_task("starting", completed=done, total=total)

        def advance(history: Sequence[Metrics], total: int, is_logged: bool) -> None:
            step = int(history[-1]["step"])
            status = _status(history[-min(step - done, 9) :], total - step)
            bar.update(task, completed=step, total=total, description=status)
            if is_logged and not console.is_interactive:
                print_message(f"step {step}/{total}  {status}")

        yield advance


def _status(recent: Sequence[Metrics], steps_left: int) -> str:
    last = recent[-1]
    # The lower median, so that a step spent compiling stops counting at once.
    step_seconds = statistics.median_low(metrics["time/step"] for metrics in recent)
    left = datetime.timedelta(seconds=round(steps_left * step_seconds))
    figures = [form.format(last[key]) for key, form in _SHOWN.items() if math.isfinite(last.get(key, math.nan))]
    speed = f"{last['time/step']:.1f} s/step  {last['speed/tokens_per_second']:,.0f} tokens/s"
    return "  ".join([*figures, speed, f"{left} left"])
