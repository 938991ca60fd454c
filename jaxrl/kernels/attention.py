"""Attention over packs, for prefill and training.

A pack is the opening that all its prompts share, then a run of groups: the rest of a prompt, followed by its
completions. A block of queries can then see only the prompt of its first token, and a band that ends with the block
itself. Work and memory follow the length that a row may have, not that of the pack.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxrl.kernels.matmul import contract
from jaxrl.sharding.rules import BATCH, HEADS, fit

Kernel = Literal["plain", "cudnn"]
# From blocks of queries to the places of the keys that each block might see, and which of those each query does.
Look = Callable[[Int[Array, "blocks block"]], tuple[Int[Array, "packs blocks reach"], Array]]
# Finite, so that a query which sees nothing gives no NaN.
MASKED_SCORE = -1e30
# The most scores held at once for one pack.
SCORE_BUDGET = 2**26


class Unnormalised(NamedTuple):
    """Attention over some keys, in a form that can be joined with attention over others. All are float32."""

    peak: Float[Array, "a b queries"]
    total: Float[Array, "a b queries"]
    values: Float[Array, "a b queries dim"]


def attend_unnormalised(
    query: Float[Array, "a b queries dim"],
    key: Float[Array, "a b keys dim"],
    value: Float[Array, "a b keys dim"],
    visible: Bool[Array, "#a #b queries keys"],
) -> Unnormalised:
    scores = jnp.where(visible, contract("abqd,abtd->abqt", query, key) * query.shape[-1] ** -0.5, MASKED_SCORE)
    peak = jax.lax.stop_gradient(scores.max(-1))
    weights = jnp.exp(scores - peak[..., None])
    return Unnormalised(peak, weights.sum(-1), contract("abqt,abtd->abqd", weights.astype(value.dtype), value))


def plain_attention(
    query: Float[Array, "batch queries heads dim"],
    key: Float[Array, "batch keys kv_heads dim"],
    value: Float[Array, "batch keys kv_heads dim"],
    visible: Bool[Array, "batch queries keys"],
) -> Float[Array, "batch queries heads dim"]:
    (batch, queries, heads, dim), kv_heads = query.shape, key.shape[2]
    # With the batch axes first and one free axis, XLA multiplies without transposing the scores.
    grouped = query.reshape(batch, queries, kv_heads, -1).swapaxes(1, 2).reshape(batch, kv_heads, -1, dim)
    visible = jnp.repeat(visible, heads // kv_heads, axis=1)[:, None]
    _, total, values = attend_unnormalised(grouped, key.swapaxes(1, 2), value.swapaxes(1, 2), visible)
    attended = (values / total[..., None]).astype(query.dtype)
    return attended.reshape(batch, kv_heads, queries, -1).swapaxes(1, 2).reshape(query.shape)


def fused_attention(
    query: Array, key: Array, value: Array, visible: Array, *, implementation: Literal["cudnn", "xla"] = "cudnn"
) -> Array:
    """The twin of `plain_attention` that never stores the scores."""

    def on_one_device(query: Array, key: Array, value: Array, visible: Array) -> Array:
        return jax.nn.dot_product_attention(query, key, value, mask=visible[:, None], implementation=implementation)

    # cuDNN's own partitioning rule would defeat the compilation cache.
    mesh = jax.sharding.get_abstract_mesh()
    heads = fit(HEADS, key.shape, mesh)
    specs = (heads, heads, heads, fit(BATCH, visible.shape, mesh))
    return jax.shard_map(on_one_device, in_specs=specs, out_specs=heads, check_vma=False)(query, key, value, visible)


KERNELS = {"plain": plain_attention, "cudnn": fused_attention}


class PackedAttention(struct.PyTreeNode):
    """Each token sees the shared opening, its segment's prefix, and its own segment, all up to itself.

    The rest of a prompt is a segment with an empty prefix that starts where it does, and is its completions' prefix.
    """

    shared_length: Int[Array, "packs"]
    segment_start: Int[Array, "packs tokens"]
    prefix_start: Int[Array, "packs tokens"]
    prefix_length: Int[Array, "packs tokens"]
    depth: Int[Array, "packs tokens"]
    """Each token's place in its own row, for sliding windows."""
    prompt_width: int = struct.field(pytree_node=False)
    completion_width: int = struct.field(pytree_node=False)
    kernel: Kernel = struct.field(pytree_node=False, default="plain")
    skips_first: bool = struct.field(pytree_node=False, default=False)
    """Hides each row's first token, for a draft head, which has no state to pair it with."""

    @classmethod
    def causal(cls, packs: int, tokens: int) -> "PackedAttention":
        """Returns ordinary causal attention: each pack is one prompt."""
        zeros = jnp.zeros((packs, tokens), jnp.int32)
        return cls(
            zeros[:, 0], zeros, zeros, zeros, zeros + jnp.arange(tokens), prompt_width=tokens, completion_width=0
        )

    def __call__(
        self, query: Array, key: Array, value: Array, cache: None, window: int | None
    ) -> tuple[Float[Array, "packs tokens heads dim"], tuple[Array, Array]]:
        """Returns the attended values, and the keys and values for a cache to keep."""
        block, reach = block_sizes(self.prompt_width, self.completion_width, query.shape[1])

        def look(queries: Array) -> tuple[Array, Array]:
            keys = self._candidate_keys(queries[:, 0], block, reach)
            return keys, self._visible(queries, keys, window)

        return _attend_in_blocks(query, key, value, look, block, reach, self.kernel), (key, value)

    def _candidate_keys(self, starts: Int[Array, "blocks"], block: int, reach: int) -> Int[Array, "packs blocks reach"]:
        """Returns the place of every key that a block might see, each once; a negative place is filler."""
        packs, tokens = self.segment_start.shape
        if reach == tokens:
            return jnp.broadcast_to(jnp.arange(tokens), (packs, len(starts), tokens))
        band = starts[:, None] + jnp.arange(block + self.prompt_width - reach, block)
        depth, shared = jnp.arange(self.prompt_width), self.shared_length[:, None, None]
        prompt = jnp.where(depth < shared, depth, jnp.maximum(self.prefix_start[:, starts, None] - shared, 0) + depth)
        prompt = jnp.where(prompt < band[:, :1], prompt, -1)
        return jnp.concatenate([prompt, jnp.broadcast_to(band, (packs, *band.shape))], axis=-1)

    def _visible(self, queries: Array, keys: Array, window: int | None) -> Bool[Array, "packs blocks block reach"]:
        start, prefix_start, prefix_length = (
            field[:, queries, None] for field in (self.segment_start, self.prefix_start, self.prefix_length)
        )
        query, key = queries[:, :, None], keys[:, :, None, :]
        in_shared = (key >= 0) & (key < self.shared_length[:, None, None, None])
        in_prefix = (prefix_start <= key) & (key < prefix_start + prefix_length)
        visible = (in_shared | in_prefix | (start <= key)) & (key <= query)
        if window is None and not self.skips_first:
            return visible
        key_depth = jax.vmap(lambda depth, at: depth.take(at, mode="clip"))(self.depth, key)
        visible &= key_depth >= self.skips_first
        return visible if window is None else visible & (self.depth[:, queries, None] - key_depth < window)


def segment_attention(
    query: Array, key: Array, value: Array, segment: Int[Array, "packs tokens"], longest: int, kernel: Kernel
) -> Float[Array, "packs tokens heads dim"]:
    """Each token sees all of its segment, which is a run of at most `longest` tokens with the same number."""
    packs, tokens = segment.shape
    block = min(longest, 512)
    reach = min(block + 2 * longest, tokens)

    def look(queries: Array) -> tuple[Array, Array]:
        keys = jnp.clip(queries[:, :1] - longest, 0, tokens - reach) + jnp.arange(reach)
        visible = segment[:, queries][..., None] == segment[:, keys][:, :, None]
        return jnp.broadcast_to(keys, (packs, *keys.shape)), visible

    return _attend_in_blocks(query, key, value, look, block, reach, kernel)


def _attend_in_blocks(
    query: Array, key: Array, value: Array, look: Look, block: int, reach: int, kernel: Kernel
) -> Float[Array, "packs tokens heads dim"]:
    """Takes as many blocks of queries at a time as `SCORE_BUDGET` allows."""
    packs, tokens, heads, _ = query.shape
    blocks = -(-tokens // block)
    rounds = -(-blocks // max(1, SCORE_BUDGET // (heads * block * reach)))
    by_block = jnp.pad(query, ((0, 0), (0, -tokens % (rounds * block)), (0, 0), (0, 0)))
    by_block = by_block.reshape(packs, rounds, -1, block, *query.shape[2:])
    starts = block * jnp.arange(rounds * by_block.shape[2]).reshape(rounds, -1)

    def attend(query: Float[Array, "packs blocks block heads dim"], starts: Int[Array, "blocks"]) -> Array:
        keys, visible = look(jnp.minimum(starts[:, None] + jnp.arange(block), tokens - 1))
        operands = query, _take(key, keys), _take(value, keys), visible
        return KERNELS[kernel](*(jax.lax.collapse(operand, 0, 2) for operand in operands)).reshape(query.shape)

    if rounds == 1:
        attended = attend(by_block[:, 0], starts[0])
    else:
        attend_round = jax.checkpoint(lambda inputs: attend(*inputs))
        attended = jax.lax.map(attend_round, (by_block.swapaxes(0, 1), starts)).swapaxes(0, 1)
    return attended.reshape(packs, -1, *query.shape[2:])[:, :tokens]


def _take(array: Float[Array, "packs tokens heads dim"], places: Int[Array, "packs blocks reach"]) -> Array:
    if places.shape[2] == array.shape[1]:
        return jnp.broadcast_to(array[:, None], (*places.shape, *array.shape[2:]))
    return jax.vmap(lambda pack, at: pack.take(at, axis=0, mode="clip"))(array, places)


def block_sizes(prompt_width: int, completion_width: int, tokens: int) -> tuple[int, int]:
    """Returns how many queries share a set of keys, and how many keys that is."""
    row = prompt_width + completion_width
    if row <= 256 and tokens <= row:
        return tokens, tokens
    block = min(max(1 << (row // 4).bit_length(), 32), 512)
    return block, min(-(-(row + block) // 32) * 32, tokens)
