"""Sends a run's metrics, and tables of its completions, to TensorBoard and Weights & Biases."""

import contextlib
import html
import math
import os
import sys
import time
import uuid
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol

from jaxrl.reporting import console, log_file
from jaxrl.reporting.config import MonitoringConfig
from jaxrl.reporting.groups import TABLE_COLUMNS
from jaxrl.reporting.record import RunRecord

Table = Sequence[Sequence[Any]]


class Logger(Protocol):
    is_new: bool
    """Whether it has none of the run's earlier steps."""

    def metrics(self, step: int, values: Mapping[str, float]) -> None: ...

    def samples(self, step: int, table: Table) -> None: ...

    def rewind(self, last_step: int) -> None: ...

    def flush(self) -> None: ...

    def close(self, *, failed: bool) -> None: ...


class TensorBoard:
    def __init__(self, folder: Path, last_step: int):
        # SummaryWriter writes from a thread. If that meets a full disk it dies, and the next call blocks for ever.
        from tensorboardX.event_file_writer import EventsWriter

        folder = folder.absolute() / "tensorboard"
        folder.mkdir(exist_ok=True)
        earlier_files = len(list(folder.glob("events.*")))
        # A file's name has only the second of its start, and a namesake would be overwritten.
        self._writer = EventsWriter(str(folder / "events"), f".{earlier_files:04}")
        self.is_new = not earlier_files
        self._last_flush = -math.inf
        self.rewind(-1 if self.is_new else last_step)

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        tags = [{"tag": console.printable(key), "simple_value": value} for key, value in values.items()]
        self._write(step, summary={"value": tags})

    def samples(self, step: int, table: Table) -> None:
        from tensorboardX.summary import text

        # Markdown leaves a block of HTML alone, so that nothing in a completion is read as a link or an image.
        rows = "".join(f"<tr>{''.join(map(_cell, row[1:]))}</tr>" for row in (TABLE_COLUMNS, *table))
        self._write(step, summary=text("samples", f"<table>{rows}</table>"))

    def rewind(self, last_step: int) -> None:
        """Writes the event at which TensorBoard drops what it has of later steps."""
        self._write(last_step + 1, session_log={"status": "START"})

    def flush(self) -> None:
        self._writer.flush()
        self._last_flush = time.monotonic()

    def close(self, *, failed: bool) -> None:
        self._writer.close()

    def _write(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
        if time.monotonic() - self._last_flush > 1:  # A flush waits for the disk.
            self.flush()


def _cell(value: Any) -> str:
    if value is None:
        text = ""
    elif isinstance(value, float):
        text = f"{value:.4g}"
    else:
        text = str(value)
    return "<td>{}</td>".format(html.escape(text).replace("\n", "<br>"))


class WeightsAndBiases:
    # A second trainer may take up a folder whose first is still about, and a run cannot be open twice.
    _open: ClassVar["weakref.WeakValueDictionary[Path, WeightsAndBiases]"] = weakref.WeakValueDictionary()

    def __init__(self, folder: Path, last_step: int, settings: MonitoringConfig, record: RunRecord):
        import wandb

        file = folder.absolute() / "wandb.jsonl"
        if earlier := self._open.get(file):
            earlier.close(failed=False)
        # The id is in a log, since those follow a run in a bucket from one machine to the next.
        earlier_runs = log_file.rewind(file, sys.maxsize if last_step >= 0 else -1)
        self.is_new = not earlier_runs
        run_id = earlier_runs[-1]["id"] if earlier_runs else os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        with _without_arguments():
            self._run = wandb.init(
                id=run_id,
                resume="allow",
                entity=settings.entity,
                project=settings.project or os.environ.get("WANDB_PROJECT") or "jaxrl",
                group=settings.group,
                name=settings.name or os.environ.get("WANDB_NAME") or record.name,
                config=record.config,
                dir=file.parent,
                # A run of the user's own stays as it is, and so does the terminal, where the progress bar is.
                reinit="create_new",
                settings=wandb.Settings(console="off", silent=True, finish_timeout=120, finish_timeout_raises=True),
            )
        self._open[file] = self
        if self.is_new:
            log_file.append_step(file, max(last_step, 0), {"id": run_id})
        # Its own count of rows cannot go back, as a resumed run may.
        self._run.define_metric("*", step_metric="step")
        self._row = self._run.step
        location = f"offline, in {Path(self._run.dir).parent}" if self._run.offline else self._run.url
        console.print_message(f"Weights & Biases: {location}")

    def metrics(self, step: int, values: Mapping[str, float]) -> None:
        self._log(step, values, commit=True)

    def samples(self, step: int, table: Table) -> None:
        import wandb

        self._log(step, {"samples": wandb.Table(list(TABLE_COLUMNS), list(table))}, commit=False)

    def rewind(self, last_step: int) -> None:
        """Does nothing: rows cannot be taken back, so a step that is done again has two."""

    def flush(self) -> None:
        """Does nothing: Weights & Biases flushes from a process of its own."""

    def close(self, *, failed: bool) -> None:
        """Finishes the run. Without `finish_timeout`, a lost network would block the model's export for ever."""
        self._run.finish(exit_code=int(failed))

    def _log(self, step: int, values: Mapping[str, Any], *, commit: bool) -> None:
        row = max(self._row, step)
        self._run.log({**values, "step": step}, step=row, commit=commit)
        self._row = row + 1 if commit else row


@contextlib.contextmanager
def _without_arguments() -> Iterator[None]:
    """Hides the command line from Weights & Biases, which records it, since an override may hold a secret."""
    arguments = sys.argv
    sys.argv = sys.argv[:1]
    try:
        yield
    finally:
        sys.argv = arguments
