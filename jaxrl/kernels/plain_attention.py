"""Computes attention in plain XLA. It is the kernel on a CPU, and the reference for the libraries' kernels."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl.kernels.masks import KeyRanges
from jaxrl.kernels.matmul import contract, zeros_after

# Finite, so that a query which sees nothing gives no NaN.
MASKED_SCORE = -1e30
Queries = Float[Array, "packs tokens heads dim"]
Keys = Float[Array, "packs keys kv_heads dim"]
# A logit for each head, which takes its share of the softmax but has no value.
Sinks = Float[Array, "heads"] | None


class PartialAttention(NamedTuple):
    """Attention over some keys, in a form that can be joined with attention over others. All are float32."""

    peak: Float[Array, "a b queries"]
    total: Float[Array, "a b queries"]
    values: Float[Array, "a b queries dim"]

    def joined(self, other: "PartialAttention") -> "PartialAttention":
        peak = jnp.maximum(self.peak, other.peak)
        self_scale = jnp.exp(self.peak - peak)
        other_scale = jnp.exp(other.peak - peak)
        total = self_scale * self.total + other_scale * other.total
        values = self_scale[..., None] * self.values + other_scale[..., None] * other.values
        return PartialAttention(peak, total, values)

    def normalised(self, sinks: Float[Array, "#a #b queries"] | None = None) -> Float[Array, "a b queries dim"]:
        whole = self if sinks is None else self.joined(PartialAttention(sinks, jnp.ones(()), jnp.zeros(())))
        return whole.values / whole.total[..., None]


def sinks_by_query(sinks: Sinks, kv_heads: int, tokens: int) -> Float[Array, "kv_heads queries"] | None:
    """Returns the sink of each query, where a KV head's queries are ordered by token and then by head."""
    return None if sinks is None else jnp.tile(sinks.astype(jnp.float32).reshape(kv_heads, -1), tokens)


def attend_unnormalised(
    query: Float[Array, "a b queries dim"],
    key: Float[Array, "a b keys dim"],
    value: Float[Array, "a b keys dim"],
    visible: Bool[Array, "#a #b queries keys"],
) -> PartialAttention:
    scores = masked_scores(query, key, visible)
    peak = jax.lax.stop_gradient(scores.max(-1))
    weights = jnp.exp(scores - peak[..., None])
    return PartialAttention(peak, weights.sum(-1), contract("abqt,abtd->abqd", weights.astype(value.dtype), value))


def masked_scores(query: Array, key: Array, visible: Array) -> Float[Array, "a b queries keys"]:
    scores = contract("abqd,abtd->abqt", query, key) * query.shape[-1] ** -0.5
    return jnp.where(visible, scores, MASKED_SCORE)


def dense_attention(
    query: Queries, key: Keys, value: Keys, visible: Bool[Array, "packs tokens keys"], sinks: Sinks = None
) -> Queries:
    """Computes every score, and then masks."""
    kv_heads = key.shape[2]
    visible = jnp.repeat(visible, query.shape[2] // kv_heads, axis=1)[:, None]
    grouped, key, value = (_by_kv_head(part, kv_heads) for part in (query, key, value))
    tokens = query.shape[1]
    attended = attend_unnormalised(grouped, key, value, visible).normalised(sinks_by_query(sinks, kv_heads, tokens))
    return _by_token(attended.astype(query.dtype), tokens)


def _by_kv_head(array: Queries, kv_heads: int) -> Float[Array, "packs kv_heads queries dim"]:
    """Groups queries by KV head.

    With the batch axes first and one free axis, XLA multiplies without transposing the scores.
    """
    packs, tokens, _, dim = array.shape
    return array.reshape(packs, tokens, kv_heads, -1).swapaxes(1, 2).reshape(packs, kv_heads, -1, dim)


def _by_token(array: Float[Array, "packs kv_heads queries dim"], tokens: int) -> Queries:
    packs, kv_heads, _, dim = array.shape
    return array.reshape(packs, kv_heads, tokens, -1).swapaxes(1, 2).reshape(packs, tokens, -1, dim)


def block_sparse_attention(
    query: Queries, key: Keys, value: Keys, ranges: KeyRanges, sinks: Sinks = None, *, block: int
) -> Queries:
    """Computes only the blocks of `block` x `block` scores in which some query sees some key."""
    packs, tokens, kv_heads, _ = key.shape

    def in_blocks(array: Array) -> Array:
        padded = jnp.pad(array, ((0, 0), (0, -tokens % block), *[(0, 0)] * (array.ndim - 2)))
        return padded.reshape(-1, block, *array.shape[2:])

    operands = (_by_kv_head(in_blocks(part), kv_heads) for part in (query, key, value))
    pairs = visible_blocks(jax.tree.map(in_blocks, ranges), packs)
    attended = _over_pairs(*operands, sinks_by_query(sinks, kv_heads, block), pairs)
    return _by_token(attended, block).reshape(packs, -1, *query.shape[2:])[:, :tokens]


class BlockPairs(NamedTuple):
    """The pairs of a block of queries and a block of keys that are not wholly masked. Blocks count on across packs."""

    query_block: Int[Array, "pairs"]
    key_block: Int[Array, "pairs"]
    first_key: Int[Array, "pairs"]
    """The index, in its pack, of the key block's first key."""
    used: Int[Array, ""]
    """How many of the pairs are real; they come first."""
    ranges: KeyRanges

    def visible(self, pair: Array, queries: int) -> Bool[Array, "1 1 queries block"]:
        ranges = KeyRanges(*(field[self.query_block[pair]] for field in self.ranges))
        block = len(ranges.start)
        visible = ranges.contain(self.first_key[pair] + jnp.arange(block))
        return jnp.repeat(visible, queries // block, axis=0)[None, None]


def visible_blocks(ranges: KeyRanges, packs: int) -> BlockPairs:
    """Finds the pairs of blocks that are not wholly masked. `ranges` are `[blocks, block, ranges]`, pack after pack."""
    blocks, block, _ = ranges.start.shape
    per_pack = blocks // packs
    is_needed = ranges.reach(block * jnp.arange(per_pack), block).any(1)
    query_block, key_in_pack = jnp.divmod(jnp.argsort(~is_needed.ravel()), per_pack)
    key_block = query_block // per_pack * per_pack + key_in_pack
    return BlockPairs(query_block, key_block, block * key_in_pack, is_needed.sum(), ranges)


def _block(array: Array, index: Array) -> Array:
    return jax.lax.dynamic_slice_in_dim(array, index, 1)


def _with_block(index: Array, array: Array, new: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(array, new, index, 0)


# A loop whose length depends on data has no automatic gradient. The one below is FlashAttention's (arXiv:2205.14135).
@jax.custom_vjp
def _over_pairs(query: Array, key: Array, value: Array, sinks: Array | None, pairs: BlockPairs) -> Array:
    return _forward(query, key, value, sinks, pairs)[0]


def _forward(query: Array, key: Array, value: Array, sinks: Array | None, pairs: BlockPairs) -> tuple[Array, tuple]:
    def add_pair(pair: Array, sums: PartialAttention) -> PartialAttention:
        row = pairs.query_block[pair]
        column = pairs.key_block[pair]
        visible = pairs.visible(pair, query.shape[2])
        new = attend_unnormalised(_block(query, row), _block(key, column), _block(value, column), visible)
        old = PartialAttention(*(_block(field, row) for field in sums))
        return jax.tree.map(functools.partial(_with_block, row), sums, old.joined(new))

    # The sums start with the sink. Without one, the lowest peak gives way to any key, and padding divides by 1.
    zeros = zeros_after(query, query, jnp.float32)
    empty = PartialAttention(zeros[..., 0] + (MASKED_SCORE if sinks is None else sinks), zeros[..., 0] + 1, zeros)
    peak, total, values = jax.lax.fori_loop(0, pairs.used, add_pair, empty)
    attended = (values / total[..., None]).astype(query.dtype)
    return attended, (query, key, value, sinks, pairs, attended, peak + jnp.log(total))


def _backward(saved: tuple, cotangent: Array) -> tuple:
    query, key, value, sinks, pairs, attended, normaliser = saved
    mean_gain = (attended.astype(jnp.float32) * cotangent).sum(-1, keepdims=True)

    def add_pair(pair: Array, grads: tuple) -> tuple:
        row = pairs.query_block[pair]
        column = pairs.key_block[pair]
        queries = _block(query, row)
        d_attended = _block(cotangent, row)
        keys = _block(key, column)
        values = _block(value, column)
        visible = pairs.visible(pair, query.shape[2])
        scores = masked_scores(queries, keys, visible)
        weights = jnp.where(visible, jnp.exp(scores - _block(normaliser, row)[..., None]), 0)
        d_weights = contract("abqd,abtd->abqt", d_attended, values)
        d_scores = (weights * (d_weights - _block(mean_gain, row)) * query.shape[-1] ** -0.5).astype(query.dtype)
        added = (
            contract("abqt,abtd->abqd", d_scores, keys),
            contract("abqt,abqd->abtd", d_scores, queries),
            contract("abqt,abqd->abtd", weights.astype(value.dtype), d_attended),
        )
        updates = zip((row, column, column), grads, added, strict=True)
        return tuple(_with_block(index, grad, _block(grad, index) + new) for index, grad, new in updates)

    zeros = zeros_after(cotangent, (query, key, value), jnp.float32)
    grads = jax.lax.fori_loop(0, pairs.used, add_pair, zeros)
    d_sinks = None if sinks is None else -(jnp.exp(sinks - normaliser) * mean_gain[..., 0]).sum(0)
    return *(grad.astype(query.dtype) for grad in grads), d_sinks, None


_over_pairs.defvjp(_forward, _backward)
