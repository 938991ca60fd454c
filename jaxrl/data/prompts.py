"""Encodes prompts or examples: as an endless shuffled stream for training, and as a plain list for evaluation.

One rule holds on both paths: a prompt above the limit is dropped and counted, never cut. A row that `encode`
returns None for is skipped, and counted apart. For a row far above the limit, `encode` may return just a `range` of
about its length.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from jaxrl.data.rows import Row, Rows, sample_evenly
from jaxrl.errors import DataError
from jaxrl.progress import SlowTask
from jaxrl.sharding import multihost

# Shapes are chosen from this many rows, so that a large file need not be encoded before the first step.
LENGTH_SAMPLE_ROWS = 8192
Ids = TypeVar("Ids", bound=Sized)


class TokenLimit(NamedTuple):
    """A limit on a prompt's tokens, with the config keys and the advice that a message about it gives."""

    tokens: int
    keys: str = "data.max_prompt_tokens"
    advice: str = "Raise the limit."

    def __str__(self) -> str:
        return f"{self.keys} ({self.tokens})"


class DroppedPrompt(NamedTuple):
    place: str
    source: str
    tokens: int


@dataclasses.dataclass(frozen=True)
class PromptBatch(Generic[Ids]):
    """Rows and their token ids, with counts of the rows that were dropped as too long or skipped as unreadable."""

    rows: Sequence[Row]
    ids: list[Ids]
    dropped: int
    skipped: int = 0
    too_long: Sequence[DroppedPrompt] = ()
    """The rows that were dropped; not kept for a step's prompts."""
    left_out: Sequence[Row] = ()
    """The rows that were dropped or skipped; not kept for a step's prompts."""

    @property
    def longest(self) -> int:
        return max(map(len, self.ids))


def usual_longest(lengths: Sequence[int], count: int) -> int:
    """Returns the greatest length that is no outlier.

    An outlier is more than twice as long as the longest of `count` random lengths typically is, by the median.
    """
    typical = np.quantile(lengths, 0.5 ** (1 / count), method="lower")
    return max(length for length in lengths if length <= 2 * typical)


def encode_all(rows: Sequence[Row], encode: Callable[[Row], Ids | None], limit: TokenLimit) -> PromptBatch[Ids]:
    with SlowTask("Tokenising", len(rows), "rows") as task:
        encoded = {index: ids for index, ids in enumerate(map(encode, task.track(rows))) if ids is not None}
    if not encoded:
        raise DataError(f"Every row was skipped as unreadable, from the first on ({rows[0].place}).")
    kept = [index for index, ids in encoded.items() if len(ids) <= limit.tokens]
    if not kept:
        shortest = min(encoded, key=lambda index: len(encoded[index]))
        raise DataError(
            f"Every prompt is longer than {limit}; the shortest has {len(encoded[shortest])} tokens "
            f"({rows[shortest].place}). {limit.advice}"
        )
    kept_rows = _select(rows, kept)
    dropped = ((rows[index], len(ids)) for index, ids in encoded.items() if len(ids) > limit.tokens)
    too_long = [DroppedPrompt(row.place, row.source, tokens) for row, tokens in dropped]
    left_out = _select(rows, sorted(set(range(len(rows))) - set(kept)))
    skipped = len(rows) - len(encoded)
    return PromptBatch(kept_rows, [encoded[index] for index in kept], len(too_long), skipped, too_long, left_out)


def _select(rows: Sequence[Row], indices: list[int]) -> Sequence[Row]:
    if isinstance(rows, Rows):
        # Rows on disk stay there: their images may not fit in memory.
        return rows.select(np.array(indices, int))
    return [rows[index] for index in indices]


class PromptStream(Generic[Ids]):
    """An endless stream of rows, reshuffled on each pass. A position in it counts rows, those left out included."""

    def __init__(
        self,
        rows: Sequence[Row],
        encode: Callable[[Row], Ids | None],
        limit: TokenLimit,
        *,
        seed: int,
        length_sample: int | None = None,
        shares_encoding: bool = True,
    ):
        """Encodes a sample of the rows.

        With `shares_encoding`, each host then encodes every n-th row of the stream and sends the others its ids.
        """
        import grain

        self.rows = rows
        self.encode = encode
        self.limit = limit
        sample = sample_evenly(rows, length_sample or LENGTH_SAMPLE_ROWS)
        self.length_sample: PromptBatch[Ids] = encode_all(sample, encode, limit)
        """The encoded rows that shapes are chosen from: all or, of a large file, an even sample."""
        self._host_count = multihost.count() if shares_encoding else 1
        self._encoded = grain.MapDataset.source(rows).shuffle(seed).repeat().map_with_index(self._encode_if_local)
        self._prefetching: dict[int, Iterator[tuple[Row, Ids | None]]] = {}

    def take(self, position: int, count: int) -> tuple[PromptBatch[Ids], int]:
        """Returns the `count` prompts from `position` on, and the position after them. All hosts call it."""
        stream = self._prefetching.pop(position, None) or self._open_stream(position, count)
        rows: list[Row] = []
        ids = []
        skipped = 0
        end = position
        last_kept = position
        while len(rows) < count:
            for row, row_ids in self._read_next(stream, end, count - len(rows)):
                end += 1
                if row_ids is None:
                    skipped += 1
                elif len(row_ids) <= self.limit.tokens:
                    rows.append(row)
                    ids.append(row_ids)
                    last_kept = end
            if end - last_kept >= 2 * len(self.rows):  # So long a stretch holds a whole pass.
                multihost.together(functools.partial(self._refuse, row))
        self._prefetching = {end: stream}
        dropped = end - position - count - skipped
        return PromptBatch(rows, ids, dropped, skipped), end

    def _refuse(self, row: Row) -> None:
        raise DataError(f"Every row is now skipped as unreadable or longer than {self.limit} ({row.place}).")

    def _encode_if_local(self, position: int, row: Row) -> tuple[Row, Ids | None]:
        is_local = position % self._host_count == multihost.index() % self._host_count
        return row, self.encode(row) if is_local else None

    def _read_next(self, stream: Iterator[tuple[Row, Any]], position: int, count: int) -> list[tuple[Row, Ids | None]]:
        """Returns the next `count` rows, each with the ids from the host that encoded it."""
        encoded = multihost.together(lambda: list(itertools.islice(stream, count)))
        if self._host_count == 1:
            return encoded
        ids_type = type(self.length_sample.ids[0])
        by_host = multihost.gather(lambda: [_to_wire(ids) for _, ids in encoded])
        sent = (by_host[(position + index) % self._host_count][index] for index in range(count))
        received = (_from_wire(ids, ids_type) for ids in sent)
        return [(row, ids) for (row, _), ids in zip(encoded, received, strict=True)]

    def _open_stream(self, position: int, count: int) -> Iterator[tuple[Row, Ids | None]]:
        import grain

        # A thread encodes the next step's prompts while the device works on this one's.
        options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=count)
        return iter(self._encoded[position:].to_iter_dataset(options))


def _to_wire(ids: Any) -> Any:
    if isinstance(ids, range):
        return len(ids)
    return vars(ids) if dataclasses.is_dataclass(ids) else ids


def _from_wire(sent: Any, ids_type: type) -> Any:
    if isinstance(sent, int):
        return range(sent)
    return ids_type(**sent) if isinstance(sent, dict) else sent
