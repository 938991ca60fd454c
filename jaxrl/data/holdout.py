"""Chooses the rows to hold out from training. All rows with one prompt fall on the same side, in every source."""

import hashlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, UInt64

from jaxrl.data.identity import as_json, question_of
from jaxrl.data.rows import Rows, sample_evenly
from jaxrl.data.vision.config import VisionConfig


def held_by_prompt(
    sources: Sequence[Rows], counts: Sequence[int], salt: str, vision: VisionConfig
) -> list[Bool[np.ndarray, "rows"]]:
    """Marks about `counts` rows of each source as held out: those whose prompts have the lowest hashes.

    So the choice follows neither the rows' order nor the run's seed, and new rows move few of the old ones.
    """
    hashes_by_source = [_hashes(rows, salt, vision) for rows in sources]
    held = np.concatenate([_lowest(hashes, count) for hashes, count in zip(hashes_by_source, counts, strict=True)])
    return [np.isin(hashes, held) for hashes in hashes_by_source]


def _lowest(hashes: UInt64[np.ndarray, "rows"], count: int) -> UInt64[np.ndarray, "prompts"]:
    """Takes whole prompts until they have `count` rows, but the last prompt only if all rows are asked for."""
    distinct, copies = np.unique(hashes, return_counts=True)
    needed = int(np.searchsorted(np.cumsum(copies), count)) + 1
    limit = len(distinct) if count >= len(hashes) else max(len(distinct) - 1, 1)
    return distinct[: min(needed, limit)]


def _hashes(rows: Rows, salt: str, vision: VisionConfig) -> UInt64[np.ndarray, "rows"]:
    def hashed(content: bytes) -> int:
        return int.from_bytes(hashlib.blake2b(salt.encode() + content, digest_size=8).digest())

    sample = sample_evenly(rows, 64)
    # A transform that draws at random gives other prompts each time, so only its index says which row it is.
    if [question_of(row, vision) for row in sample] != [question_of(row, vision) for row in sample]:
        return np.array([hashed(as_json(index)) for index in range(len(rows))], np.uint64)
    hashes = np.array([hashed(question_of(row, vision)) for row in rows], np.uint64)
    if (hashes != hashes[0]).any():
        return hashes
    # An environment's rows may share one prompt, and have the task in their other columns.
    return np.array([hashed(as_json([row.prompt, sorted(row.own_columns.items())])) for row in rows], np.uint64)
