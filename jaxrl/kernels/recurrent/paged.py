"""Runs a gated delta net for decoding. An episode's state is one page, which starts as a copy of its prompt's.

A step only reads the states. They change afterwards, in `commit`, once it is known how many of the step's tokens count:
a rejected draft, or the padding of a chunk, could not be taken out of a state again. Like the keys of attention, states
are multiplied in place, unless the slots are few beside the pool.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.kernels.matmul import contract, materialised
from jaxrl.kernels.paged_cache import LayerCache
from jaxrl.kernels.recurrent.delta_rule import Chunks, DeltaInputs, RecurrentState, advanced, decay_between
from jaxrl.sharding.rules import CACHE, constrain

# With more tokens to a slot, products with the idle pages would cost more than fetching the others.
_FEW_TOKENS = 8


class PendingUpdate(NamedTuple):
    """All that the state after any of a step's tokens follows from."""

    chunks: Chunks
    corrections: Float[Array, "heads slots new value_dim"]
    conv_inputs: Float[Array, "slots history+new channels"]


class PagedRecurrence(NamedTuple):
    """Every array has a leading axis of shards. One past the last index stands for none."""

    episode: Int[Array, "shards slots"]
    offset: Int[Array, "shards slots new"]
    page: Int[Array, "shards slots"]
    page_slot: Int[Array, "shards pages"]
    episode_slot: Int[Array, "shards prompts group"]
    prompt_length: Int[Array, "shards prompts group"]
    """All of its prompt that an episode's entry has seen, or 0 if the episode starts from nothing."""

    def convolve(self, inputs: Array, taps: Float[Array, "width channels"], cache: LayerCache) -> Array:
        new = self.offset.shape[2]
        extended = jax.vmap(PagedRecurrence._after_history)(self, inputs, cache)
        convolved = sum((extended[:, :, start : start + new] * tap for start, tap in enumerate(taps)), jnp.zeros(()))
        return materialised(convolved.reshape(inputs.shape).astype(inputs.dtype))

    def delta_rule(
        self, inputs: DeltaInputs, conv_inputs: Array, history: int, cache: LayerCache
    ) -> tuple[Array, PendingUpdate]:
        return jax.vmap(PagedRecurrence._read)(self, inputs, conv_inputs, cache)

    def commit(self, cache: LayerCache, update: PendingUpdate, counts: Int[Array, "shards slots"]) -> RecurrentState:
        """Returns the pages after the first `counts` of each slot's tokens, which is at least 1 unless it is idle."""
        pages = jax.vmap(PagedRecurrence._commit)(self, cache, update, counts)
        return RecurrentState(*(constrain(field, CACHE) for field in pages))

    # The rest sees one shard.

    @property
    def _is_in_place(self) -> bool:
        slots, new = self.offset.shape
        return new <= _FEW_TOKENS and len(self.page_slot) < 2 * slots

    @property
    def _entry(self) -> Int[Array, "slots"]:
        return self.episode // self.episode_slot.shape[1]

    def _chosen(self, of_prompt: Array, of_page: Array, slots: Array | slice = slice(None)) -> Array:
        """Picks what each of `slots` starts from. Both arrays are `[heads, slots, _, _]`."""
        is_fresh = (self.offset[slots, 0] == 0)[:, None, None]
        has_prompt = (self.prompt_length.take(self.episode[slots], mode="clip") > 0)[:, None, None]
        return jnp.where(is_fresh, jnp.where(has_prompt, of_prompt, 0), of_page)

    def _fetched(self, prompts: Array, pages: Array) -> Float[Array, "heads slots _ _"]:
        return self._chosen(prompts.take(self._entry, 1, mode="clip"), pages.take(self.page, 1, mode="clip"))

    def _after_history(self, inputs: Array, cache: LayerCache) -> Float[Array, "slots history+new channels"]:
        (history,) = self._fetched(cache.prompts.history, cache.pages.history)
        return jnp.concatenate([history, inputs.reshape(*self.offset.shape, -1).astype(history.dtype)], axis=1)

    def _read(self, inputs: DeltaInputs, conv_inputs: Array, cache: LayerCache) -> tuple[Array, PendingUpdate]:
        slots, new = self.offset.shape
        by_slot = (jnp.moveaxis(part.reshape(slots, new, *part.shape[1:]), 2, 0) for part in inputs)
        chunks = Chunks.of(DeltaInputs(*map(jnp.float32, by_slot)), jnp.tri(new, dtype=bool))
        recalled = self._recall(materialised(jnp.concatenate([chunks.key, chunks.query], axis=2)), cache)
        for_keys, for_queries = (
            jnp.exp(chunks.log_survival)[..., None] * part for part in jnp.split(recalled, 2, axis=2)
        )
        corrections = contract("abij,abjv->abiv", chunks.solver, chunks.value - for_keys)
        outputs = jnp.moveaxis(for_queries + contract("abij,abjv->abiv", chunks.scores, corrections), 0, 2)
        update = PendingUpdate(chunks, corrections, self._after_history(conv_inputs, cache))
        return outputs.reshape(inputs.value.shape), update

    def _recall(self, probes: Float[Array, "heads slots probes key_dim"], cache: LayerCache) -> Array:
        """Multiplies each slot's probes by its matrix."""
        prompts = cache.prompts.matrix
        pages = cache.pages.matrix
        if not self._is_in_place:
            return contract("abtk,abkv->abtv", probes, self._fetched(prompts, pages))
        by_group = jax.lax.collapse(probes.take(self.episode_slot, 1, mode="clip"), 2, 4)
        by_episode = contract("abtk,abkv->abtv", by_group, prompts).reshape(
            len(probes), -1, probes.shape[2], pages.shape[-1]
        )
        by_page = contract("abtk,abkv->abtv", probes.take(self.page_slot, 1, mode="clip"), pages)
        return self._chosen(by_episode.take(self.episode, 1, mode="clip"), by_page.take(self.page, 1, mode="clip"))

    def _commit(self, cache: LayerCache, update: PendingUpdate, counts: Int[Array, "slots"]) -> RecurrentState:
        slots = jnp.arange(len(counts))
        kept = counts[:, None] + jnp.arange(cache.pages.history.shape[2])
        history = cache.pages.history.at[0, self.page].set(update.conv_inputs[slots[:, None], kept], mode="drop")

        chunks = update.chunks
        at_end = chunks.log_survival[:, slots, jnp.maximum(counts - 1, 0)]
        is_kept = jnp.arange(self.offset.shape[1]) < counts[:, None, None]
        decay = decay_between(at_end[..., None], chunks.log_survival, is_kept)
        terms = jnp.exp(at_end), decay.mT * chunks.key, update.corrections
        prompts = cache.prompts.matrix
        pages = cache.pages.matrix
        if not self._is_in_place:
            matrices = advanced(self._fetched(prompts, pages), *terms)
            return RecurrentState(pages.at[:, self.page].set(matrices, mode="drop"), history)
        slot = jnp.minimum(self.page_slot, len(slots) - 1)
        # Pages that go on from their own state all read one entry, which stays in the processor's cache.
        entry = jnp.where(self.offset[slot, 0] == 0, self._entry[slot], 0)
        starts = self._chosen(prompts.take(entry, 1, mode="clip"), pages, slot)
        matrices = advanced(starts, *(materialised(term[:, slot]) for term in terms))
        return RecurrentState(jnp.where((self.page_slot < len(slots))[:, None, None], matrices, pages), history)
