"""Rounds trained float32 weights to bfloat16 without losing what they have learnt.

Published weights lie on bfloat16's grid, and RL moves each by far less than half its spacing. Rounding to the nearest
value would put nearly all of them back, so that the model would not change for many steps. Stochastic rounding moves
the right share of them by a whole spacing instead, and is right on average.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, UInt32


def round_weights(weights: Array, dtype: Any, draw: ArrayLike = 0) -> Array:
    """Returns the weights in `dtype`. From float32 to bfloat16, the nearer a neighbour is, the likelier it is chosen.

    The choice follows from the index and `draw` alone, so the same weights give the same bits at any step, on any mesh.
    """
    if weights.dtype != jnp.float32 or jnp.dtype(dtype) != jnp.bfloat16:
        return weights.astype(dtype)
    return _round_stochastically(weights, draw)


@jax.jit
def _round_stochastically(weights: Array, draw: ArrayLike) -> Array:
    # bfloat16 is the upper half of float32. Noise in the lower half carries into it as often as that half is full.
    bits = jax.lax.bitcast_convert_type(weights, jnp.uint32) + (_hash_of_index(weights.shape, draw) >> 16)
    return jax.lax.bitcast_convert_type((bits >> 16).astype(jnp.uint16), jnp.bfloat16)


def _hash_of_index(shape: tuple[int, ...], draw: ArrayLike) -> UInt32[Array, "..."]:
    """Returns a uniform number for each element. `jax.random` would cost more than the optimiser's own arithmetic."""
    mixed = jnp.full(shape, draw, jnp.uint32)
    for axis in range(len(shape)):
        mixed = (mixed + jax.lax.broadcasted_iota(jnp.uint32, shape, axis) + 1) * jnp.uint32(0x9E3779B1)
        mixed ^= mixed >> 15
    return mixed * jnp.uint32(0x85EBCA6B)
