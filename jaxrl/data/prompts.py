"""Encoded prompts or examples: an endless shuffled stream for training, and a plain list for evaluation.

One rule holds on both paths: a prompt above the limit is dropped and counted, never cut.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from jaxrl.data.rows import Row
from jaxrl.errors import DataError

# Shapes are chosen from this many rows, so that a large file need not be encoded before the first step.
SURVEY_ROWS = 8192
Ids = TypeVar("Ids", bound=Sized)


class Limit(NamedTuple):
    tokens: int
    keys: str = "data.max_prompt_tokens"

    def __str__(self) -> str:
        return f"{self.keys} ({self.tokens})"


@dataclasses.dataclass(frozen=True)
class Prompts(Generic[Ids]):
    rows: list[Row]
    ids: list[Ids]
    dropped: int

    @property
    def longest(self) -> int:
        return max(map(len, self.ids))


def usual_longest(lengths: Sequence[int], count: int) -> int:
    """Returns the greatest length, outliers aside: none above twice the median longest among `count`."""
    typical = np.quantile(lengths, 0.5 ** (1 / count), method="lower")
    return max(length for length in lengths if length <= 2 * typical)


def encode_all(rows: Sequence[Row], encode: Callable[[Row], Ids], limit: Limit) -> Prompts[Ids]:
    encoded = [(row, encode(row)) for row in rows]
    kept = [(row, ids) for row, ids in encoded if len(ids) <= limit.tokens]
    if not kept:
        shortest, ids = min(encoded, key=lambda pair: len(pair[1]))
        raise DataError(
            f"Every prompt is longer than {limit}; the shortest has {len(ids)} tokens ({shortest.place}). "
            "Raise the limit."
        )
    return Prompts([row for row, _ in kept], [ids for _, ids in kept], dropped=len(rows) - len(kept))


class PromptStream(Generic[Ids]):
    """The rows, reshuffled on each pass. A position in it is a plain count of rows, dropped ones included."""

    def __init__(self, rows: Sequence[Row], encode: Callable[[Row], Ids], limit: Limit, *, seed: int):
        import grain

        self.rows, self.limit = rows, limit
        self.survey = encode_all(rows[:: -(-len(rows) // SURVEY_ROWS)], encode, limit)
        """All rows or, of a large file, an even sample."""
        self._encoded = grain.MapDataset.source(rows).shuffle(seed).repeat().map(lambda row: (row, encode(row)))
        self._ahead: dict[int, Iterator[tuple[Row, Ids]]] = {}

    def take(self, position: int, count: int) -> tuple[Prompts[Ids], int]:
        """Returns the `count` prompts from `position` on, and the position after them."""
        stream = self._ahead.pop(position, None) or self._start(position, count)
        rows: list[Row] = []
        ids, end = [], position
        while len(rows) < count:
            row, row_ids = next(stream)
            end += 1
            if len(row_ids) <= self.limit.tokens:
                rows.append(row)
                ids.append(row_ids)
        self._ahead = {end: stream}
        return Prompts(rows, ids, dropped=end - position - count), end

    def _start(self, position: int, count: int) -> Iterator[tuple[Row, Ids]]:
        import grain

        # A thread encodes the next step's prompts while the device works on this one's.
        options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=count)
        return iter(self._encoded[position:].to_iter_dataset(options))
