"""Computes attention over packs, for prefill and training: works out the mask, and dispatches to a kernel.

A pack is the start that all its prompts have in common, then a run of groups: the rest of a prompt, followed by its
completions. A library's kernel takes the whole pack with its mask. The plain kernel goes through the blocks that are
not wholly masked. Where rows are too short for that to pay, a block of queries reads the prompt of its first token and
a band that ends with the block itself, which is all that it can see.
"""

import functools
from collections.abc import Callable
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxrl.kernels.fused_attention import MAX_HEAD_SIZE, SKIPS_ONLY_ABOVE_DIAGONAL, fused_attention
from jaxrl.kernels.masks import KeyRanges
from jaxrl.kernels.plain_attention import Keys, Queries, Sinks, block_sparse_attention, dense_attention
from jaxrl.kernels.recurrent.packed import PackedRecurrence
from jaxrl.sharding.rules import BATCH, HEADS, fit, per_device

Kernel = Literal["plain", "tokamax", "cudnn", "splash"]
# Given blocks of queries, returns the indices of the keys that each block might see, and each query's mask over them.
FindKeys = Callable[[Int[Array, "blocks block"]], tuple[Int[Array, "packs blocks reach"], Array]]
# The most scores held at once for one pack.
SCORE_BUDGET = 2**26


class PackedAttention(struct.PyTreeNode):
    """Attention in which a token sees the prompts' common start, its prefix and its own segment, up to itself.

    The rest of a prompt is a segment with an empty prefix that starts where it does, and is its completions' prefix.
    """

    shared_length: Int[Array, "packs"]
    segment_start: Int[Array, "packs tokens"]
    prefix_start: Int[Array, "packs tokens"]
    prefix_length: Int[Array, "packs tokens"]
    depth: Int[Array, "packs tokens"]
    """Each token's position in its own sequence, for sliding windows."""
    prompt_width: int = struct.field(pytree_node=False)
    completion_width: int = struct.field(pytree_node=False)
    kernel: Kernel = struct.field(pytree_node=False, default="plain")
    skips_first: bool = struct.field(pytree_node=False, default=False)
    """Whether each row's first token is hidden from the others. A draft head has no state to pair it with."""
    skips_blocks: bool = struct.field(pytree_node=False, default=True)
    """Whether the plain kernel may skip masked blocks. Its loop then has only a first, reverse-mode derivative."""
    image_end: Int[Array, "packs tokens"] | None = None
    """One past the last token of the image that each token is in, which it then sees all of; 0 for text."""
    prompt_ends: Int[Array, "packs prompts"] | None = None
    """The tokens after which a recurrent layer returns its state, for a cache to keep."""
    is_decoding: ClassVar[bool] = False

    @classmethod
    def causal(cls, packs: int, tokens: int) -> "PackedAttention":
        """Returns ordinary causal attention: each pack is one prompt."""
        zeros = jnp.zeros((packs, tokens), jnp.int32)
        depth = zeros + jnp.arange(tokens)
        return cls(zeros[:, 0], zeros, zeros, zeros, depth, prompt_width=tokens, completion_width=0, skips_blocks=False)

    def with_whole_images(self, is_placeholder: Bool[Array, "packs tokens"]) -> "PackedAttention":
        tokens = is_placeholder.shape[1]
        next_text = jax.lax.cummin(jnp.where(is_placeholder, tokens, jnp.arange(tokens)), axis=1, reverse=True)
        return self.replace(image_end=jnp.where(is_placeholder, next_text, 0))

    def __call__(
        self, query: Queries, key: Keys, value: Keys, cache: None, window: int | None, sinks: Sinks = None
    ) -> tuple[Queries, tuple[Keys, Keys]]:
        """Returns the attended values, and the keys and values for a cache to keep."""
        dtype = query.dtype
        new_cache = key, value
        is_cpu = jax.default_backend() == "cpu"
        kernel = kernel_for(self.kernel, query.shape[-1])
        if kernel == "plain":
            query, key, value = (part.astype(attention_type(dtype, is_cpu=is_cpu)) for part in (query, key, value))
        ranges = self.key_ranges(window)
        block = sparse_block_size(self.prompt_width + self.completion_width, is_cpu=is_cpu)
        is_causal = self.image_end is None
        if not is_causal:
            # A band ends with its block of queries, and so would cut an image short.
            block = block or _smallest_block(is_cpu)
        if kernel != "plain":
            fused = functools.partial(fused_attention, kernel, is_causal=is_causal)
            visible = ranges.contain(jnp.arange(query.shape[1]))
            attended = _on_each_device(fused, query, key, value, visible, sinks)
        elif block and self.skips_blocks:
            sparse = functools.partial(block_sparse_attention, block=block)
            attended = _on_each_device(sparse, query, key, value, ranges, sinks)
        else:
            attended = self._in_bands(query, key, value, ranges, sinks)
        return attended.astype(dtype), new_cache

    def over_cache(self, query: Queries, cache: tuple[Keys, Keys], window: int | None, sinks: Sinks = None) -> Queries:
        attended, _ = self(query, *cache, None, window, sinks)
        return attended

    def recurrence(self) -> PackedRecurrence:
        return PackedRecurrence(
            ancestors=self.key_ranges(None),
            predecessor=self.predecessor,
            depth=self.depth,
            shared_end=self.shared_length - 1,
            prompt_end=jnp.where(self.prefix_length > 0, self.prefix_start + self.prefix_length - 1, -1),
            kept_after=self.prompt_ends,
        )

    @property
    def predecessor(self) -> Int[Array, "packs tokens"]:
        """The index of the token before each one in its own row; arbitrary for a row's first token."""
        indices = jnp.arange(self.depth.shape[1])
        before_segment = jnp.where(
            self.prefix_length > 0, self.prefix_start + self.prefix_length, self.shared_length[:, None]
        )
        return jnp.maximum(jnp.where(indices > self.segment_start, indices, before_segment) - 1, 0)

    def key_ranges(self, window: int | None) -> KeyRanges:
        """Returns three ranges for each query: in the common start, in its prefix, and in its own segment."""
        index = jnp.arange(self.depth.shape[1])
        shared = self.shared_length[:, None]
        lowest_depth = jnp.full_like(self.depth, self.skips_first)
        if window is not None:
            lowest_depth = jnp.maximum(lowest_depth, self.depth - window + 1)
        starts = (
            lowest_depth,
            self.prefix_start + jnp.maximum(lowest_depth - shared, 0),
            jnp.clip(index - (self.depth - lowest_depth), self.segment_start, index),
        )
        own_end = index + 1 if self.image_end is None else jnp.maximum(index + 1, self.image_end)
        ends = jnp.minimum(shared, index + 1), self.prefix_start + self.prefix_length, own_end
        return KeyRanges(jnp.stack(starts, axis=-1), jnp.stack(jnp.broadcast_arrays(*ends), axis=-1))

    def _in_bands(self, query: Queries, key: Keys, value: Keys, ranges: KeyRanges, sinks: Sinks) -> Queries:
        block, reach = band_sizes(self.prompt_width, self.completion_width, query.shape[1])

        def find_keys(queries: Array) -> tuple[Array, Array]:
            keys = self._candidate_keys(queries[:, 0], block, reach)
            query_ranges = KeyRanges(*(field[:, queries] for field in ranges))
            return keys, query_ranges.contain(keys[:, :, None])

        return _attend_in_blocks(query, key, value, find_keys, block, reach, "plain", sinks)

    def _candidate_keys(self, starts: Int[Array, "blocks"], block: int, reach: int) -> Int[Array, "packs blocks reach"]:
        """Returns the index of every key that a block might see, each once; a negative index is filler."""
        packs, tokens = self.segment_start.shape
        if reach == tokens:
            return jnp.broadcast_to(jnp.arange(tokens), (packs, len(starts), tokens))
        band = starts[:, None] + jnp.arange(block + self.prompt_width - reach, block)
        depth = jnp.arange(self.prompt_width)
        shared = self.shared_length[:, None, None]
        prompt = jnp.where(depth < shared, depth, jnp.maximum(self.prefix_start[:, starts, None] - shared, 0) + depth)
        prompt = jnp.where(prompt < band[:, :1], prompt, -1)
        return jnp.concatenate([prompt, jnp.broadcast_to(band, (packs, *band.shape))], axis=-1)


def kernel_for(kernel: str, head_size: int) -> str:
    """Returns the kernel of one layer. No GPU library takes heads as wide as those of Gemma 4's full layers."""
    return "plain" if kernel in SKIPS_ONLY_ABOVE_DIAGONAL and head_size > MAX_HEAD_SIZE else kernel


def attention_type(dtype: DTypeLike, *, is_cpu: bool) -> str:
    """Returns the type of plain attention, and of the cache. A CPU widens a whole bfloat16 array to write into it."""
    return "float32" if is_cpu else jnp.dtype(dtype).name


def sparse_block_size(row: int, *, is_cpu: bool) -> int | None:
    """Returns the side of the blocks that the plain kernel skips, or None if rows are too short to skip any."""
    block = _smallest_block(is_cpu)
    if row > 4096:
        block *= 2
    return block if row > 2 * block else None


def _smallest_block(is_cpu: bool) -> int:
    # An accelerator waits for the host after each block, so its blocks are large.
    return 64 if is_cpu else 512


def band_sizes(prompt_width: int, completion_width: int, tokens: int) -> tuple[int, int]:
    """Returns how many queries share a set of keys, and how many keys that is."""
    row = prompt_width + completion_width
    if row <= 256 and tokens <= row:
        return tokens, tokens
    block = min(max(1 << (row // 4).bit_length(), 32), 512)
    reach = -(-(row + block) // 32) * 32
    return block, min(reach, tokens)


def segment_attention(
    query: Queries, key: Keys, value: Keys, segment: Int[Array, "packs tokens"], longest: int, kernel: Kernel
) -> Queries:
    """Lets each token attend to all of its segment: a run of at most `longest` tokens with the same number."""
    packs, tokens = segment.shape
    block = min(longest, 512)
    reach = min(block + 2 * longest, tokens)

    def find_keys(queries: Array) -> tuple[Array, Array]:
        keys = jnp.clip(queries[:, :1] - longest, 0, tokens - reach) + jnp.arange(reach)
        visible = segment[:, queries][..., None] == segment[:, keys][:, :, None]
        return jnp.broadcast_to(keys, (packs, *keys.shape)), visible

    return _attend_in_blocks(query, key, value, find_keys, block, reach, kernel)


def repeat_heads(array: Float[Array, "*tokens heads dim"], heads: int) -> Array:
    """Repeats KV heads up to `heads`, so that every device along `tensor` holds one."""
    return jnp.repeat(array, heads // array.shape[-2], axis=-2)


def split_kv_heads(heads: int, kv_heads: int, tensor: int) -> int:
    """Returns the number of KV heads once they are repeated for `tensor` devices."""
    return tensor if tensor % kv_heads == 0 and heads % tensor == 0 else kv_heads


def _on_each_device(
    attend: Callable[..., Queries], query: Queries, key: Keys, value: Keys, mask: object, sinks: Sinks
) -> Queries:
    """Runs `attend` separately on each device's shards.

    XLA cannot split a library's kernel, and would make all devices take as many turns of a loop as the busiest.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return attend(query, key, value, mask, sinks)
    kv_heads = split_kv_heads(query.shape[2], key.shape[2], mesh.shape["tensor"])
    key = repeat_heads(key, kv_heads)
    value = repeat_heads(value, kv_heads)
    heads_spec = fit(HEADS, key.shape, mesh)
    in_specs = heads_spec, heads_spec, heads_spec, fit(BATCH, key.shape, mesh), jax.P(heads_spec[2])
    return per_device(attend, in_specs, heads_spec)(query, key, value, mask, sinks)


def _attend_in_blocks(
    query: Queries,
    key: Keys,
    value: Keys,
    find_keys: FindKeys,
    block: int,
    reach: int,
    kernel: Kernel,
    sinks: Sinks = None,
) -> Queries:
    """Computes attention in rounds, each with as many blocks of queries as `SCORE_BUDGET` allows."""
    packs, tokens, heads, _ = query.shape
    blocks = -(-tokens // block)
    blocks_per_round = max(1, SCORE_BUDGET // (heads * block * reach))
    rounds = -(-blocks // blocks_per_round)
    by_block = jnp.pad(query, ((0, 0), (0, -tokens % (rounds * block)), (0, 0), (0, 0)))
    by_block = by_block.reshape(packs, rounds, -1, block, *query.shape[2:])
    starts = block * jnp.arange(rounds * by_block.shape[2]).reshape(rounds, -1)
    fused = functools.partial(_on_each_device, functools.partial(fused_attention, kernel, is_causal=False))
    attend_blocks: Callable[..., Queries] = dense_attention if kernel == "plain" else fused

    def attend(query: Float[Array, "packs blocks block heads dim"], starts: Int[Array, "blocks"]) -> Array:
        keys, visible = find_keys(jnp.minimum(starts[:, None] + jnp.arange(block), tokens - 1))
        operands = query, _take(key, keys), _take(value, keys), visible
        return attend_blocks(*(jax.lax.collapse(operand, 0, 2) for operand in operands), sinks).reshape(query.shape)

    if rounds == 1:
        attended = attend(by_block[:, 0], starts[0])
    else:
        attend_round = jax.checkpoint(lambda inputs: attend(*inputs))
        attended = jax.lax.map(attend_round, (by_block.swapaxes(0, 1), starts)).swapaxes(0, 1)
    return attended.reshape(packs, -1, *query.shape[2:])[:, :tokens]


def _take(array: Keys, places: Int[Array, "packs blocks reach"]) -> Array:
    if places.shape[2] == array.shape[1]:
        return jnp.broadcast_to(array[:, None], (*places.shape, *array.shape[2:]))
    return jax.vmap(lambda pack, indices: pack.take(indices, axis=0, mode="clip"))(array, places)
