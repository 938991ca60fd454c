"""Describes which keys each query of a pack may see."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class KeyRanges(NamedTuple):
    """A few runs of keys for each query, each from `start` up to but not including `end`. They may overlap."""

    start: Int[Array, "*queries ranges"]
    end: Int[Array, "*queries ranges"]

    def contain(self, keys: Int[Array, "*#queries keys"]) -> Bool[Array, "*queries keys"]:
        """Returns which of these keys each query sees."""
        visible = jnp.array(False)
        # A reduction over the ranges would keep XLA from fusing the mask into its use.
        for index in range(self.start.shape[-1]):
            visible |= (self.start[..., index, None] <= keys) & (keys < self.end[..., index, None])
        return visible

    def reach(self, first: Int[Array, "blocks"], size: int) -> Bool[Array, "*queries blocks"]:
        """Returns whether each query sees any key of the blocks that begin at `first`."""
        overlap_start = jnp.maximum(self.start[..., None], first)
        overlap_end = jnp.minimum(self.end[..., None], first + size)
        return (overlap_start < overlap_end).any(-2)
