"""Computes attention for decoding: each slot reads its group's prompt and its own pages.

Prompts and pages are multiplied in place. The small queries travel to them, and the partial results travel back and
are joined under one softmax. A few slots with many new tokens each fetch their keys instead.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jaxrl.kernels.attention import repeat_heads
from jaxrl.kernels.matmul import contract, materialised
from jaxrl.kernels.plain_attention import MASKED_SCORE, attend_unnormalised, masked_scores
from jaxrl.sharding.rules import CACHE, constrain


def _in_window(distance: Array, window: int | None) -> Array | bool:
    return True if window is None else distance < window


class KVBlocks(NamedTuple):
    """One layer's keys and values, in blocks: whole prompts, or pages of completions."""

    key: Float[Array, "shards kv_heads blocks width dim"]
    value: Float[Array, "shards kv_heads blocks width dim"]


class KVCache(NamedTuple):
    prompts: KVBlocks
    pages: KVBlocks


class PagedAttention(struct.PyTreeNode):
    """Where the new tokens of one step go, and what each may read. Every field has a leading axis of shards.

    The tokens of a step are laid out `[slots, new]`. Episodes are numbered `prompt * group + member`.
    """

    episode: Int[Array, "shards slots"]
    """The episode in each slot; one past the last for an idle slot."""
    offset: Int[Array, "shards slots new"]
    """Each new token's position in its completion."""
    page_table: Int[Array, "shards slots pages_per_row"]
    """Each slot's pages, in order; one past the last where it has none."""
    page_slot: Int[Array, "shards pages"]
    page_offset: Int[Array, "shards pages"]
    """The position in its completion of each page's first token."""
    episode_slot: Int[Array, "shards prompts group"]
    prompt_length: Int[Array, "shards prompts group"]
    """How much of its prompt each episode reads."""
    skips_first: bool = struct.field(pytree_node=False, default=False)
    fetches_keys: bool = struct.field(pytree_node=False, default=False)
    """Whether each slot gathers its own keys, in place of sending its queries to every block of the pools."""

    def __call__(
        self, query: Array, key: Array, value: Array, cache: KVCache, window: int | None
    ) -> tuple[Float[Array, "shards tokens heads dim"], KVCache]:
        dtype = query.dtype
        query, key, value = (part.astype(cache.pages.key.dtype) for part in (query, key, value))
        write = jax.vmap(PagedAttention._write)
        pages = KVBlocks(
            key=constrain(write(self, cache.pages.key, key), CACHE),
            value=constrain(write(self, cache.pages.value, value), CACHE),
        )
        cache = KVCache(cache.prompts, pages)
        read = PagedAttention._fetch_and_read if self.fetches_keys else PagedAttention._read
        attended = jax.vmap(read, (0, 0, 0, None))(self, query, cache, window)
        return attended.astype(dtype), cache

    def _write(self, pool: Float[Array, "kv_heads pages width dim"], new: Float[Array, "tokens heads dim"]) -> Array:
        kv_heads, pages, width, dim = pool.shape
        page = jnp.take_along_axis(self.page_table, self.offset // width, axis=1, fill_value=pages).ravel()
        # Idle slots write past the end, each to a place of its own, and are dropped.
        place = jnp.where(
            page < pages, page * width + self.offset.ravel() % width, pages * width + jnp.arange(len(new))
        )
        scatter = jax.vmap(lambda rows, new: rows.at[place].set(new, mode="drop", unique_indices=True), (0, 1))
        return scatter(pool.reshape(kv_heads, -1, dim), repeat_heads(new, kv_heads)).reshape(pool.shape)

    def _read(self, query: Float[Array, "tokens heads dim"], cache: KVCache, window: int | None) -> Array:
        """Attends by sending each slot's queries to the blocks of the cache that it reads."""
        slots, new = self.offset.shape
        prompts, group = self.episode_slot.shape
        kv_heads, _, page_width, dim = cache.pages.key.shape
        by_slot = materialised(jnp.moveaxis(query.reshape(slots, new, kv_heads, -1, dim), 2, 0))

        def scores(pool: KVBlocks, readers: Int[Array, "blocks readers"], positions: Array, filled: Array) -> Array:
            distance = self.offset[readers][..., None] - positions[:, :, None]
            visible = filled[:, :, None] & (distance >= 0) & _in_window(distance, window)
            visible = jnp.repeat(jax.lax.collapse(visible, 1, 3), by_slot.shape[3], axis=1)
            return masked_scores(jax.lax.collapse(by_slot[:, readers], 2, 5), pool.key, materialised(visible[None]))

        def weighted(pool: KVBlocks, scores: Array, peak: Array, readers: Array) -> tuple[Array, Array]:
            weights = jnp.exp(scores - jax.lax.collapse(peak[:, readers], 2, 4)[..., None])
            dtype = pool.value.dtype
            return weights.sum(-1), contract("abqt,abtd->abqd", weights.astype(dtype), pool.value, dtype)

        def combine_by_slot(prompt_results: Array, page_results: Array, combine: Callable, neutral: float) -> Array:
            """Combines the results of each slot's blocks into `[kv_heads, slots, queries, ...]`."""
            shared = prompt_results.reshape(kv_heads, prompts * group, *page_results.shape[2:])
            shared = shared.take(self.episode[:, None], 1, mode="clip")
            private = page_results.take(self.page_table, 1, fill_value=neutral)
            return combine(jnp.concatenate([shared, private], 2).astype(jnp.float32), 2)

        # Positions count from the start of the completion, so those of the prompt are negative.
        prompt_positions = jnp.arange(cache.prompts.key.shape[2]) - self.prompt_length[..., None]
        page_positions = self.page_offset[:, None, None] + jnp.arange(page_width)
        in_prompt = (prompt_positions < 0) & (jnp.arange(prompt_positions.shape[2]) >= self.skips_first)
        prompt_scores = scores(cache.prompts, self.episode_slot, prompt_positions, in_prompt)
        page_scores = scores(cache.pages, self.page_slot[:, None], page_positions, page_positions >= 0)
        peak = combine_by_slot(prompt_scores.max(-1), page_scores.max(-1), jnp.max, MASKED_SCORE)
        prompt_total, prompt_values = weighted(cache.prompts, prompt_scores, peak, self.episode_slot)
        page_total, page_values = weighted(cache.pages, page_scores, peak, self.page_slot[:, None])
        total = combine_by_slot(prompt_total, page_total, jnp.sum, 0)
        attended = (combine_by_slot(prompt_values, page_values, jnp.sum, 0) / total[..., None]).reshape(by_slot.shape)
        return jnp.moveaxis(attended, 0, 2).reshape(query.shape)

    def _fetch_and_read(self, query: Float[Array, "tokens heads dim"], cache: KVCache, window: int | None) -> Array:
        """Attends by gathering each slot's keys and values into one row."""
        slots, new = self.offset.shape
        kv_heads, pages, page_width, dim = cache.pages.key.shape
        page_table = self.page_table[:, :pages]
        prompt = self.episode // self.episode_slot.shape[1]

        def gather_rows(prompts: Array, pages: Array) -> Float[Array, "kv_heads slots keys dim"]:
            completion = jax.lax.collapse(pages.take(page_table, 1, mode="clip"), 2, 4)
            return jnp.concatenate([prompts.take(prompt, 1, mode="clip"), completion], axis=2)

        prompt_length = self.prompt_length.take(self.episode, mode="clip")[:, None]
        in_prompt = jnp.arange(cache.prompts.key.shape[2])
        in_pages = prompt_length + jnp.arange(page_table.shape[1] * page_width)
        depth = jnp.concatenate([jnp.where(in_prompt < prompt_length, in_prompt, -1), in_pages], axis=1)[:, None]
        distance = (prompt_length + self.offset)[..., None] - depth
        visible = (depth >= self.skips_first) & (distance >= 0) & _in_window(distance, window)
        by_slot = jnp.moveaxis(query.reshape(slots, new, kv_heads, -1, dim), 2, 0)
        visible = jnp.repeat(visible, by_slot.shape[3], axis=1)[None]
        keys = gather_rows(cache.prompts.key, cache.pages.key)
        values = gather_rows(cache.prompts.value, cache.pages.value)
        _, total, values = attend_unnormalised(jax.lax.collapse(by_slot, 2, 4), keys, values, visible)
        attended = (values / total[..., None]).reshape(by_slot.shape)
        return jnp.moveaxis(attended, 0, 2).reshape(query.shape)
