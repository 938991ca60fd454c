"""A run's checkpoints: written in the background, checked when they are found, and thinned out."""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from pathlib import Path
from typing import Any

from jaxrl.checkpoint.damage import read_twice
from jaxrl.checkpoint.dependents import is_claimed
from jaxrl.checkpoint.state import CheckpointMetadata, read_metadata
from jaxrl.config.sections import RunConfig
from jaxrl.errors import FolderError, FormatError, JaxrlError, UnavailableError
from jaxrl.sharding import multihost
from jaxrl.sharding.devices import GIB
from jaxrl.weights import atomic, buckets, folders, orbax

logger = logging.getLogger(__name__)


class CheckpointManager:
    """Every host keeps this record, and the first one changes the folder to match."""

    def __init__(self, path: Path, run: RunConfig, best_by: str | None):
        """`best_by` is a metric, after a minus sign if less is better."""
        self.path = path
        self._run = run
        self._best_by = best_by
        self.kept: dict[int, CheckpointMetadata] = {}
        self._damaged: dict[int, str] = {}
        self._saving: futures.Future[None] | None = None
        self._has_warned = False
        for folder in folders.checkpoints_in(path):
            try:
                self.kept[int(folder.name)] = read_twice(folder, functools.partial(read_metadata, folder))
            except (FormatError, UnavailableError):
                raise
            except JaxrlError as error:
                self._damaged[int(folder.name)] = str(error)
        self._require_one()
        # What a stage starts from can be its best, but binds no one to the settings that it was saved with.
        if not self.step:
            self.kept.clear()

    @property
    def step(self) -> int:
        return max(self.kept, default=0)

    @property
    def latest(self) -> Path | None:
        return self.path / str(self.step) if self.step else None

    @property
    def is_current(self) -> bool:
        """Whether no one else has saved here since this was read."""
        found = {int(folder.name) for folder in folders.checkpoints_in(self.path)}
        return max(found - self._damaged.keys(), default=0) == self.step

    @property
    def best_step(self) -> int | None:
        """Of two that are as good, the later: a memory's trigger may by then need fewer insertions."""
        merit, step = max(((self._merit(it.metrics), step) for step, it in self.kept.items()), default=(-math.inf, 0))
        return step if merit > -math.inf else None

    def outdated(self, evaluation: str) -> list[int]:
        """Returns the earlier steps that compete for `best` with scores from another evaluation."""
        earlier = ((step, it) for step, it in self.kept.items() if step != self.step and self._best_by)
        return [step for step, it in earlier if it.metrics and it.evaluation != evaluation]

    def would_be_best(self, metrics: Mapping[str, float]) -> bool:
        merit = self._merit(metrics)
        return merit > -math.inf and all(merit >= self._merit(it.metrics) for it in self.kept.values())

    def _merit(self, metrics: Mapping[str, float]) -> float:
        value = metrics.get(self._best_by.removeprefix("-"), math.nan) if self._best_by else math.nan
        return -math.inf if math.isnan(value) else -value if str(self._best_by).startswith("-") else value

    def reject_latest(self, reason: str) -> None:
        self._damaged[self.step] = reason
        del self.kept[self.step]
        self._require_one()

    def _require_one(self) -> None:
        if (step := max(self._damaged, default=0)) and not self.step:
            raise FolderError(
                f"The checkpoint {self.path / str(step)} is damaged, and there is no sound one before it: "
                f"{self._damaged[step]} Nothing was changed. To start afresh, choose another run.dir."
            )

    def cleanup(self) -> None:
        """Clears up after a process that died, and moves damaged checkpoints out of the way of new ones."""
        damaged = self._damaged
        self._damaged = {}
        if not multihost.is_first():
            return
        for step, reason in damaged.items():
            names = (self.path / f"{step}.damaged{f'-{count}' if count else ''}" for count in itertools.count())
            (self.path / str(step)).rename(aside := next(name for name in names if not name.exists()))
            logger.warning(
                "A checkpoint is damaged: %s It is kept as %s; going on from step %d.", reason, aside, self.step
            )
        atomic.clear_unfinished(self.path, of_checkpoints=True)
        if 0 not in self.kept and (self.path / "0").exists():
            atomic.discard(self.path / "0")

    def prune(self) -> None:
        if multihost.is_first():
            with folders.writing(self.path):
                self._prune()

    def save(
        self,
        step: int,
        trees: dict[str, Any],
        contents: CheckpointMetadata,
        write_files: Callable[[Path], None],
        before_commit: Callable[[], None],
    ) -> None:
        """Returns once the arrays are copied to the host. `write_files` fills a folder with all but the `trees`."""

        def finish() -> None:
            with folders.writing(target), held:
                wait_for_trees()
                if multihost.is_first():
                    before_commit()
                    self._commit(contents, files, unfinished, target)

        self.wait()
        target = self.path / str(step)
        unfinished = (
            target
            if buckets.is_remote(target)
            else Path(multihost.on_first(lambda: str(atomic.unfinished_beside(target))))
        )
        if multihost.is_first() and self.kept:
            self._prune(room=self.kept[self.step].size)
        self.kept[step] = contents
        with self._undone_on_failure(), folders.writing(target), contextlib.ExitStack() as stack:
            write_files(files := stack.enter_context(atomic.scratch_for(target)))
            wait_for_trees = orbax.start_writing(unfinished, trees)
            held = stack.pop_all()
        worker = futures.ThreadPoolExecutor(1)
        self._saving = worker.submit(finish)
        worker.shutdown(wait=False)

    def _commit(self, contents: CheckpointMetadata, files: Path, unfinished: Path, target: Path) -> None:
        tensors = {name: size for name, size in buckets.sizes_in(files).items() if name.endswith(".safetensors")}
        contents.files = buckets.sizes_in(unfinished) | tensors
        folders.write_json(files / folders.CONTENTS_FILE, contents.model_dump())
        atomic.copy_into(files, unfinished)
        if unfinished != target:
            atomic.publish(unfinished, target)
        self._prune()

    def update_metadata(self, step: int, **changes: Any) -> None:
        """Gives a checkpoint an evaluation that came after it."""
        contents = self.kept[step]
        if any(getattr(contents, name) != value for name, value in changes.items()):
            self.wait()
            contents = self.kept[step] = contents.model_copy(update=changes)
            if multihost.is_first():
                with folders.writing(self.path):
                    folders.write_json(self.path / str(step) / folders.CONTENTS_FILE, contents.model_dump())

    def wait(self, *, block: bool = True) -> None:
        """Raises the error of a save that failed, on all hosts, since the others would wait for the one that did."""
        while saving := self._saving:
            with self._undone_on_failure():
                if all(multihost.gather(lambda: _is_done(saving, 0.2 if block else 0))):
                    self._saving = None
            if not block:
                return

    @contextlib.contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and self._saving:
                raise
            self._saving = None
            with contextlib.suppress(OSError):
                if not (self.path / str(self.step) / folders.MARKER).exists():
                    del self.kept[self.step]
                if multihost.is_first():
                    atomic.clear_unfinished(self.path, of_checkpoints=True)
            if not isinstance(error, FolderError):
                raise
            earlier = f"The checkpoint of step {self.step} is whole, and the same command goes on from there."
            raise FolderError(f"{error} {earlier if self.step else 'There is no earlier checkpoint.'}") from error

    def _prune(self, room: int = 0) -> None:
        """`room` is the size of a checkpoint to come. The newest, the best and any that another run uses all stay."""
        best = self.best_step
        limit = (self._run.max_checkpoints_gib or math.inf) * GIB
        if best is not None:
            atomic.link(self.path / "best", str(best))
        elif not buckets.is_remote(self.path) and (self.path / "best").is_symlink():
            (self.path / "best").unlink()
        steps = sorted(self.kept)
        size = room + sum(it.size for it in self.kept.values())
        for step in (step for step in steps[:-1] if step != best):
            is_surplus = size > limit or step not in steps[-self._run.keep_checkpoints :] or not step
            if is_surplus and not is_claimed(self.path / str(step)):
                size -= self.kept[step].size
                # A new dict, since the main thread may be reading the old one.
                self.kept = {other: it for other, it in self.kept.items() if other != step}
                if (self.path / str(step)).exists():
                    atomic.discard(self.path / str(step))
        if size > limit and not self._has_warned:
            self._has_warned = True
            others = ", the best" * (best not in (None, self.step))
            others += ", those that other runs use" * bool(self.kept.keys() - {best, self.step})
            needed = f"the newest{others} and the one being written"
            logger.warning("Checkpoints need %.3g GiB, above run.max_checkpoints_gib: %s.", size / GIB, needed)


def _is_done(saving: futures.Future[None], patience: float) -> bool:
    if is_done := bool(futures.wait([saving], patience).done):
        saving.result()
    return is_done
