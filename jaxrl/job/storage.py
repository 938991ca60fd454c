"""Manages where a run is stored: a folder or a bucket that all its hosts see, and no other process writes to."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxrl.errors import FolderError
from jaxrl.sharding import multihost
from jaxrl.weights import atomic, buckets, folders

# What a new run's folder may hold already, such as the file that its output is sent to, or its base's results.
_HARMLESS = (".*", "lost+found", "*.log", "*.out", "*.err", "evaluate")
# NFS can take this long to show another machine's new file.
_SHARING_TIMEOUT_SECONDS = 60


class RunStorage:
    def __init__(self, name: str):
        self.path = buckets.as_path(name)
        self.local = buckets.stand_in(self.path, "runs") if buckets.is_remote(self.path) else self.path
        """A folder on this machine for the logs, since a bucket's objects cannot be appended to."""
        self._uploaded: dict[str, tuple[int, int]] = {}
        self._has_logs = self.local == self.path

    def check_usable(self) -> None:
        """Checks that the folder can be written to, and holds nothing but a run."""
        with folders.writing(self.path, key="run.dir"):
            others = [path for path in self.path.glob("*") if not any(map(Path(path.name).match, _HARMLESS))]
            nearest = next(path for path in (self.local, *self.local.absolute().parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise FolderError(f"Cannot write run.dir {self.path}: {nearest} is not a writable folder.")
        if others and folders.kind_of(self.path) != "run":
            raise FolderError(f"run.dir is {self.path}, which holds something other than a run. Choose another folder.")

    @contextlib.contextmanager
    def locked(self, timeout: float = _SHARING_TIMEOUT_SECONDS) -> Iterator[None]:
        """Locks the folder against other processes. The system frees the lock of one that dies."""
        with contextlib.ExitStack() as stack:
            multihost.on_first(lambda: stack.enter_context(self._lock()))
            if multihost.count() > 1:
                self._check_shared(timeout)
            yield

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        created = [path for path in (self.local, *self.local.parents) if not path.exists()]
        file = self.local / ".lock"
        with folders.writing(self.path, key="run.dir"):
            self.local.mkdir(parents=True, exist_ok=True)
            try:
                lock = filelock.FileLock(file).acquire(blocking=False)
            except filelock.Timeout:
                raise FolderError(
                    f"run.dir ({self.path}) is in use by another process. Stop that one, or choose another run.dir. "
                    f"If none is running, this file system has no locks of its own: remove {file}."
                ) from None
        try:
            with lock:
                yield
        finally:
            # A job that was refused before it began leaves nothing behind.
            with contextlib.suppress(OSError):
                if not (self.path / folders.MARKER).exists():
                    file.unlink(missing_ok=True)
                    for path in created:
                        path.rmdir()

    def _check_shared(self, timeout: float) -> None:
        """Checks that all hosts see a file that host 0 writes, within `timeout` seconds."""

        def write_probe() -> str:
            name = f".hosts-{uuid.uuid4().hex}"
            with folders.writing(self.path, key="run.dir"):
                (self.path / name).write_text("")
            return name

        def wait_for_probe() -> None:
            deadline = time.monotonic() + timeout
            while not probe.exists():
                if time.monotonic() > deadline:
                    raise FolderError(
                        f"run.dir ({self.path}) is another folder here than on host 0. "
                        "Choose one on a file system that all hosts share, or in a bucket."
                    )
                time.sleep(0.2)

        probe = self.path / multihost.on_first(write_probe)
        try:
            multihost.gather(wait_for_probe)
        finally:
            if multihost.is_first():
                probe.unlink(missing_ok=True)

    def fetch_logs(self) -> None:
        """Copies a bucket's logs to the local folder, once."""
        if not self._has_logs:
            logs = [path.name for path in self.path.glob("*.jsonl")]
            for stale in self.local.glob("*.jsonl"):
                stale.unlink()
            buckets.copy_files(self.path, self.local, logs)
            self._has_logs = True

    def secure_logs(self) -> None:
        """Puts the logs where they outlast this machine, so that none ends before the checkpoint that follows."""
        if self.local == self.path:
            atomic.flush(self.local.glob("*.jsonl"))
            return
        for name in buckets.sizes_in(self.local):
            if Path(name).name.startswith("."):
                continue
            with contextlib.suppress(FileNotFoundError):
                status = (self.local / name).stat()
                version = status.st_size, status.st_mtime_ns
                if self._uploaded.get(name) != version:
                    buckets.copy_files(self.local, self.path, [name])
                    self._uploaded[name] = version
