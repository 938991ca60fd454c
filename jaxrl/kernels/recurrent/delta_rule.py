"""Computes the gated delta rule (arXiv:2412.06464) for a chunk of tokens at once.

Each head has a matrix S. A token decays it by exp(g), adds `k uᵀ` with the correction `u = β (v - Sᵀk)`, and returns
`Sᵀq`. A chunk needs only two things from the matrix that it starts with: its products with the keys and the queries.
All else follows from products between the chunk's own tokens, which may form a tree rather than a line.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxrl.kernels.matmul import contract

# The name of the values that a backward pass keeps. All others are quick to compute again.
WORTH_KEEPING = "delta_rule"


class DeltaInputs(NamedTuple):
    query: Float[Array, "packs tokens heads key_dim"]
    key: Float[Array, "packs tokens heads key_dim"]
    value: Float[Array, "packs tokens heads value_dim"]
    log_decay: Float[Array, "packs tokens heads"]
    beta: Float[Array, "packs tokens heads"]


class RecurrentState(NamedTuple):
    """What a gated delta net knows of some sequences. Its axes are in the order of a KV cache's."""

    matrix: Float[Array, "shards heads sequences key_dim value_dim"]
    history: Float[Array, "shards 1 sequences tokens channels"]
    """The convolution's last inputs, the oldest first."""


class Chunks(NamedTuple):
    """What does not depend on the matrix that each chunk starts with. Products are in the type of `key`."""

    query: Float[Array, "a b tokens key_dim"]
    key: Float[Array, "a b tokens key_dim"]
    value: Float[Array, "a b tokens value_dim"]
    log_survival: Float[Array, "a b tokens"]
    """The log of how much is left of the starting matrix after each token."""
    solver: Float[Array, "a b tokens tokens"]
    """Maps the errors that the starting matrix makes, `v - Sᵀk`, to the corrections."""
    scores: Float[Array, "a b tokens tokens"]
    """Maps the corrections to their part of the outputs."""

    @classmethod
    def of(cls, inputs: DeltaInputs, is_ancestor: Bool[Array, "#a #b tokens tokens"]) -> "Chunks":
        """Takes inputs as `[a, b, tokens, ...]`. A token counts as its own ancestor."""
        query, key, value, log_decay, beta = inputs
        log_survival = jnp.where(is_ancestor, log_decay[..., None, :], 0).sum(-1)
        decay = decay_between(log_survival, log_survival, is_ancestor)
        overlap = beta[..., None] * decay * contract("abid,abjd->abij", key, key)
        solver = _inverse(jnp.tril(overlap, -1), key.dtype) * beta[..., None, :]
        scores = decay * contract("abid,abjd->abij", query, key)
        return cls(query, key, value, log_survival, solver.astype(key.dtype), scores.astype(key.dtype))


def decay_between(
    at_ends: Float[Array, "a b ends"], at_tokens: Float[Array, "a b tokens"], is_ancestor: Array
) -> Float[Array, "a b ends tokens"]:
    """Returns how much is left, after each end, of what each of its ancestors wrote. It takes `log_survival`."""
    # For other pairs the difference may be large and positive, so it is masked before `exp`.
    return jnp.exp(jnp.where(is_ancestor, at_ends[..., None] - at_tokens[..., None, :], -jnp.inf))


def advanced(
    matrices: Float[Array, "a b key_dim value_dim"],
    survival: Float[Array, "a b"],
    decayed_key: Float[Array, "a b tokens key_dim"],
    corrections: Float[Array, "a b tokens value_dim"],
) -> Float[Array, "a b key_dim value_dim"]:
    """Returns the matrices after some token of each chunk."""
    if decayed_key.shape[2] == 1:
        # XLA fuses this into the sum, which it would not do with a matrix product.
        written = decayed_key.swapaxes(2, 3) * corrections
    else:
        written = contract("abtk,abtv->abkv", decayed_key.astype(corrections.dtype), corrections)
    return survival[..., None, None] * matrices + written


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _inverse(lower: Float[Array, "a b n n"], dtype: DTypeLike) -> Float[Array, "a b n n"]:
    """Inverts 1 + `lower`, a matrix that is 0 on and above its diagonal, in float32. The result is in `dtype`.

    The libraries' solvers take small matrices one at a time, so this uses products alone.
    """
    return _inverse_by_halves(lower).astype(dtype)


def _inverse_by_halves(lower: Array) -> Array:
    size = lower.shape[-1]
    if size <= 16 or size % 2:
        return _inverse_in_place(lower)
    half = size // 2
    diagonal_blocks = jnp.concatenate([lower[..., :half, :half], lower[..., half:, half:]])
    top, bottom = jnp.split(_inverse_by_halves(diagonal_blocks), 2)
    corner = -_product(bottom, _product(lower[..., half:, :half], top))
    return jnp.block([[top, jnp.zeros_like(top)], [corner, bottom]])


def _inverse_in_place(lower: Array) -> Array:
    """Does what `_inverse_by_halves` does from blocks of 1 upwards, with masks in place of slices."""
    size = lower.shape[-1]
    highest_differing_bit = np.frexp(np.bitwise_xor.outer(np.arange(size), np.arange(size)))[1]
    inverse = jnp.eye(size) - jnp.where(highest_differing_bit == 1, lower, 0)
    for bit in range(2, highest_differing_bit.max() + 1):
        corners = jnp.where(highest_differing_bit == bit, lower, 0)
        inverse -= _product(inverse, _product(corners, inverse))
    return inverse


def _product(left: Array, right: Array) -> Array:
    return contract("abij,abjk->abik", left, right)


def _inverse_forward(lower: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    inverse = checkpoint_name(_inverse(lower, dtype), WORTH_KEEPING)
    return inverse, inverse


def _inverse_backward(dtype: DTypeLike, inverse: Array, cotangent: Array) -> tuple[Array]:
    return (-contract("abik,abjk->abij", contract("abji,abjk->abik", inverse, cotangent, dtype), inverse),)


_inverse.defvjp(_inverse_forward, _inverse_backward)
