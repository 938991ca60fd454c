"""Computes the gated delta rule (arXiv:2412.06464) for a chunk of tokens at once.

Each head has a matrix S. A token decays it by exp(g), adds `k uᵀ` with the correction `u = β (v - Sᵀk)`, and returns
`Sᵀq`. A chunk needs only two things from the matrix that it starts with: its products with the keys and the queries.
All else follows from products between the chunk's own tokens, which may form a tree rather than a line.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl.kernels.matmul import contract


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
    survival: Float[Array, "a b tokens"]
    """How much is left of the starting matrix after each token."""
    decay: Float[Array, "a b tokens tokens"]
    """How much is left after each token of what an ancestor, or itself, has written; 0 for any other."""
    solver: Float[Array, "a b tokens tokens"]
    """Maps the errors that the starting matrix makes to corrections that allow for the earlier ones."""

    @classmethod
    def of(cls, inputs: DeltaInputs, is_ancestor: Bool[Array, "#a #b tokens tokens"]) -> "Chunks":
        """Takes inputs as `[a, b, tokens, ...]`. A token counts as its own ancestor."""
        query, key, value, log_decay, beta = inputs
        tokens = key.shape[2]
        log_survival = jnp.where(is_ancestor, log_decay[..., None, :], 0).sum(-1)
        # For other pairs the difference may be large and positive, so it is masked before `exp`.
        decay = jnp.exp(jnp.where(is_ancestor, log_survival[..., None] - log_survival[..., None, :], -jnp.inf))
        solver = beta[..., None] * jnp.eye(tokens)
        if tokens > 1:
            overlap = beta[..., None] * decay * contract("abid,abjd->abij", key, key)
            solver = jax.scipy.linalg.solve_triangular(overlap, solver, lower=True, unit_diagonal=True)
        return cls(query, key, value, jnp.exp(log_survival), decay, solver.astype(key.dtype))

    def corrections(self, recalled: Float[Array, "a b tokens value_dim"]) -> Float[Array, "a b tokens value_dim"]:
        """Returns each token's `u`, given `Sᵀk` of its starting matrix."""
        errors = (self.value - self.survival[..., None] * recalled).astype(self.key.dtype)
        return contract("abij,abjd->abid", self.solver, errors, self.key.dtype)

    def outputs(self, recalled: Array, corrections: Array) -> Float[Array, "a b tokens value_dim"]:
        """Returns each token's output, given `Sᵀq` of its starting matrix."""
        scores = (self.decay * contract("abid,abjd->abij", self.query, self.key)).astype(self.key.dtype)
        return self.survival[..., None] * recalled + contract("abij,abjd->abid", scores, corrections)


def written(
    key: Float[Array, "a b tokens key_dim"], corrections: Array, decay: Float[Array, "a b ends tokens"]
) -> Float[Array, "a b ends key_dim value_dim"]:
    """Returns what a chunk has added to the matrix after some of its tokens, given their rows of `Chunks.decay`."""
    if key.shape[2] == 1:
        # XLA fuses this into the update of the matrix, which it would not do with a product.
        return (decay * key)[..., None] * corrections[..., None, :]
    weighted = (decay.swapaxes(2, 3)[..., None] * key[..., None, :]).astype(key.dtype)
    added = contract("abtk,abtv->abkv", jax.lax.collapse(weighted, 3), corrections)
    return added.reshape(*decay.shape[:3], key.shape[-1], -1)
