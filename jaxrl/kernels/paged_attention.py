"""Computes attention for decoding: each slot reads its group's prompt and its own pages.

Prompts and pages are multiplied in place. The small queries travel to them, and the partial results travel back and
are joined under one softmax. A few slots with many new tokens each fetch their keys instead.
"""

from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jaxrl.kernels.attention import repeat_heads
from jaxrl.kernels.matmul import contract, materialised
from jaxrl.kernels.paged_cache import KVBlocks, LayerCache, SlotPages
from jaxrl.kernels.plain_attention import (
    MASKED_SCORE,
    PartialAttention,
    Sinks,
    attend_unnormalised,
    masked_scores,
    sinks_by_query,
)
from jaxrl.kernels.recurrent.paged import PagedRecurrence
from jaxrl.sharding.rules import CACHE, constrain

SlotQueries = Float[Array, "kv_heads slots new heads_per_key dim"]


def _in_window(distance: Array, window: int | None) -> Array | bool:
    return True if window is None else distance < window


class PagedAttention(struct.PyTreeNode):
    """Where the new tokens of one step go, and what each may read. Every field has a leading axis of shards.

    The tokens of a step are laid out `[slots, new]`. Episodes are numbered `prompt * group + member`.
    """

    episode: Int[Array, "shards slots"]
    """The episode in each slot; one past the last for an idle slot."""
    offset: Int[Array, "shards slots new"]
    """Each new token's position in its completion."""
    pools: dict[str, SlotPages]
    """`full`, and where the model needs them, `window` for its sliding layers and `state` for its recurrent ones."""
    episode_slot: Int[Array, "shards prompts group"]
    prompt_length: Int[Array, "shards prompts group"]
    """How much of its prompt each episode reads. An entry that is narrower than that holds the last tokens."""
    skips_first: bool = struct.field(pytree_node=False, default=False)
    fetches_keys: bool = struct.field(pytree_node=False, default=False)
    """Whether each slot gathers its own keys, in place of sending its queries to every block of the pools."""
    is_decoding: ClassVar[bool] = True

    def __call__(
        self, query: Array, key: Array, value: Array, cache: LayerCache, window: int | None, sinks: Sinks = None
    ) -> tuple[Float[Array, "shards tokens heads dim"], LayerCache]:
        def written(pool: Array, new: Array) -> Array:
            pool = jax.vmap(PagedAttention._write)(self, self._pages_for(window), pool, new.astype(pool.dtype))
            return constrain(pool, CACHE)

        cache = cache._replace(pages=KVBlocks(*map(written, cache.pages, (key, value))))
        return self.over_cache(query, cache, window, sinks), cache

    def over_cache(self, query: Array, cache: LayerCache, window: int | None, sinks: Sinks = None) -> Array:
        shards, slots, new = self.offset.shape
        kv_heads = cache.pages.key.shape[1]
        by_slot = query.astype(cache.pages.key.dtype).reshape(shards, slots, new, kv_heads, -1, query.shape[-1])
        by_slot = jnp.moveaxis(by_slot, 3, 1)
        read = PagedAttention._fetch_and_read if self.fetches_keys else PagedAttention._read
        sums = jax.vmap(read, (0, 0, 0, 0, None))(self, self._pages_for(window), by_slot, cache, window)
        by_query = sinks_by_query(sinks, kv_heads, new)
        attended = sums.normalised(None if by_query is None else by_query[:, None])
        return jnp.moveaxis(attended.reshape(by_slot.shape), 1, 3).reshape(query.shape).astype(query.dtype)

    def recurrence(self) -> PagedRecurrence:
        pages = self.pools["state"]
        return PagedRecurrence(
            episode=self.episode,
            offset=self.offset,
            page=pages.table[..., 0],
            page_slot=pages.slot,
            episode_slot=self.episode_slot,
            prompt_length=self.prompt_length,
        )

    def _pages_for(self, window: int | None) -> SlotPages:
        return self.pools["window" if window and "window" in self.pools else "full"]

    def _write(
        self, owned: SlotPages, pool: Float[Array, "kv_heads pages width dim"], new: Float[Array, "tokens heads dim"]
    ) -> Array:
        kv_heads, pages, width, dim = pool.shape
        index = self.offset // width
        if owned.ring:
            index %= owned.ring
        page = jnp.take_along_axis(owned.table, index, axis=1, fill_value=pages).ravel()
        # Idle slots write past the end, each to a place of its own, and are dropped.
        place = jnp.where(
            page < pages, page * width + self.offset.ravel() % width, pages * width + jnp.arange(len(new))
        )
        scatter = jax.vmap(lambda rows, new: rows.at[place].set(new, mode="drop", unique_indices=True), (0, 1))
        return scatter(pool.reshape(kv_heads, -1, dim), repeat_heads(new, kv_heads)).reshape(pool.shape)

    def _read(self, owned: SlotPages, by_slot: SlotQueries, cache: LayerCache, window: int | None) -> PartialAttention:
        """Attends by sending each slot's queries to the blocks of the cache that it reads."""
        prompts, group = self.episode_slot.shape
        kv_heads, _, page_width, _ = cache.pages.key.shape
        by_slot = materialised(by_slot)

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
            private = page_results.take(owned.table, 1, fill_value=neutral)
            return combine(jnp.concatenate([shared, private], 2).astype(jnp.float32), 2)

        # Positions count from the start of the completion, so those of the prompt are negative.
        prompt_width = cache.prompts.key.shape[2]
        prompt_positions = jnp.arange(prompt_width) - jnp.minimum(self.prompt_length, prompt_width)[..., None]
        page_positions = owned.offset[:, None, None] + jnp.arange(page_width)
        in_prompt = (prompt_positions < 0) & (jnp.arange(prompt_width) >= self.skips_first)
        prompt_scores = scores(cache.prompts, self.episode_slot, prompt_positions, in_prompt)
        page_scores = scores(cache.pages, owned.slot[:, None], page_positions, page_positions >= 0)
        peak = combine_by_slot(prompt_scores.max(-1), page_scores.max(-1), jnp.max, MASKED_SCORE)
        prompt_total, prompt_values = weighted(cache.prompts, prompt_scores, peak, self.episode_slot)
        page_total, page_values = weighted(cache.pages, page_scores, peak, owned.slot[:, None])
        total = combine_by_slot(prompt_total, page_total, jnp.sum, 0)
        return PartialAttention(peak, total, combine_by_slot(prompt_values, page_values, jnp.sum, 0))

    def _fetch_and_read(
        self, owned: SlotPages, by_slot: SlotQueries, cache: LayerCache, window: int | None
    ) -> PartialAttention:
        """Attends by gathering each slot's keys and values into one row."""
        _, pages, page_width, _ = cache.pages.key.shape
        prompt_width = cache.prompts.key.shape[2]
        page_table = owned.table[:, :pages]
        prompt = self.episode // self.episode_slot.shape[1]

        def gather_rows(prompts: Array, pages: Array) -> Float[Array, "kv_heads slots keys dim"]:
            completion = jax.lax.collapse(pages.take(page_table, 1, mode="clip"), 2, 4)
            return jnp.concatenate([prompts.take(prompt, 1, mode="clip"), completion], axis=2)

        prompt_length = self.prompt_length.take(self.episode, mode="clip")[:, None]
        in_prompt = jnp.maximum(prompt_length - prompt_width, 0) + jnp.arange(prompt_width)
        in_pages = (prompt_length + owned.offset.take(page_table, mode="clip"))[..., None] + jnp.arange(page_width)
        in_pages = jax.lax.collapse(jnp.where((page_table < pages)[..., None], in_pages, -1), 1)
        depth = jnp.concatenate([jnp.where(in_prompt < prompt_length, in_prompt, -1), in_pages], axis=1)[:, None]
        distance = (prompt_length + self.offset)[..., None] - depth
        visible = (depth >= self.skips_first) & (distance >= 0) & _in_window(distance, window)
        visible = jnp.repeat(visible, by_slot.shape[3], axis=1)[None]
        keys, values = map(gather_rows, cache.prompts, cache.pages)
        return attend_unnormalised(jax.lax.collapse(by_slot, 2, 4), keys, values, visible)
