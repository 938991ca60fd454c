"""Where a run lives: a folder or a bucket that all its hosts see, and that no other process writes to."""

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
_PATIENCE_SECONDS = 60


class RunStorage:
    def __init__(self, name: str):
        self.path = buckets.as_path(name)
        self.local = buckets.stand_in(self.path, "runs") if buckets.is_remote(self.path) else self.path
        """For the logs, since a bucket's objects cannot be appended to."""
        self._sent: dict[str, tuple[int, int]] = {}
        self._has_logs = self.local == self.path

    def check_usable(self) -> None:
        with folders.writing(self.path, key="run.dir"):
            others = [path for path in self.path.glob("*") if not any(map(Path(path.name).match, _HARMLESS))]
            nearest = next(path for path in (self.local, *self.local.absolute().parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise FolderError(f"Cannot write run.dir {self.path}: {nearest} is not a writable folder.")
        if others and folders.kind_of(self.path) != "run":
            raise FolderError(f"run.dir is {self.path}, which holds something other than a run. Choose another folder.")

    @contextlib.contextmanager
    def locked(self, patience: float = _PATIENCE_SECONDS) -> Iterator[None]:
        """Keeps other processes out. The system frees the lock of one that dies."""
        with contextlib.ExitStack() as stack:
            multihost.on_first(lambda: stack.enter_context(self._lock()))
            if multihost.count() > 1:
                self._check_shared(patience)
            yield

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        new = [path for path in (self.local, *self.local.parents) if not path.exists()]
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
                    for path in new:
                        path.rmdir()

    def _check_shared(self, patience: float) -> None:
        def leave() -> str:
            with folders.writing(self.path, key="run.dir"):
                (self.path / (name := f".hosts-{uuid.uuid4().hex}")).write_text("")
            return name

        def look() -> None:
            deadline = time.monotonic() + patience
            while not token.exists():
                if time.monotonic() > deadline:
                    raise FolderError(
                        f"run.dir ({self.path}) is another folder here than on host 0. "
                        "Choose one on a file system that all hosts share, or in a bucket."
                    )
                time.sleep(0.2)

        token = self.path / multihost.on_first(leave)
        try:
            multihost.gather(look)
        finally:
            if multihost.is_first():
                token.unlink(missing_ok=True)

    def fetch_logs(self) -> None:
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
        for name in (name for name in buckets.sizes_in(self.local) if not Path(name).name.startswith(".")):
            with contextlib.suppress(FileNotFoundError):
                status = (self.local / name).stat()
                if self._sent.get(name) != (version := (status.st_size, status.st_mtime_ns)):
                    buckets.copy_files(self.local, self.path, [name])
                    self._sent[name] = version
