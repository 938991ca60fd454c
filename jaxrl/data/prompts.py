"""Encoded prompts: an endless shuffled stream for training, and a plain list for evaluation.

One rule holds on both paths: a prompt above the limit is dropped and counted, never cut.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from jaxrl.data.encoder import Encoder
from jaxrl.data.rows import Row
from jaxrl.errors import DataError

# Shapes are chosen from this many rows, so that a large file need not be encoded before the first step.
SURVEY_ROWS = 8192


@dataclasses.dataclass(frozen=True)
class Prompts:
    rows: list[Row]
    ids: list[list[int]]
    dropped: int

    @property
    def longest(self) -> int:
        return max(map(len, self.ids))

    def usual_longest(self, count: int) -> int:
        """Returns the longest prompt, outliers aside: none above twice the median longest among `count` prompts."""
        lengths = [len(ids) for ids in self.ids]
        typical = np.quantile(lengths, 0.5 ** (1 / count), method="lower")
        return max(length for length in lengths if length <= 2 * typical)


def encode_all(rows: Sequence[Row], encoder: Encoder, max_tokens: int) -> Prompts:
    encoded = [(row, encoder.encode(row)) for row in rows]
    kept = [(row, ids) for row, ids in encoded if len(ids) <= max_tokens]
    if not kept:
        shortest, ids = min(encoded, key=lambda pair: len(pair[1]))
        raise DataError(
            f"Every prompt is longer than data.max_prompt_tokens ({max_tokens}); "
            f"the shortest has {len(ids)} tokens ({shortest.place}). Raise the limit."
        )
    return Prompts([row for row, _ in kept], [ids for _, ids in kept], dropped=len(rows) - len(kept))


def survey(rows: Sequence[Row], encoder: Encoder, max_tokens: int) -> Prompts:
    """Encodes all rows or, of a large file, an even sample."""
    return encode_all(rows[:: -(-len(rows) // SURVEY_ROWS)], encoder, max_tokens)


class PromptStream:
    """The rows, reshuffled on each pass. A position in it is a plain count of rows, dropped ones included."""

    def __init__(self, rows: Sequence[Row], encoder: Encoder, *, max_tokens: int, seed: int):
        import grain

        self.rows = rows
        self.survey = survey(rows, encoder, max_tokens)
        self._max_tokens = max_tokens
        self._encoded = grain.MapDataset.source(rows).shuffle(seed).repeat().map(lambda row: (row, encoder.encode(row)))
        self._ahead: dict[int, Iterator[tuple[Row, list[int]]]] = {}

    def take(self, position: int, count: int) -> tuple[Prompts, int]:
        """Returns the `count` prompts from `position` on, and the position after them."""
        stream = self._ahead.pop(position, None) or self._start(position, count)
        rows: list[Row] = []
        ids, end = [], position
        while len(rows) < count:
            row, row_ids = next(stream)
            end += 1
            if len(row_ids) <= self._max_tokens:
                rows.append(row)
                ids.append(row_ids)
        self._ahead = {end: stream}
        return Prompts(rows, ids, dropped=end - position - count), end

    def _start(self, position: int, count: int) -> Iterator[tuple[Row, list[int]]]:
        import grain

        # A thread encodes the next step's prompts while the device works on this one's.
        options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=count)
        return iter(self._encoded[position:].to_iter_dataset(options))
