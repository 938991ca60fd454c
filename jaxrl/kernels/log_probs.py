"""Computes token log-probs and entropies a piece at a time, since a batch's logits can outweigh the model."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.kernels.matmul import contract, project
from jaxrl.sharding.mesh import BATCH_AXES
from jaxrl.sharding.rules import COLUMNS, GATHERED_TABLE, TABLE_BY_SHARD, constrain, device_count

PerToken = Float[Array, "packs targets"]


def head_logits(hidden: Float[Array, "packs tokens hidden"], head: Array, cap: float | None) -> Array:
    """Returns float32 logits, which a `cap` squashes to within ±`cap`."""
    logits = constrain(project(hidden, head, jnp.float32), COLUMNS)
    return cap * jnp.tanh(logits / cap) if cap else logits


def token_log_probs(
    hidden: Float[Array, "packs targets hidden"],
    head: Float[Array, "vocab hidden"],
    targets: Int[Array, "packs targets"],
    count: Int[Array, ""],
    *,
    temperature: float,
    piece: int,
    cap: float | None = None,
) -> tuple[PerToken, PerToken]:
    """Returns each target's log-prob under `softmax(head_logits / temperature)`, and that softmax's entropy.

    Only the first `count` targets of each pack are sure to be computed, `piece` of them at a time.
    """
    length = targets.shape[1]
    piece = min(piece, length)
    padding = ((0, 0), (0, -length % piece))
    hidden = jnp.pad(hidden, (*padding, (0, 0)))
    targets = jnp.pad(targets, padding)
    head = constrain(head, GATHERED_TABLE)
    pieces = -(-count // piece)
    log_probs, entropies = _in_pieces(hidden, head, targets, pieces, temperature, piece, cap)
    return log_probs[:, :length], entropies[:, :length]


# A loop whose length depends on data has no automatic gradient. The one below recomputes each piece's logits.
@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5, 6))
def _in_pieces(
    hidden: Array, head: Array, targets: Array, pieces: Array, temperature: float, piece: int, cap: float | None
) -> tuple:
    return _forward(hidden, head, targets, pieces, temperature, piece, cap)[0]


def _logits_of(ids: Array, logits: Array) -> Array:
    if device_count(["tensor"]) == 1:
        return jnp.take_along_axis(logits, ids[..., None], -1)[..., 0]
    # To pick from them, XLA would gather the whole logits on every device.
    return logits.sum(-1, where=ids[..., None] == jnp.arange(logits.shape[-1]))


def _forward(
    hidden: Array, head: Array, targets: Array, pieces: Array, temperature: float, piece: int, cap: float | None
) -> tuple:
    def compute_piece(index: Array, outputs: Array) -> Array:
        states, ids = (jax.lax.dynamic_slice_in_dim(array, index * piece, piece, 1) for array in (hidden, targets))
        logits = head_logits(states, head, cap) / temperature
        peak = logits.max(-1)
        shifted = logits - peak[..., None]
        weights = jnp.exp(shifted)
        total = weights.sum(-1)
        log_prob = _logits_of(ids, logits) - peak - jnp.log(total)
        entropy = jnp.log(total) - (weights * shifted).sum(-1) / total
        results = jnp.stack([log_prob, entropy, peak + jnp.log(total)])
        return jax.lax.dynamic_update_slice_in_dim(outputs, results, index * piece, 2)

    log_probs, entropies, normalisers = jax.lax.fori_loop(0, pieces, compute_piece, jnp.zeros((3, *targets.shape)))
    return (log_probs, entropies), (hidden, head, targets, pieces, entropies, normalisers)


def _backward(
    temperature: float, piece: int, cap: float | None, saved: tuple, cotangents: tuple[PerToken, PerToken]
) -> tuple:
    hidden, head, targets, pieces, entropies, normalisers = saved

    def add_piece(index: Array, grads: tuple[Array, Array]) -> tuple[Array, Array]:
        states, ids, entropy, normaliser, d_log_prob, d_entropy = (
            jax.lax.dynamic_slice_in_dim(jnp.atleast_3d(array), index * piece, piece, 1)
            for array in (hidden, targets, entropies, normalisers, *cotangents)
        )
        logits = head_logits(states, head, cap)
        log_softmax = logits / temperature - normaliser
        d_logits = jnp.where(ids == jnp.arange(len(head)), d_log_prob, 0.0)
        d_logits -= jnp.exp(log_softmax) * (d_log_prob + d_entropy * (log_softmax + entropy))
        if cap:
            d_logits *= 1 - jnp.square(logits / cap)
        d_logits = constrain((d_logits / temperature).astype(head.dtype), COLUMNS)
        d_states = contract("tv,vh->th", jax.lax.collapse(d_logits, 0, 2), head, hidden.dtype).reshape(states.shape)
        d_hidden, d_head = grads
        d_hidden = jax.lax.dynamic_update_slice_in_dim(d_hidden, d_states, index * piece, 1)
        by_shard = (array.reshape(shards, -1, array.shape[-1]) for array in (d_logits, states))
        return d_hidden, d_head + contract("stv,sth->svh", *by_shard)

    # Each shard of the batch sums its own pieces, so that devices exchange the head's gradient once.
    shards = math.gcd(len(hidden), device_count(BATCH_AXES))
    zeros = jnp.zeros_like(hidden), constrain(jnp.zeros((shards, *head.shape), jnp.float32), TABLE_BY_SHARD)
    d_hidden, d_head = jax.lax.fori_loop(0, pieces, add_piece, zeros)
    return d_hidden, jax.lax.reduce_sum(d_head.astype(head.dtype), [0]), None, None


_in_pieces.defvjp(_forward, _backward)
