"""Reads, appends to and rewinds JSON Lines files in which every object belongs to a step."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxrl.errors import FolderError


def append_step(file: Path, step: int, values: Mapping[str, Any]) -> dict[str, Any]:
    """Appends a line and returns it. A value that is not finite is left out, since JSON has no way to write it."""
    line = {"step": step} | _finite(values) | {"step": step}
    with file.open("a", encoding="utf-8") as stream:
        stream.write(json.dumps(line, default=str) + "\n")
    return line


def _finite(values: Mapping[str, Any]) -> dict[str, Any]:
    kept = ((key, value) for key, value in values.items() if not isinstance(value, float) or math.isfinite(value))
    return {key: _finite(value) if isinstance(value, dict) else value for key, value in kept}


def read(file: Path) -> list[dict[str, Any]]:
    return [values for _, values in numbered(file)]


def numbered(file: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each line's number and values, skipping a half-written last line. A missing file has no lines."""
    try:
        with file.open("rb") as stream:
            for number, line in enumerate(stream, 1):
                if values := _parse_line(line):
                    yield number, values
                elif line.strip() and _has_line_ending(line):
                    raise _broken_line_error(file, number)
    except FileNotFoundError:
        return
    except OSError as error:
        raise FolderError(f"Cannot read {file}: {error.strerror}.") from None


def rewind(file: Path, last_step: int) -> list[dict[str, Any]]:
    """Cuts off the steps after `last_step`, and a line left half written. Returns the steps that remain."""
    if not file.exists():
        return []
    kept = []
    size = 0
    with file.open("rb+") as stream:
        for number, line in enumerate(stream, 1):
            if not _has_line_ending(line):
                break
            if line.strip():
                values = _parse_line(line)
                if not values:
                    raise _broken_line_error(file, number)
                if values["step"] > last_step:
                    break
                kept.append(values)
            size += len(line)
        stream.truncate(size)
    return kept


def _parse_line(line: bytes) -> dict[str, Any] | None:
    try:
        values = json.loads(line)
    except (ValueError, RecursionError):
        return None
    # pandas writes whole numbers back with a point.
    step = values.get("step") if isinstance(values, dict) else None
    is_whole = isinstance(step, int | float) and 0 <= step < 2**53 and step == int(step)
    return values | {"step": int(values["step"])} if is_whole else None


def _has_line_ending(line: bytes) -> bool:
    """Returns whether a line was written to its end.

    A file whose lines end in carriage returns alone is broken, and must not pass for one half-written line.
    """
    return line.endswith(b"\n") or b"\r" in line[:-1]


def _broken_line_error(file: Path, number: int) -> FolderError:
    return FolderError(
        f"{file}, line {number}, is not a step's record, which is a JSON object in UTF-8 on a line of its own, "
        "with a whole number as its step. Mend or remove that line."
    )
