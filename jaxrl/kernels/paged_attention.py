"""Attention for decoding: each slot reads its group's prompt and its own pages.

Both pools are multiplied where they lie. The small queries travel to them, and the partial results travel back and
are joined under one softmax.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from jaxrl.kernels.attention import MASKED_SCORE, Unnormalised, attend_unnormalised
from jaxrl.kernels.matmul import materialised
from jaxrl.sharding.rules import CACHE, constrain


class Pool(NamedTuple):
    """One layer's keys and values, in blocks: whole prompts, or pages of completions."""

    key: Float[Array, "shards kv_heads blocks width dim"]
    value: Float[Array, "shards kv_heads blocks width dim"]


class LayerCache(NamedTuple):
    prompts: Pool
    pages: Pool


class PagedAttention(struct.PyTreeNode):
    """Where the new tokens of one step go, and what each may read. Every field has a leading axis of shards.

    The tokens of a step are laid out `[slots, new]`. Episodes are numbered `prompt * group + member`.
    """

    episode: Int[Array, "shards slots"]
    """The episode in each slot; one past the last for an idle slot."""
    offset: Int[Array, "shards slots new"]
    """Each new token's place in its completion."""
    page_table: Int[Array, "shards slots pages_per_row"]
    """Each slot's pages, in order; one past the last where it has none."""
    page_slot: Int[Array, "shards pages"]
    page_offset: Int[Array, "shards pages"]
    """The place in its completion of each page's first token."""
    episode_slot: Int[Array, "shards prompts group"]
    prompt_length: Int[Array, "shards prompts group"]
    """How much of its prompt each episode reads."""
    skips_first: bool = struct.field(pytree_node=False, default=False)

    def __call__(
        self, query: Array, key: Array, value: Array, cache: LayerCache, window: int | None
    ) -> tuple[Float[Array, "shards tokens heads dim"], LayerCache]:
        write = jax.vmap(PagedAttention._write)
        pages = Pool(*(constrain(write(self, *pair), CACHE) for pair in zip(cache.pages, (key, value), strict=True)))
        cache = LayerCache(cache.prompts, pages)
        return jax.vmap(PagedAttention._read, (0, 0, 0, None))(self, query, cache, window), cache

    def _write(self, pool: Float[Array, "kv_heads pages width dim"], new: Float[Array, "tokens heads dim"]) -> Array:
        kv_heads, pages, width, dim = pool.shape
        page = jnp.take_along_axis(self.page_table, self.offset // width, axis=1, fill_value=pages).ravel()
        # Idle slots write past the end, each to a place of its own, and are dropped.
        place = jnp.where(
            page < pages, page * width + self.offset.ravel() % width, pages * width + jnp.arange(len(new))
        )
        scatter = jax.vmap(lambda rows, new: rows.at[place].set(new, mode="drop", unique_indices=True), (0, 1))
        return scatter(pool.reshape(kv_heads, -1, dim), repeat_heads(new, kv_heads)).reshape(pool.shape)

    def _read(self, query: Float[Array, "tokens heads dim"], cache: LayerCache, window: int | None) -> Array:
        (slots, new), (prompts, group) = self.offset.shape, self.episode_slot.shape
        kv_heads, _, page_width, dim = cache.pages.key.shape
        by_slot = materialised(jnp.moveaxis(query.reshape(slots, new, kv_heads, -1, dim), 2, 0))

        def attend(pool: Pool, readers: Int[Array, "blocks readers"], places: Array, filled: Array) -> Unnormalised:
            distance = self.offset[readers][..., None] - places[:, :, None]
            visible = filled[:, :, None] & (distance >= 0) & (True if window is None else distance < window)
            visible = jnp.repeat(jax.lax.collapse(visible, 1, 3), by_slot.shape[3], axis=1)
            return attend_unnormalised(jax.lax.collapse(by_slot[:, readers], 2, 5), *pool, materialised(visible[None]))

        # Places count from the start of the completion, so those of the prompt are negative.
        prompt_places = jnp.arange(cache.prompts.key.shape[2]) - self.prompt_length[..., None]
        page_places = self.page_offset[:, None, None] + jnp.arange(page_width)
        in_prompt = (prompt_places < 0) & (jnp.arange(prompt_places.shape[2]) >= self.skips_first)
        shared = attend(cache.prompts, self.episode_slot, prompt_places, in_prompt)
        own = attend(cache.pages, self.page_slot[:, None], page_places, page_places >= 0)

        parts = jax.tree.map(
            lambda shared, own: jnp.concatenate(
                [
                    shared.reshape(kv_heads, prompts * group, *own.shape[2:]).take(
                        self.episode[:, None], 1, mode="clip"
                    ),
                    own.take(self.page_table, 1, mode="clip"),
                ],
                axis=2,
            ),
            shared,
            own,
        )
        held = jnp.pad(self.page_table < len(self.page_slot), ((0, 0), (1, 0)), constant_values=True)
        attended = _join(parts, held).reshape(by_slot.shape)
        return jnp.moveaxis(attended, 0, 2).reshape(query.shape).astype(query.dtype)


def repeat_heads(array: Float[Array, "*tokens heads dim"], heads: int) -> Array:
    """Repeats KV heads for a cache that has more of them, so that every device along `tensor` holds one."""
    return jnp.repeat(array, heads // array.shape[-2], axis=-2)


def _join(parts: Unnormalised, held: Bool[Array, "slots parts"]) -> Float[Array, "kv_heads slots queries dim"]:
    peak = jnp.where(held[..., None], parts.peak, MASKED_SCORE)
    scale = jnp.exp(peak - peak.max(2, keepdims=True))
    return (scale[..., None] * parts.values).sum(2) / (scale * parts.total).sum(2)[..., None]
