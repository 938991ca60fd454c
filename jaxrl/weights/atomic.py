"""Writes and deletes folders atomically, so that none is left half done when the process dies.

On a disk, that takes a rename. In a bucket, and in a folder that may hold a user's files too, the file by which the
folder is recognised is written last and deleted first.
"""

import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxrl.sharding import multihost
from jaxrl.weights import buckets
from jaxrl.weights.folders import MARKER, by_step, checkpoints_in, writing
from jaxrl.weights.tensor_files import WEIGHT_FILES

_UNFINISHED = ".unfinished-"
_IDENTIFYING_FILES = ("config.json", "adapter_config.json", MARKER)


@contextlib.contextmanager
def staged(folder: Path, *, replace: bool = False, swap: bool = False) -> Iterator[Path]:
    """Yields an empty folder, which becomes `folder` if the block succeeds. Of several hosts, the first's is kept.

    With `replace`, `folder` may hold an earlier model. Its other files, such as a model card or `.git`, stay.
    With `swap`, which is for disks, all that it held is deleted.
    """

    def finish() -> None:
        with writing(folder):
            if replace and target.exists():
                _replace_model_files(scratch, target)
            elif swap and target.exists():
                _swap(scratch, target)
            elif buckets.is_remote(target):
                copy_into(scratch, target)
            else:
                publish(scratch, target)

    target = folder if buckets.is_remote(folder) else folder.resolve()
    with writing(folder), scratch_for(target) as scratch:
        yield scratch
        multihost.on_first(finish)


@contextlib.contextmanager
def scratch_for(folder: Path) -> Iterator[Path]:
    """Yields an empty folder on this machine, on the same disk as `folder` where possible."""
    is_beside = multihost.is_first() and not buckets.is_remote(folder)
    scratch = unfinished_beside(folder if is_beside else Path(tempfile.gettempdir(), "jaxrl"))
    try:
        scratch.mkdir(parents=True)
        yield scratch
    finally:
        buckets.remove(scratch)


def unfinished_beside(folder: Path) -> Path:
    return folder.with_name(f"{_UNFINISHED}{uuid.uuid4().hex}")


def copy_into(source: Path, target: Path) -> None:
    buckets.copy_files(source, target, _files_in_write_order(source))


def _files_in_write_order(folder: Path) -> list[str]:
    """Lists a folder's files, with those that identify it last."""

    def rank(name: str) -> int:
        return _IDENTIFYING_FILES.index(name) if name in _IDENTIFYING_FILES else -1

    return sorted(buckets.sizes_in(folder), key=rank)


def _replace_model_files(scratch: Path, target: Path) -> None:
    flush(scratch.rglob("*"))
    # The new weights may be in another number of files.
    patterns = (*reversed(_IDENTIFYING_FILES), *WEIGHT_FILES)
    old_files = [path for pattern in patterns for path in target.glob(pattern)]
    for file in old_files:
        file.unlink()
    if buckets.is_remote(target):
        copy_into(scratch, target)
        return
    for name in _files_in_write_order(scratch):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).replace(target / name)
    flush([target])


def _swap(scratch: Path, target: Path) -> None:
    """Replaces `target` with `scratch`.

    The old folder is deleted only once the new one is flushed under its name, and comes back after a failure.
    """
    flush([*scratch.rglob("*"), scratch])
    old = unfinished_beside(target)
    try:
        target.rename(old)
        scratch.rename(target)
    finally:
        if not target.exists():
            old.rename(target)
    flush([target.parent])
    buckets.remove(old)


def publish(scratch: Path, target: Path) -> None:
    """Renames `scratch` to `target`, durably.

    Without the flushes, a machine that lost its power could come back with the name but not the contents.
    """
    flush([*scratch.rglob("*"), scratch])
    scratch.rename(target)
    flush([target.parent])


def flush(paths: Iterable[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # Some network file systems cannot flush a folder.
                raise
        finally:
            os.close(descriptor)


def discard(folder: Path) -> None:
    """Deletes a folder, after making sure that what is left of it cannot be taken for a whole one."""
    if buckets.is_remote(folder):
        for name in reversed(_IDENTIFYING_FILES):
            (folder / name).unlink(missing_ok=True)
        buckets.remove(folder)
    else:
        renamed = folder.rename(unfinished_beside(folder))
        buckets.remove(renamed)


def clear_unfinished(folder: Path, *, of_checkpoints: bool = False) -> None:
    """Removes what a process that died was writing or deleting in `folder`."""
    if not buckets.is_remote(folder):
        unfinished = set(folder.glob(f"{_UNFINISHED}*"))
    elif of_checkpoints:
        unfinished = set(by_step(folder)) - set(checkpoints_in(folder))
    else:
        unfinished = set()
    for path in unfinished:
        buckets.remove(path)


def link(path: Path, name: str) -> None:
    """Points `path` at its neighbour `name`, where links can be made at all."""
    if not buckets.is_remote(path):
        with contextlib.suppress(OSError):
            # A copy of a run may have a folder in the link's place.
            if path.is_dir() and not path.is_symlink():
                discard(path)
            new_link = unfinished_beside(path)
            new_link.symlink_to(name, target_is_directory=True)
            new_link.replace(path)
