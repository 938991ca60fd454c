"""Defines the arrays of the engine's cache, and how the slots of a step find their pages."""

from typing import Any, NamedTuple

from flax import struct
from jaxtyping import Array, Float, Int


class KVBlocks(NamedTuple):
    """One layer's keys and values, in blocks: prompts, or pages of completions."""

    key: Float[Array, "shards kv_heads blocks width dim"]
    value: Float[Array, "shards kv_heads blocks width dim"]


class LayerCache(NamedTuple):
    """Both fields are `KVBlocks`, or both a `RecurrentState`, or both empty if the layer reuses another's keys."""

    prompts: Any
    pages: Any


class SlotPages(struct.PyTreeNode):
    """Which pages of one pool each slot has."""

    table: Int[Array, "shards slots pages_per_row"]
    """Each slot's pages; one past the last where it has none."""
    slot: Int[Array, "shards pages"]
    offset: Int[Array, "shards pages"]
    """The position in its completion of each page's first token."""
    ring: int | None = struct.field(pytree_node=False, default=None)
    """If set, a slot has no more pages than this, and then writes over its oldest."""
