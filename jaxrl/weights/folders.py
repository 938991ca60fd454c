"""Folders that jaxrl writes: whole or not at all, and marked with their format."""

import contextlib
import json
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from jaxrl.errors import FolderError, ModelError

FORMAT = 1
MARKER = "jaxrl.json"
TUNING_FILE = "tuning.json"
UNFINISHED = ".unfinished-"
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
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def mark(folder: Path, kind: Kind, **facts: Any) -> None:
    write_json(folder / MARKER, {"format": FORMAT, "kind": kind} | facts)


def kind_of(folder: Path) -> Kind | None:
    """Returns what jaxrl stored in `folder`, or None if it is not one of jaxrl's."""
    if not (folder / MARKER).is_file():
        return None
    marker = read_json(folder / MARKER)
    if marker.get("format") != FORMAT:
        raise FolderError(
            f"{folder / MARKER} gives format {marker.get('format')!r}, and this jaxrl reads format {FORMAT}. "
            "Upgrade jaxrl."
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
        raise FolderError(f"Cannot write {f'{key} ' if key else ''}{folder}: {error.strerror or error}.") from error


@contextlib.contextmanager
def staged(folder: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yields an empty folder, which becomes `folder` once the block has ended well."""
    target = folder.resolve()
    staging = _unfinished_beside(target)
    try:
        with writing(folder):
            staging.mkdir(parents=True)
            yield staging
            if replace and target.exists():
                discard(target)
            staging.rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def discard(folder: Path) -> None:
    """Deletes a folder so that, if the process dies, no part of it is left under its name."""
    shutil.rmtree(folder.rename(_unfinished_beside(folder)))


def _unfinished_beside(folder: Path) -> Path:
    return folder.with_name(f"{UNFINISHED}{uuid.uuid4().hex}")


def checkpoints_of(run: Path, stage: str = "") -> list[Path]:
    """Returns the finished checkpoints of a run, or of one of its stages, oldest first."""
    paths = (run / "checkpoints" / stage).glob("*")
    return sorted((path for path in paths if path.name.isdecimal()), key=lambda path: int(path.name))
