"""Marks the checkpoints that a run reads whenever it resumes, so that their own runs never prune them."""

import logging
import zlib
from pathlib import Path

from jaxrl.config.sections import Config
from jaxrl.weights import buckets, folders

logger = logging.getLogger(__name__)
USED_BY = "used_by"


def claim_checkpoints(config: Config) -> None:
    """Leaves a note in each checkpoint that the run has as one of its models."""
    run = buckets.as_path(config.run.dir)
    run_name = str(run if buckets.is_remote(run) else run.resolve())
    names = [config.model.path, config.critic.path, config.teacher.path, config.draft.path]
    names += [config.memory.weaver, config.memory.trigger, *(reward.path for reward in config.rewards)]
    paths = [buckets.as_path(name) for name in names if name]
    for checkpoint in filter(folders.is_checkpoint, paths):
        note = checkpoint / USED_BY / f"{zlib.crc32(run_name.encode(errors='replace')):08x}.txt"
        try:
            if not note.exists():
                note.parent.mkdir(exist_ok=True)
                note.write_text(f"{run_name}\n", encoding="utf-8", errors="replace")
        except OSError as error:
            logger.warning(
                "%s cannot be marked as in use (%s). This run needs it to resume: if its own run may go on and prune "
                "it, start from a copy that jaxrl convert makes.",
                checkpoint,
                error.strerror or error,
            )


def is_claimed(checkpoint: Path) -> bool:
    return any((checkpoint / USED_BY).glob("*.txt"))
