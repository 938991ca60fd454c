"""Folders that appear and vanish whole, whenever the process dies.

On a disk, that takes a rename. In a bucket, and in a folder that may hold a user's files too, the file by which the
folder is known comes last and goes first.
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
_TELLING = ("config.json", "adapter_config.json", MARKER)


@contextlib.contextmanager
def staged(folder: Path, *, replace: bool = False, swap: bool = False) -> Iterator[Path]:
    """Yields an empty folder, which becomes `folder` once the block has ended well. Of several hosts, the first's.

    With `replace`, `folder` may hold an earlier model. Its other files, such as a model card or `.git`, stay.
    With `swap`, which is for disks, all that it held goes.
    """

    def finish() -> None:
        with writing(folder):
            if replace and target.exists():
                _renew(staging, target)
            elif swap and target.exists():
                _swap(staging, target)
            else:
                (copy_into if buckets.is_remote(target) else publish)(staging, target)

    target = folder if buckets.is_remote(folder) else folder.resolve()
    with writing(folder), scratch_for(target) as staging:
        yield staging
        multihost.on_first(finish)


@contextlib.contextmanager
def scratch_for(folder: Path) -> Iterator[Path]:
    """Yields an empty folder on this machine, if it can be on the same disk as `folder`."""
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
    buckets.copy_files(source, target, _in_order(source))


def _in_order(folder: Path) -> list[str]:
    return sorted(buckets.sizes_in(folder), key=lambda name: _TELLING.index(name) if name in _TELLING else -1)


def _renew(staging: Path, target: Path) -> None:
    flush(staging.rglob("*"))
    # The new weights may be in another number of files.
    for old in [path for pattern in (*reversed(_TELLING), *WEIGHT_FILES) for path in target.glob(pattern)]:
        old.unlink()
    if buckets.is_remote(target):
        copy_into(staging, target)
        return
    for name in _in_order(staging):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(target / name)
    flush([target])


def _swap(staging: Path, target: Path) -> None:
    """The old folder is deleted only once the new one is flushed under its name, and comes back after a failure."""
    flush([*staging.rglob("*"), staging])
    old = unfinished_beside(target)
    try:
        target.rename(old)
        staging.rename(target)
    finally:
        if not target.exists():
            old.rename(target)
    flush([target.parent])
    buckets.remove(old)


def publish(staging: Path, target: Path) -> None:
    """Without the flushes, a machine that lost its power could come back with the name but not the contents."""
    flush([*staging.rglob("*"), staging])
    flush([staging.rename(target).parent])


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
    if buckets.is_remote(folder):
        for name in reversed(_TELLING):
            (folder / name).unlink(missing_ok=True)
    buckets.remove(folder if buckets.is_remote(folder) else folder.rename(unfinished_beside(folder)))


def clear_unfinished(folder: Path, *, of_checkpoints: bool = False) -> None:
    """Removes what a process that died was writing or deleting in `folder`."""
    if not buckets.is_remote(folder):
        unfinished = set(folder.glob(f"{_UNFINISHED}*"))
    else:
        unfinished = set(by_step(folder)) - set(checkpoints_in(folder)) if of_checkpoints else set()
    for path in unfinished:
        buckets.remove(path)


def link(path: Path, name: str) -> None:
    """Points `path` at its neighbour `name`, where links can be made at all."""
    if not buckets.is_remote(path):
        with contextlib.suppress(OSError):
            # A copy of a run may have a folder in the link's place.
            if path.is_dir() and not path.is_symlink():
                discard(path)
            (new := unfinished_beside(path)).symlink_to(name, target_is_directory=True)
            new.replace(path)
