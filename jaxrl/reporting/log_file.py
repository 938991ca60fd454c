"""JSON Lines files whose objects each belong to a step."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrl.errors import FolderError


def append_step(file: Path, step: int, values: Mapping[str, Any]) -> None:
    """A value that is not finite is left out, since JSON has no way to write it."""
    with file.open("a", encoding="utf-8") as stream:
        stream.write(json.dumps({"step": step} | _finite(values) | {"step": step}, default=str) + "\n")


def _finite(values: Mapping[str, Any]) -> dict[str, Any]:
    kept = ((key, value) for key, value in values.items() if not isinstance(value, float) or math.isfinite(value))
    return {key: _finite(value) if isinstance(value, dict) else value for key, value in kept}


def read(file: Path) -> list[dict[str, Any]]:
    """Returns the whole lines, and changes nothing."""
    return list(map(json.loads, file.read_bytes().split(b"\n")[:-1])) if file.exists() else []


def rewind(file: Path, last_step: int) -> list[dict[str, Any]]:
    """Cuts off the steps after `last_step`, and a line left half written. Returns the steps that remain."""
    if not file.exists():
        return []
    kept, size = [], 0
    with file.open("rb+") as stream:
        for number, line in enumerate(stream, 1):
            if not line.endswith(b"\n"):
                break
            try:
                values = json.loads(line)
                if values["step"] > last_step:
                    break
            except (ValueError, KeyError, TypeError):
                raise FolderError(f"{file}, line {number}, is not a step's record. Mend or remove that line.") from None
            kept.append(values)
            size += len(line)
        stream.truncate(size)
    return kept
