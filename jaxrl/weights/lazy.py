"""Defines tensors that are read only when, and as far as, they are indexed. Regrouping them reads nothing."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.sharding.multihost import fetch

Index = tuple[slice, ...]
_PIECE_BYTES = 64 * 1024**2


@dataclasses.dataclass(frozen=True, eq=False)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Index], np.ndarray]
    """Reads a part, given a slice for every axis, each with its start and stop."""

    @classmethod
    def of(cls, array: Any) -> "LazyTensor":
        if isinstance(array, LazyTensor):
            return array
        # Fetching a temporary copy keeps JAX from caching a host copy on the array that lives on.
        copy = jnp.array if isinstance(array, jax.Array) else np.asarray
        return cls(tuple(array.shape), np.dtype(array.dtype), lambda index: fetch(copy(array[index])))

    @classmethod
    def computed(cls, shape: tuple[int, ...], compute: Callable[[], Any]) -> "LazyTensor":
        """Returns a float32 tensor that can only be computed whole."""
        return cls(shape, np.dtype(np.float32), lambda index: _recently_computed(compute)[index])

    def __getitem__(self, index: slice | Index) -> np.ndarray:
        leading = index if isinstance(index, tuple) else (index,)
        # `[:]` reads a scalar whole too.
        slices = leading + (slice(None),) * (len(self.shape) - len(leading)) if self.shape else ()
        bounds = tuple(slice(*part.indices(size)[:2]) for part, size in zip(slices, self.shape, strict=True))
        return np.asarray(self.read(bounds)).astype(self.dtype, copy=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def pieces(self) -> Iterator[np.ndarray]:
        """Reads the tensor along its first axis, in pieces of about 64 MiB."""
        length = self.shape[0] if self.shape else 1
        rows = max(length * _PIECE_BYTES // max(self.nbytes, 1), 1)
        return (self[start : start + rows] for start in range(0, length, rows))

    def astype(self, dtype: Any) -> "LazyTensor":
        return LazyTensor(self.shape, np.dtype(jnp.dtype(dtype)), self.read)

    def transposed(self) -> "LazyTensor":
        """Swaps the last two axes."""
        shape = (*self.shape[:-2], self.shape[-1], self.shape[-2])
        return LazyTensor(shape, self.dtype, lambda index: self[(*index[:-2], index[-1], index[-2])].swapaxes(-1, -2))

    def rearranged(self, change: Callable[[Any], Any]) -> "LazyTensor":
        """Applies a change of layout, for which every read takes in the whole tensor."""
        shape = jax.eval_shape(change, jax.ShapeDtypeStruct(self.shape, self.dtype)).shape
        return LazyTensor(shape, self.dtype, lambda index: change(self[()])[index])

    def item(self, position: int) -> "LazyTensor":
        """Returns one entry of the first axis."""
        return LazyTensor(self.shape[1:], self.dtype, lambda index: self[(slice(position, position + 1), *index)][0])

    def split(self, sizes: Sequence[int], axis: int) -> list["LazyTensor"]:
        def part(start: int, size: int) -> LazyTensor:
            def read(index: Index) -> np.ndarray:
                return self[_with_item(index, axis, slice(start + index[axis].start, start + index[axis].stop))]

            return LazyTensor(_with_item(self.shape, axis, size), self.dtype, read)

        return [part(sum(sizes[:position]), size) for position, size in enumerate(sizes)]

    def deinterleaved(self, count: int, axis: int) -> list["LazyTensor"]:
        """Deals the entries along `axis` out to so many tensors, in turns."""

        def part(offset: int) -> LazyTensor:
            def read(index: Index) -> np.ndarray:
                covering = slice(count * index[axis].start, count * index[axis].stop)
                own = _with_item((slice(None),) * len(index), axis, slice(offset, None, count))
                return np.ascontiguousarray(self[_with_item(index, axis, covering)][own])

            return LazyTensor(_with_item(self.shape, axis, self.shape[axis] // count), self.dtype, read)

        return [part(offset) for offset in range(count)]


def are_equal(first: LazyTensor, second: LazyTensor) -> bool:
    """Whether two tensors are equal bit for bit, in the type of the first."""
    if first is second:
        return True
    if first.shape != second.shape:
        return False
    pairs = zip(first.pieces(), second.astype(first.dtype).pieces(), strict=True)
    return all(left.tobytes() == right.tobytes() for left, right in pairs)


def stacked(parts: Sequence[LazyTensor]) -> LazyTensor:
    shape = (len(parts), *parts[0].shape)
    return LazyTensor(shape, common_type(parts), lambda index: np.stack([part[index[1:]] for part in parts[index[0]]]))


def joined(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    if len(parts) == 1:
        return parts[0]
    starts = np.cumsum([0, *(part.shape[axis] for part in parts)]).tolist()
    dtype = common_type(parts)

    def read(index: Index) -> np.ndarray:
        first = index[axis].start
        last = index[axis].stop
        pieces = [
            part[_with_item(index, axis, slice(max(first - start, 0), last - start))].astype(dtype, copy=False)
            for part, start in zip(parts, starts, strict=False)
            if start < last and first < start + part.shape[axis]
        ]
        return np.concatenate(pieces, axis)

    return LazyTensor(_with_item(parts[0].shape, axis, starts[-1]), dtype, read)


def interleaved(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    """Joins tensors of one shape, whose entries take turns along `axis`."""
    count = len(parts)
    dtype = common_type(parts)
    axis %= len(parts[0].shape)

    def read(index: Index) -> np.ndarray:
        wanted = index[axis]
        covering = _with_item(index, axis, slice(wanted.start // count, math.ceil(wanted.stop / count)))
        pieces = [part[covering].astype(dtype, copy=False) for part in parts]
        merged = np.stack(pieces, axis + 1).reshape(_with_item(pieces[0].shape, axis, count * pieces[0].shape[axis]))
        start = wanted.start % count
        return merged[(slice(None),) * axis + (slice(start, start + wanted.stop - wanted.start),)]

    return LazyTensor(_with_item(parts[0].shape, axis, count * parts[0].shape[axis]), dtype, read)


def _with_item(items: tuple, position: int, item: Any) -> tuple:
    changed = list(items)
    changed[position] = item
    return tuple(changed)


def common_type(parts: Sequence[LazyTensor]) -> np.dtype:
    return np.dtype(functools.reduce(jnp.promote_types, {part.dtype for part in parts}))


# Queries, keys and values may be read in turns.
@functools.lru_cache(maxsize=3)
def _recently_computed(compute: Callable[[], Any]) -> np.ndarray:
    return fetch(compute()).astype(np.float32, copy=False)
