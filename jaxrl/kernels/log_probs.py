"""Computes token log-probs and entropies a piece at a time, since a batch's logits can outweigh the model."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.kernels.matmul import contract, project
from jaxrl.kernels.top_k import places_of_largest
from jaxrl.sharding.mesh import BATCH_AXES
from jaxrl.sharding.rules import COLUMNS, GATHERED_TABLE, TABLE_BY_SHARD, constrain, device_count

PerToken = Float[Array, "packs targets"]
PerCandidate = Float[Array, "packs targets candidates"]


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
    candidates: Int[Array, "packs targets candidates"] | None = None,
) -> tuple[PerToken, PerToken, PerCandidate | None]:
    """Returns each target's log-prob under `softmax(head_logits / temperature)`, and that softmax's entropy.

    The third result has the log-probs of `candidates`, further ids at each place. That of -1 is any finite number.
    Only the first `count` targets of each pack are sure to be computed, `piece` of them at a time.
    """
    length = targets.shape[1]
    piece = min(piece, length)
    padding = ((0, 0), (0, -length % piece))
    hidden = jnp.pad(hidden, (*padding, (0, 0)))
    targets = jnp.pad(targets, padding)
    candidates = jax.tree.map(lambda ids: jnp.pad(ids, (*padding, (0, 0))), candidates)
    head = constrain(head, GATHERED_TABLE)
    pieces = -(-count // piece)
    results = _in_pieces(hidden, head, (targets, candidates), pieces, temperature, piece, cap)
    return jax.tree.map(lambda result: result[:, :length], results)


def top_log_probs(
    hidden: Float[Array, "packs targets hidden"],
    head: Float[Array, "vocab hidden"],
    k: int,
    *,
    temperature: float,
    piece: int,
    cap: float | None = None,
) -> tuple[Int[Array, "packs targets k"], Float[Array, "packs targets k"]]:
    """Returns the `k` likeliest ids at each place, and their log-probs as `token_log_probs` gives them."""
    packs, length, width = hidden.shape
    pieces = jnp.pad(hidden, ((0, 0), (0, -length % piece), (0, 0))).reshape(packs, -1, piece, width)
    head = constrain(head, GATHERED_TABLE)

    def of_piece(states: Array) -> tuple[Array, Array]:
        log_softmax = jax.nn.log_softmax(head_logits(states, head, cap) / temperature)
        ids = jax.vmap(jax.vmap(functools.partial(places_of_largest, count=k)))(log_softmax)
        return ids, _logits_of_several(ids, log_softmax)

    by_piece = jax.lax.map(of_piece, pieces.swapaxes(0, 1))
    return jax.tree.map(lambda array: array.swapaxes(0, 1).reshape(packs, -1, k)[:, :length], by_piece)


# A loop whose length depends on data has no automatic gradient. The one below recomputes each piece's logits.
@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5, 6))
def _in_pieces(
    hidden: Array, head: Array, wanted: tuple, pieces: Array, temperature: float, piece: int, cap: float | None
) -> tuple:
    return _forward(hidden, head, wanted, pieces, temperature, piece, cap)[0]


def _logits_of(ids: Array, logits: Array) -> Array:
    if device_count(["tensor"]) == 1:
        return jnp.take_along_axis(logits, ids[..., None], -1)[..., 0]
    # To pick from them, XLA would gather the whole logits on every device.
    return logits.sum(-1, where=ids[..., None] == jnp.arange(logits.shape[-1]))


def _logits_of_several(ids: Int[Array, "packs targets candidates"], logits: Array) -> PerCandidate:
    """Picks from each device's part of the vocabulary, so that only what is picked is exchanged."""
    parts = math.gcd(logits.shape[-1], device_count(["tensor"]))
    by_part = logits.reshape(*logits.shape[:-1], parts, -1)
    part, place = jnp.divmod(ids[..., None, :], by_part.shape[-1])
    is_in_part = part == jnp.arange(parts)[:, None]
    return jnp.take_along_axis(by_part, jnp.where(is_in_part, place, 0), -1).sum(-2, where=is_in_part)


def _forward(
    hidden: Array, head: Array, wanted: tuple, pieces: Array, temperature: float, piece: int, cap: float | None
) -> tuple:
    targets, candidates = wanted

    def compute_piece(index: Array, so_far: tuple) -> tuple:
        outputs, of_candidates = so_far
        states, ids = (jax.lax.dynamic_slice_in_dim(array, index * piece, piece, 1) for array in (hidden, targets))
        logits = head_logits(states, head, cap) / temperature
        peak = logits.max(-1)
        shifted = logits - peak[..., None]
        weights = jnp.exp(shifted)
        total = weights.sum(-1)
        log_prob = _logits_of(ids, logits) - peak - jnp.log(total)
        entropy = jnp.log(total) - (weights * shifted).sum(-1) / total
        results = jnp.stack([log_prob, entropy, peak + jnp.log(total)])
        if candidates is not None:
            picked = _logits_of_several(jax.lax.dynamic_slice_in_dim(candidates, index * piece, piece, 1), logits)
            picked = picked - peak[..., None] - jnp.log(total)[..., None]
            of_candidates = jax.lax.dynamic_update_slice_in_dim(of_candidates, picked, index * piece, 1)
        return jax.lax.dynamic_update_slice_in_dim(outputs, results, index * piece, 2), of_candidates

    zeros = jnp.zeros((3, *targets.shape)), None if candidates is None else jnp.zeros(candidates.shape)
    (log_probs, entropies, normalisers), of_candidates = jax.lax.fori_loop(0, pieces, compute_piece, zeros)
    return (log_probs, entropies, of_candidates), (hidden, head, wanted, pieces, entropies, normalisers)


def _backward(temperature: float, piece: int, cap: float | None, saved: tuple, cotangents: tuple) -> tuple:
    hidden, head, (targets, candidates), pieces, entropies, normalisers = saved
    d_log_probs, d_entropies, d_candidates = cotangents

    def add_piece(index: Array, grads: tuple[Array, Array]) -> tuple[Array, Array]:
        states, ids, entropy, normaliser, d_log_prob, d_entropy = (
            jax.lax.dynamic_slice_in_dim(jnp.atleast_3d(array), index * piece, piece, 1)
            for array in (hidden, targets, entropies, normalisers, d_log_probs, d_entropies)
        )
        logits = head_logits(states, head, cap)
        log_softmax = logits / temperature - normaliser
        d_logits = jnp.where(ids == jnp.arange(len(head)), d_log_prob, 0.0)
        if candidates is not None:
            picked_ids, d_picked = (
                jax.lax.dynamic_slice_in_dim(array, index * piece, piece, 1) for array in (candidates, d_candidates)
            )
            scatter = jax.linear_transpose(functools.partial(_logits_of_several, picked_ids), logits)
            d_logits += scatter(d_picked)[0]
            d_log_prob += d_picked.sum(-1, keepdims=True)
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
