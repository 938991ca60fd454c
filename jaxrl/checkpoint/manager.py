"""Saves a run's checkpoints in the background, checks those that it finds, and prunes old ones."""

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
    """Saves, lists and prunes checkpoints. Every host tracks them; only host 0 commits or deletes them.

    Arrays are written through Orbax's `AsyncCheckpointer`. Orbax's own `CheckpointManager` (0.12.13) does not fit:

    - It reads metrics from `STEP/metrics/`, and cannot amend them. Format 1 has them in `contents.json`, so stored
      runs would lose their best step.
    - It puts each item in a subfolder. Format 1 has `config.json` and the tokenizer at the top, written before the
      commit.
    - It prunes after saving, but `run.max_checkpoints_gib` must make room first.
    - It does not flush our logs before committing, check the trees' checksums or fall back from a damaged step.
      Exact resume needs all three.
    """

    def __init__(self, path: Path, run: RunConfig, best_by: str | None):
        """Finds the checkpoints in `path`. `best_by` names a metric, after a minus sign if lower is better."""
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
        self._raise_if_all_damaged()
        # Step 0 is what a stage starts from. It can be the best, but alone it binds no run to its settings.
        if not self.step:
            self.kept.clear()

    @property
    def step(self) -> int:
        """The step of the newest sound checkpoint, or 0 if there is none."""
        return max(self.kept, default=0)

    @property
    def latest(self) -> Path | None:
        return self.path / str(self.step) if self.step else None

    @property
    def is_current(self) -> bool:
        """Whether no other process has saved here since this manager read the folder."""
        stored_steps = {int(folder.name) for folder in folders.checkpoints_in(self.path)}
        return max(stored_steps - self._damaged.keys(), default=0) == self.step

    @property
    def best_step(self) -> int | None:
        """The step with the best `best_by` metric, or None if no checkpoint has that metric.

        A tie goes to the later step: a memory's trigger may by then need fewer insertions.
        """
        candidates = [(self._merit(metadata.metrics), step) for step, metadata in self.kept.items()]
        merit, step = max(candidates, default=(-math.inf, 0))
        return step if merit > -math.inf else None

    def outdated(self, evaluation: str) -> list[int]:
        """Returns the earlier steps that compete for `best` with scores from another evaluation.

        `evaluation` is the fingerprint of the current one.
        """
        if not self._best_by:
            return []
        return [
            step
            for step, metadata in self.kept.items()
            if step != self.step and metadata.metrics and metadata.evaluation != evaluation
        ]

    def would_be_best(self, metrics: Mapping[str, float]) -> bool:
        merit = self._merit(metrics)
        return merit > -math.inf and all(merit >= self._merit(metadata.metrics) for metadata in self.kept.values())

    def _merit(self, metrics: Mapping[str, float]) -> float:
        """Returns the `best_by` metric, signed so that higher is better; -inf if it is missing."""
        if not self._best_by:
            return -math.inf
        value = metrics.get(self._best_by.removeprefix("-"), math.nan)
        if math.isnan(value):
            return -math.inf
        return -value if self._best_by.startswith("-") else value

    def reject_latest(self, reason: str) -> None:
        """Marks the newest checkpoint as damaged, so that the run falls back on the one before."""
        self._damaged[self.step] = reason
        del self.kept[self.step]
        self._raise_if_all_damaged()

    def _raise_if_all_damaged(self) -> None:
        step = max(self._damaged, default=0)
        if step and not self.step:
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
            new_path = next(name for name in names if not name.exists())
            (self.path / str(step)).rename(new_path)
            logger.warning(
                "A checkpoint is damaged: %s It is kept as %s; going on from step %d.", reason, new_path, self.step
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
        metadata: CheckpointMetadata,
        write_files: Callable[[Path], None],
        before_commit: Callable[[], None],
    ) -> None:
        """Starts a save, and returns once the arrays are copied to the host. A background thread finishes it.

        `write_files` fills a folder with all but the `trees`. `before_commit` runs in that thread, on host 0.
        """
        self.wait()
        target = self.path / str(step)
        if buckets.is_remote(target):
            unfinished = target
        else:
            unfinished = Path(multihost.on_first(lambda: str(atomic.unfinished_beside(target))))
        if multihost.is_first() and self.kept:
            self._prune(incoming_bytes=self.kept[self.step].size)
        self.kept[step] = metadata
        with self._rollback_on_failure(), folders.writing(target), contextlib.ExitStack() as stack:
            scratch = stack.enter_context(atomic.scratch_for(target))
            write_files(scratch)
            wait_for_trees = orbax.start_writing(unfinished, trees)
            # The scratch folder has to outlive this block, so the background thread removes it.
            scratch_cleanup = stack.pop_all()

        def finish() -> None:
            with folders.writing(target), scratch_cleanup:
                wait_for_trees()
                if multihost.is_first():
                    before_commit()
                    self._commit(metadata, scratch, unfinished, target)

        executor = futures.ThreadPoolExecutor(1)
        self._saving = executor.submit(finish)
        executor.shutdown(wait=False)

    def _commit(self, metadata: CheckpointMetadata, scratch: Path, unfinished: Path, target: Path) -> None:
        """Adds the metadata and the files in `scratch` to the written trees, and publishes the checkpoint."""
        tensor_sizes = {name: size for name, size in buckets.sizes_in(scratch).items() if name.endswith(".safetensors")}
        metadata.files = buckets.sizes_in(unfinished) | tensor_sizes
        folders.write_json(scratch / folders.CONTENTS_FILE, metadata.model_dump())
        atomic.copy_into(scratch, unfinished)
        if unfinished != target:
            atomic.publish(unfinished, target)
        self._prune()

    def update_metadata(self, step: int, **changes: Any) -> None:
        """Rewrites a checkpoint's `contents.json`, to add an evaluation that ran after the save."""
        metadata = self.kept[step]
        if any(getattr(metadata, name) != value for name, value in changes.items()):
            self.wait()
            metadata = metadata.model_copy(update=changes)
            self.kept[step] = metadata
            if multihost.is_first():
                with folders.writing(self.path):
                    folders.write_json(self.path / str(step) / folders.CONTENTS_FILE, metadata.model_dump())

    def wait(self, *, block: bool = True) -> None:
        """Waits for the save in progress or, without `block`, only checks on it.

        A failed save raises its error on all hosts, since the others would wait for the one on which it failed.
        """
        while saving := self._saving:
            with self._rollback_on_failure():
                if all(multihost.gather(lambda: _is_done(saving, 0.2 if block else 0))):
                    self._saving = None
            if not block:
                return

    @contextlib.contextmanager
    def _rollback_on_failure(self) -> Iterator[None]:
        """Drops a save that fails, and adds to a `FolderError` which checkpoint the run can resume from."""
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

    def _prune(self, incoming_bytes: int = 0) -> None:
        """Links `best`, and deletes checkpoints beyond `run.keep_checkpoints` or `run.max_checkpoints_gib`.

        `incoming_bytes` is the size of a checkpoint to come. The newest, the best and any that another run uses stay.
        """
        best = self.best_step
        max_bytes = (self._run.max_checkpoints_gib or math.inf) * GIB
        if best is not None:
            atomic.link(self.path / "best", str(best))
        elif not buckets.is_remote(self.path) and (self.path / "best").is_symlink():
            (self.path / "best").unlink()
        steps = sorted(self.kept)
        recent_steps = steps[-self._run.keep_checkpoints :]
        total_bytes = incoming_bytes + sum(metadata.size for metadata in self.kept.values())
        for step in steps[:-1]:
            if step == best:
                continue
            folder = self.path / str(step)
            is_surplus = total_bytes > max_bytes or step not in recent_steps or step == 0
            if is_surplus and not is_claimed(folder):
                total_bytes -= self.kept[step].size
                # A new dict, since the main thread may be reading the old one.
                self.kept = {other: metadata for other, metadata in self.kept.items() if other != step}
                if folder.exists():
                    atomic.discard(folder)
        if total_bytes > max_bytes and not self._has_warned:
            self._has_warned = True
            needed = "the newest"
            if best not in (None, self.step):
                needed += ", the best"
            if self.kept.keys() - {best, self.step}:
                needed += ", those that other runs use"
            needed += " and the one being written"
            logger.warning("Checkpoints need %.3g GiB, above run.max_checkpoints_gib: %s.", total_bytes / GIB, needed)


def _is_done(saving: futures.Future[None], timeout: float) -> bool:
    """Returns whether the save ends within `timeout` seconds. Raises its error if it failed."""
    if not futures.wait([saving], timeout).done:
        return False
    saving.result()
    return True
