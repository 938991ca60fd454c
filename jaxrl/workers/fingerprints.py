"""Computes checksums that tell whether the data or a stored tree is still what it was."""

import collections
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.data.identity import as_json
from jaxrl.data.rows import Row, sample_evenly
from jaxrl.sharding.devices import on_device
from jaxrl.sharding.rules import path_name

# Stored runs depend on all that is in this file.
_ROWS = 20_000


def fingerprint_rows(rows: Sequence[Row]) -> str:
    """Returns the rows' count and checksum. Their origin and the order of their columns make no difference."""

    def sample_checksum(most: int) -> str:
        return _crc(_json_of_each(sample_evenly(rows, most)))

    # A transform that draws at random gives other rows each time.
    if sample_checksum(64) != sample_checksum(64):
        return f"{len(rows):,} rows"
    return f"{len(rows):,} rows with checksum {sample_checksum(_ROWS)}"


def _json_of_each(rows: Sequence[Row]) -> Iterator[bytes]:
    """Yields each row as JSON: its prompt and its sorted columns. The pairs for those that it lacks are made once."""

    def plain(value: Any) -> Any:
        return zlib.crc32(value) if isinstance(value, bytes) else None

    dumps = json.JSONEncoder(default=plain, skipkeys=True).encode
    blanks: dict[str, str] = {}
    for row in rows:
        if len(blanks) != len(row.columns) or not row.own_columns.keys() <= blanks.keys():
            blanks = {name: dumps([name, None]) for name in sorted(row.columns)}
        pairs = blanks | {name: dumps([name, value]) for name, value in row.own_columns.items()}
        yield f"[{dumps(row.prompt)}, [{', '.join(pairs.values())}]]".encode()


def fingerprint_objects(rows: Sequence[Row]) -> str:
    """Returns a checksum of the values that JSON has no form for, such as NumPy's, which `fingerprint_rows` skips."""

    def objects_in(row: Row) -> list[Any]:
        objects: list[Any] = []
        json.dumps([row.prompt, sorted(row.own_columns.items())], default=objects.append, skipkeys=True)
        return [value for value in objects if not isinstance(value, bytes)]

    def sample_checksum(most: int) -> str:
        return _crc(as_json(objects_in(row)) for row in sample_evenly(rows, most))

    if sample_checksum(64) != sample_checksum(64):
        return "values drawn at random"
    return f"values with checksum {sample_checksum(_ROWS)}"


def fingerprint_values(values: Any) -> str:
    return _crc([as_json(values)])


def fingerprint_shapes(tree: Any) -> str:
    return _crc(f"{path_name(path)} {leaf.shape}".encode() for path, leaf in jax.tree.leaves_with_path(tree))


def checksums(tree: Any) -> dict[str, int]:
    """Returns the sum of all bits of each type, which is the same on any mesh."""
    sums = collections.Counter[str]()
    # One at a time: offloaded leaves do not all fit, and CPU devices deadlock on a long queue of collectives.
    for leaf in jax.tree.leaves(tree):
        is_offloaded = leaf.sharding.memory_kind == "pinned_host"
        sums[leaf.dtype.name] += int(_sum(on_device(leaf) if is_offloaded else leaf))
    return {name: total % 2**32 for name, total in sums.items()}


@jax.jit
def _sum(leaf: jax.Array) -> jax.Array:
    bits = leaf if leaf.dtype == bool else jax.lax.bitcast_convert_type(leaf, np.dtype(f"u{leaf.dtype.itemsize}"))
    return bits.sum(dtype=jnp.uint32)


def _crc(parts: Iterable[bytes]) -> str:
    total = 0
    for part in parts:
        total = zlib.crc32(part, total)
    return f"{total:08x}"
