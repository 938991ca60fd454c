"""Handles folders in a bucket, which cannot be renamed at once or appended to, and their local copies."""

import contextlib
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

from jaxrl.errors import FolderError
from jaxrl.sharding.devices import cache_folder


def as_path(name: str | os.PathLike[str]) -> Path:
    """Returns a local path or, for a bucket, an `etils.epath.Path`, which has the usual methods of a local one."""
    if not is_remote(name):
        return Path(name).expanduser()
    if not os.fspath(name).startswith("gs://"):
        raise FolderError(f"{name} is not a folder or a gs:// bucket, which are all that Orbax writes to. Mount it.")
    import fsspec
    from etils import epath

    # TensorStore and the other hosts write past this cache.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    try:
        fsspec.get_filesystem_class("gcs")
    except ImportError:
        raise FolderError(f"{name} is in a bucket, which needs its driver: pip install gcsfs.") from None
    return cast(Path, epath.Path(name))


def is_remote(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(path)


def sizes_in(folder: Path) -> dict[str, int]:
    """Returns the size of each file at any depth, by its path within the folder."""
    if not is_remote(folder):
        return {
            file.relative_to(folder).as_posix(): file.stat().st_size for file in folder.rglob("*") if file.is_file()
        }
    return {name: info["size"] for name, info in _objects_in(folder).items()}


def copy_files(source: Path, target: Path, names: Sequence[str]) -> None:
    for name in names:
        if ".." in Path(name).parts:
            raise FolderError(f"{source} has a file named {name!r}, which would lie outside its folder.")
        if not is_remote(target):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
        with (source / name).open("rb") as reader, (target / name).open("wb") as writer:
            shutil.copyfileobj(reader, writer, 2**24)


def remove(folder: Path) -> None:
    if is_remote(folder):
        folder.rmtree(missing_ok=True)  # type: ignore[attr-defined]
    elif folder.is_symlink():
        folder.unlink()
    else:
        shutil.rmtree(folder, ignore_errors=True)


def stand_in(folder: Path, kind: str) -> Path:
    """Returns the folder in this machine's cache for the local copy of a bucket's `folder`, under `kind`."""
    return cache_folder() / kind / f"{folder.name}-{zlib.crc32(str(folder).encode()):08x}"


def local_model(folder: Path) -> Path:
    """Downloads a model, once for each version of its files. A checkpoint's other trees stay where they are."""
    objects = _objects_in(folder)
    names = [name for name in objects if "/" not in name or name.startswith(("params/", "additional_chat_templates/"))]
    if not names:
        raise FolderError(f"There is nothing in {folder}.")
    version = zlib.crc32(repr([(name, objects[name].get("generation")) for name in sorted(names)]).encode())
    copy = stand_in(folder, "models") / f"{version:08x}"
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=copy.parent) as scratch:
            download = Path(scratch, "model")
            copy_files(folder, download, names)
            if not copy.exists():  # Another process on this machine may have been quicker.
                download.rename(copy)
    return copy


@contextlib.contextmanager
def local_file(file: Path) -> Iterator[Path]:
    if not is_remote(file):
        yield file
        return
    with tempfile.TemporaryDirectory() as folder:
        copy_files(file.parent, Path(folder), [file.name])
        yield Path(folder, file.name)


def _objects_in(folder: Path) -> dict[str, dict]:
    import fsspec

    system, root = fsspec.url_to_fs(str(folder))
    objects = system.find(f"{root}/", detail=True).items()
    return {name.removeprefix(f"{root}/"): info for name, info in objects if not name.endswith("/")}
