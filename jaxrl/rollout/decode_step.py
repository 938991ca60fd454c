"""Runs the model for the engine: prefills prompts, and decodes one token for each slot.

A `row` is an episode's index in its shard's `Sequences`. One past the last stands for an idle slot, or for padding.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from jaxrl.data.packing import PackedBatch, per_pack
from jaxrl.kernels.attention import Kernel, repeat_heads
from jaxrl.kernels.paged_attention import PagedAttention
from jaxrl.kernels.paged_cache import KVBlocks, LayerCache
from jaxrl.models.decoder import DecoderOutput, Params
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sampling import SampledToken, SamplingContext, SamplingParams
from jaxrl.rollout.state import EngineState, Sequences


class DecodeInputs(NamedTuple):
    """The inputs that stay the same for as long as an engine's cache lasts."""

    params: Params
    is_stop: Bool[Array, "vocab"]


class PrefillBatch(NamedTuple):
    """The prompts of one prefill call."""

    packs: PackedBatch
    """One for each shard, without completions."""
    places: Int[Array, "shards prompts width"]
    """Where in its pack each token of each prompt is."""
    length: Int[Array, "shards prompts"]
    entry: Int[Array, "shards prompts"]
    """The entry of the prompt pool that each prompt gets; one past the last for padding."""
    arrival: Int[Array, "shards prompts"]
    """How many requests came before each."""
    key: UInt32[Array, "shards prompts 2"]
    key_index: Int[Array, "shards prompts"]
    """Each request's `key` and `index`."""


@dataclasses.dataclass(frozen=True)
class DecodeStep:
    """A model with its sampling settings. Speculative decoding and MemGen are subclasses."""

    inference_model: InferenceModel
    sampling: SamplingParams
    kernel: Kernel = "plain"

    def prefill(self, inputs: DecodeInputs, state: EngineState, prompts: PrefillBatch) -> EngineState:
        """Prefills each prompt once, and samples the first token of all its episodes unless they have a stream."""
        return self._store_prefill(inputs, state, prompts, self._run_prompts(inputs, prompts))

    def __call__(
        self, inputs: DecodeInputs, episodes: Sequences, attention: PagedAttention, caches: list[LayerCache]
    ) -> tuple[Sequences, list[LayerCache]]:
        """Feeds one token to each slot, and samples the next."""
        output = self._forward(inputs, episodes, attention, caches)
        episodes = self._with_routing(episodes, attention, output)
        logits = self._logits(inputs, output.hidden)
        episodes = jax.vmap(self._advance, (None, 0, 0, 0))(inputs, episodes, attention.episode, logits)
        return episodes, output.caches

    def read(
        self, inputs: DecodeInputs, episodes: Sequences, attention: PagedAttention, caches: list[LayerCache]
    ) -> tuple[Sequences, list[LayerCache]]:
        """Feeds each slot a chunk of known tokens, though never the episode's last, and samples nothing."""
        return after_reading(episodes, attention), self._forward(inputs, episodes, attention, caches).caches

    def _forward(
        self, inputs: DecodeInputs, episodes: Sequences, attention: PagedAttention, caches: list[LayerCache]
    ) -> DecoderOutput:
        model = self.inference_model.model
        params = inputs.params
        ids = flat(ids_to_feed(episodes, attention))
        positions = flat(shifted_positions(episodes, attention))
        return model.run(params, model.embed(params, ids), positions, attention, caches, ids=ids)

    def _logits(self, inputs: DecodeInputs, hidden: Array) -> Array:
        return self.inference_model.model.logits(inputs.params, hidden)

    def _run_prompts(self, inputs: DecodeInputs, prompts: PrefillBatch) -> DecoderOutput:
        model = self.inference_model.model
        params = inputs.params
        packs = prompts.packs
        embeddings = model.embed(params, packs.ids)
        attention = packs.attention(self.kernel).replace(prompt_ends=prompts.places.max(2))
        return model.run(
            params, embeddings, packs.positions, attention, ids=packs.ids, vision_features=packs.vision_features
        )

    def _store_prefill(
        self, inputs: DecodeInputs, state: EngineState, prompts: PrefillBatch, output: DecoderOutput
    ) -> EngineState:
        """Writes the prompts' keys, values and states to the prompt pool, and starts their episodes."""
        last_hidden = per_pack(output.hidden, prompts.places.max(2))
        logits = None if state.episodes.stream.size else self._logits(inputs, last_hidden)
        routing = per_pack(_chosen_experts(output), prompts.places) if self.inference_model.records_routing else None

        start_groups = jax.vmap(self._start_groups, (None, 0, 0, 0, 0, None))
        episodes = start_groups(inputs, state.episodes, prompts, logits, routing, state.group_size)
        caches = [
            cache._replace(prompts=_stored(cache.prompts, computed, prompts))
            for cache, computed in zip(state.caches, output.caches, strict=True)
        ]
        return state.replace(episodes=episodes, caches=caches)

    def _start_groups(
        self,
        inputs: DecodeInputs,
        episodes: Sequences,
        prompts: PrefillBatch,
        logits: Float[Array, "prompts vocab"] | None,
        routing: Array | None,
        group_size: int,
    ) -> Sequences:
        """Resets the rows of each new prompt's group, on one shard. With `logits`, samples their first tokens."""

        def by_member(groups: Int[Array, "prompts"]) -> Int[Array, "prompts group"]:
            return groups[:, None] * group_size + jnp.arange(group_size)

        rows = by_member(prompts.entry)
        fold_in_groups = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)))
        keys = fold_in_groups(jax.random.wrap_key_data(prompts.key), by_member(prompts.key_index))
        episodes = jax.tree.map(lambda field: put(field, rows, jnp.zeros((), field.dtype)), episodes)
        episodes = episodes.replace(
            episode_id=put(episodes.episode_id, rows, by_member(prompts.arrival)),
            key=put(episodes.key, rows, jax.random.key_data(keys)),
            limit=put(episodes.limit, rows, jnp.int32(episodes.tokens.shape[1])),
            prompt=put(episodes.prompt, rows, prompts.packs.ids[prompts.places][:, None]),
            prompt_length=put(episodes.prompt_length, rows, prompts.length[:, None]),
        )
        if vision_features := prompts.packs.vision_features:
            next_position = jnp.take(vision_features.coordinates, prompts.places, axis=0).max((1, 2)) + 1
            shift = next_position - prompts.length
            episodes = episodes.replace(shift=put(episodes.shift, rows, shift[:, None]))
        if routing is not None:
            episodes = episodes.replace(
                routing=episodes.routing.at[rows, : routing.shape[1]].set(routing[:, None], mode="drop")
            )
        if logits is None:
            return episodes
        sample_group = jax.vmap(self._sample, (None, None, 0, None))
        sampled = jax.vmap(sample_group, (None, None, 0, 0))(inputs, episodes, rows, logits)
        return episodes.append(rows.ravel(), jax.tree.map(_by_row, sampled), inputs.is_stop)

    def _advance(
        self, inputs: DecodeInputs, episodes: Sequences, rows: Int[Array, "slots"], logits: Float[Array, "slots vocab"]
    ) -> Sequences:
        """Counts the token that each slot was fed as cached, and appends the next, on one shard."""
        episodes = episodes.replace(cached=episodes.cached.at[rows].add(1, mode="drop"))
        sampled = jax.vmap(self._sample, (None, None, 0, 0))(inputs, episodes, rows, logits)
        # An episode that is reading, or recomputing after preemption, has its next token already.
        is_new = episodes.cached[rows] == episodes.known[rows]
        rows = jnp.where(is_new, rows, len(episodes.live))
        if episodes.recent:
            episodes = _with_report(episodes, rows, logits, sampled)
        return episodes.append(rows, sampled, inputs.is_stop)

    def _sample(
        self, inputs: DecodeInputs, episodes: Sequences, row: Array, logits: Float[Array, "vocab"]
    ) -> SampledToken:
        context = SamplingContext(episodes.seen_ids(row), episodes.length[row], inputs.is_stop)
        sampling = _own_sampling(episodes, row) if episodes.sampling else self.sampling
        sampled = sampling.draw(logits, self._key(episodes, row), context)
        return sampling.with_support(sampled, logits, context, self.inference_model.support_width)

    def _key(self, episodes: Sequences, row: Array) -> PRNGKeyArray:
        # Keyed by which token is sampled, not by when or where, so that samples do not depend on slots or mesh.
        token_index = episodes.turn[row] * episodes.tokens.shape[1] + episodes.length[row]
        return jax.random.fold_in(jax.random.wrap_key_data(episodes.key[row]), token_index)

    def _with_routing(self, episodes: Sequences, attention: PagedAttention, output: DecoderOutput) -> Sequences:
        """Records the experts that the new tokens went through, for routing replay."""
        if not self.inference_model.records_routing:
            return episodes
        experts = _chosen_experts(output).reshape(*attention.offset.shape, *self.inference_model.routing_shape)
        places = attention.episode[..., None], positions_of(attention)
        return episodes.replace(routing=jax.vmap(put)(episodes.routing, places, experts))


def _stored(pool: Any, computed: Any, prompts: PrefillBatch) -> Any:
    """Returns one layer's prompt pool, with what the layer has `computed` for the new prompts."""

    def with_entries(old: Array, new: Float[Array, "shards heads prompts _ _"]) -> Array:
        over_heads = jax.vmap(put, (0, None, 0))
        return jax.vmap(over_heads)(old, prompts.entry, new.astype(old.dtype))

    def by_prompt(old: Array, packed: Float[Array, "shards tokens heads dim"]) -> Array:
        """Takes each prompt's tokens from its pack, or the last ones if the pool is too narrow for all."""
        _, heads, _, width, _ = old.shape
        depths = jnp.maximum(prompts.length - width, 0)[..., None] + jnp.arange(width)
        places = jnp.take_along_axis(prompts.places, depths, axis=2)
        return per_pack(repeat_heads(packed, heads), places).transpose(0, 3, 1, 2, 4)

    if not pool:
        return pool
    if isinstance(pool, KVBlocks):
        computed = KVBlocks(*map(by_prompt, pool, computed))
    return jax.tree.map(with_entries, pool, computed)


def _own_sampling(episodes: Sequences, row: Array) -> SamplingParams:
    """Returns a row's settings. An idle slot gets the defaults, which cost least."""

    def of_row(values: Array, default: float) -> Array:
        return values.at[row].get(mode="fill", fill_value=default)

    return jax.tree.map(of_row, episodes.sampling, SamplingParams())


def _with_report(
    episodes: Sequences, rows: Int[Array, "slots"], logits: Float[Array, "slots vocab"], sampled: SampledToken
) -> Sequences:
    """Records in `recent` the tokens that are about to be appended, and their likeliest alternatives."""

    def alternatives(row: Array, logits: Array) -> tuple[Array, Array]:
        is_wanted = episodes.top_count.at[row].get(mode="fill", fill_value=0) > 0
        return _own_sampling(episodes, row).likeliest(logits, is_wanted)

    top_ids, top_log_probs = jax.vmap(alternatives)(rows, logits)
    report = {"ids": sampled.token, "log_probs": sampled.log_prob, "top_ids": top_ids, "top_log_probs": top_log_probs}
    places = rows, episodes.length[rows] % episodes.recent["ids"].shape[1]
    return episodes.replace(recent={name: put(episodes.recent[name], places, report[name]) for name in report})


def after_reading(episodes: Sequences, attention: PagedAttention) -> Sequences:
    """Counts the chunk that each slot has read as cached. An episode's last token is left for a decode step."""
    cached = jnp.minimum(attention.offset[..., -1] + 1, per_pack(episodes.known, attention.episode) - 1)
    return episodes.replace(cached=jax.vmap(put)(episodes.cached, attention.episode, cached))


def positions_of(attention: PagedAttention) -> Int[Array, "shards slots new"]:
    """Returns each new token's index in its whole sequence, prompt included."""
    return per_pack(flat(attention.prompt_length), attention.episode)[..., None] + attention.offset


def shifted_positions(episodes: Sequences, attention: PagedAttention) -> Int[Array, "shards slots new"]:
    """Returns each new token's rotary position, which lags behind its index after an image."""
    return positions_of(attention) + per_pack(episodes.shift, attention.episode)[..., None]


def ids_to_feed(episodes: Sequences, attention: PagedAttention) -> Int[Array, "shards slots new"]:
    def on_shard(fed: Array, rows: Array, offsets: Array) -> Array:
        return fed[rows[:, None], offsets]

    return jax.vmap(on_shard)(episodes.fed, attention.episode, attention.offset)


def flat(array: Array) -> Array:
    """Reshapes `[shards, slots, new]` to the `[shards, tokens]` that a model takes."""
    return jax.lax.collapse(array, 1, 3)


def _by_row(array: Array) -> Array:
    """Reshapes `[prompts, group]` to `[rows]`."""
    return jax.lax.collapse(array, 0, 2)


def _chosen_experts(output: DecoderOutput) -> Int[Array, "shards tokens mixtures k"]:
    return jnp.stack([routing.chosen for routing in output.routings], axis=2).astype(jnp.int16)


def put(array: Array, index: Array | tuple[Array, Array], values: Array) -> Array:
    """Returns `array` with `values` at `index`. Writes out of range, such as those of idle slots, are dropped."""
    return array.at[index].set(values, mode="drop")
