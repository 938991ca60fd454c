"""Marks and recognises jaxrl's folders, reads and writes their JSON files, and lists a run's checkpoints."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from jaxrl.errors import FolderError, FormatError, ModelError
from jaxrl.weights.buckets import is_remote

FORMAT = 1
MARKER = "jaxrl.json"
TUNING_FILE = "tuning.json"
CONTENTS_FILE = "contents.json"
Kind = Literal["model", "fastdeploy", "run", "memory"]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise ModelError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}.") from None
    except (UnicodeDecodeError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} should hold a JSON object.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    replace_text(path, json.dumps(content, indent=2) + "\n")


def replace_text(path: Path, text: str) -> None:
    """Writes a file atomically: the old one or the new one is left, whenever the process dies.

    A bucket's objects are like that already.
    """
    new = path if is_remote(path) else path.with_name(f".{path.name}.new")
    new.write_text(text, encoding="utf-8")
    if new != path:
        new.replace(path)


def mark(folder: Path, kind: Kind, **facts: Any) -> None:
    write_json(folder / MARKER, {"format": FORMAT, "kind": kind} | facts)


def kind_of(folder: Path) -> Kind | None:
    """Returns what jaxrl stored in `folder`, or None if it is not one of jaxrl's."""
    if not (folder / MARKER).exists():
        return None
    marker = read_json(folder / MARKER)
    if "format" not in marker:
        raise FolderError(f"{folder / MARKER} is damaged: it gives no format.")
    if marker["format"] != FORMAT:
        raise FormatError(
            f"{folder / MARKER} gives format {marker['format']!r}, and this jaxrl reads format {FORMAT}. Upgrade jaxrl."
        )
    return marker.get("kind")


def require_vacant(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FolderError(f"{folder} exists and is not empty. Remove it, or choose another folder.")


@contextlib.contextmanager
def writing(folder: Path, key: str = "") -> Iterator[None]:
    """Turns the system's refusal to write into an error that names the folder, and its config `key` if it has one."""
    try:
        yield
    except OSError as error:
        described = f"{key} {folder}" if key else folder
        raise FolderError(f"Cannot write {described}: {error.strerror or error}.") from error


def checkpoints_in(folder: Path) -> list[Path]:
    """Returns the finished checkpoints in a run's `checkpoints`, or in a stage's folder there, oldest first."""
    return [path for path in by_step(folder) if not is_remote(path) or (path / MARKER).exists()]


def is_checkpoint(folder: Path) -> bool:
    return (folder / CONTENTS_FILE).exists()


def is_trained(model: Path) -> bool:
    """Returns whether a model's folder is a checkpoint, or an export inside its run."""
    runs = [model.parent] + [folder.parent for folder in model.parents if folder.name == "exports"]
    return is_checkpoint(model) or any(kind_of(run) == "run" for run in runs)


def by_step(folder: Path) -> list[Path]:
    return sorted((path for path in folder.glob("*") if path.name.isdecimal()), key=lambda path: int(path.name))
