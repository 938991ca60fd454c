"""What the model does under the decode loop: start episodes from their prompts, and advance them by a token."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl.data.packing import PackedBatch, per_pack
from jaxrl.kernels.attention import Kernel, repeat_heads
from jaxrl.kernels.paged_attention import KVBlocks, KVCache, PagedAttention
from jaxrl.models.decoder import DecoderOutput, Params
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sampling import SampledToken, SamplingContext, SamplingParams
from jaxrl.rollout.state import EngineState, Sequences


class DecodeInputs(NamedTuple):
    """What stays the same throughout a rollout."""

    params: Params
    key: PRNGKeyArray
    stops: Bool[Array, "vocab"]


class PrefillBatch(NamedTuple):
    packs: PackedBatch
    """One for each shard, without completions."""
    places: Int[Array, "shards prompts width"]
    """Where in its pack each token of each prompt is."""
    length: Int[Array, "shards prompts"]
    entry: Int[Array, "shards prompts"]
    """Where in the prompt pool each goes; one past the last for filler."""
    number: Int[Array, "shards prompts"]
    """Its place in the whole rollout."""


@dataclasses.dataclass(frozen=True)
class DecodeStep:
    """Feeds one token to each slot and draws the next."""

    inference_model: InferenceModel
    sampling: SamplingParams
    kernel: Kernel = "plain"

    def start(self, inputs: DecodeInputs, state: EngineState, prompts: PrefillBatch) -> EngineState:
        """Computes each prompt once, and draws the first token of all its episodes unless they have a stream."""
        return self._open(inputs, state, prompts, self._read_prompts(inputs, prompts))

    def __call__(
        self, inputs: DecodeInputs, episodes: Sequences, attention: PagedAttention, caches: list[KVCache]
    ) -> tuple[Sequences, list[KVCache]]:
        output = self._feed(inputs, episodes, attention, caches)
        episodes = self._with_routing(episodes, attention, output)
        logits = self._logits(inputs, output.hidden)
        return jax.vmap(self._advance, (None, 0, 0, 0))(inputs, episodes, attention.episode, logits), output.caches

    def read(
        self, inputs: DecodeInputs, episodes: Sequences, attention: PagedAttention, caches: list[KVCache]
    ) -> tuple[Sequences, list[KVCache]]:
        """Feeds each slot several tokens that are known, though never the last of them, and draws nothing."""
        return after_reading(episodes, attention), self._feed(inputs, episodes, attention, caches).caches

    def _feed(
        self, inputs: DecodeInputs, episodes: Sequences, attention: PagedAttention, caches: list[KVCache]
    ) -> DecoderOutput:
        model = self.inference_model.model
        params = inputs.params
        embeddings = model.embed(params, flat(ids_to_feed(episodes, attention)))
        return model.run(params, embeddings, flat(shifted_positions(episodes, attention)), attention, caches)

    def _logits(self, inputs: DecodeInputs, hidden: Array) -> Array:
        return self.inference_model.model.logits(inputs.params, hidden)

    def _read_prompts(self, inputs: DecodeInputs, prompts: PrefillBatch) -> DecoderOutput:
        model = self.inference_model.model
        params = inputs.params
        packs = prompts.packs
        embeddings = model.embed(params, packs.ids)
        attention = packs.attention(self.kernel)
        return model.run(params, embeddings, packs.positions, attention, vision_features=packs.vision_features)

    def _open(
        self, inputs: DecodeInputs, state: EngineState, prompts: PrefillBatch, output: DecoderOutput
    ) -> EngineState:
        last = per_pack(output.hidden, prompts.places.max(2))
        logits = None if state.episodes.stream.size else self._logits(inputs, last)
        routing = per_pack(_choices(output), prompts.places) if self.inference_model.records_routing else None

        def store(pool: Array, new: Array) -> Array:
            def one_head(pool: Array, new: Float[Array, "tokens dim"], entry: Array, places: Array) -> Array:
                return put(pool, entry, new[places].astype(pool.dtype))

            over_heads = jax.vmap(one_head, (0, 1, None, None))
            return jax.vmap(over_heads)(pool, repeat_heads(new, pool.shape[1]), prompts.entry, prompts.places)

        open_groups = jax.vmap(self._open_groups, (None, 0, 0, 0, 0, None))
        return state.replace(
            episodes=open_groups(inputs, state.episodes, prompts, logits, routing, state.group_size),
            caches=[
                KVCache(KVBlocks(*map(store, cache.prompts, new)), cache.pages)
                for cache, new in zip(state.caches, output.caches, strict=True)
            ],
        )

    def _open_groups(
        self,
        inputs: DecodeInputs,
        episodes: Sequences,
        prompts: PrefillBatch,
        logits: Float[Array, "prompts vocab"] | None,
        routing: Array | None,
        size: int,
    ) -> Sequences:
        rows, numbers = (first[:, None] * size + jnp.arange(size) for first in (prompts.entry, prompts.number))
        episodes = jax.tree.map(lambda field: put(field, rows, jnp.zeros((), field.dtype)), episodes)
        episodes = episodes.replace(
            number=put(episodes.number, rows, numbers),
            prompt=put(episodes.prompt, rows, prompts.packs.ids[prompts.places][:, None]),
            prompt_length=put(episodes.prompt_length, rows, prompts.length[:, None]),
        )
        if vision_features := prompts.packs.vision_features:
            shift = jnp.take(vision_features.coordinates, prompts.places, axis=0).max((1, 2)) + 1 - prompts.length
            episodes = episodes.replace(shift=put(episodes.shift, rows, shift[:, None]))
        if routing is not None:
            episodes = episodes.replace(
                routing=episodes.routing.at[rows, : routing.shape[1]].set(routing[:, None], mode="drop")
            )
        if logits is None:
            return episodes
        draw_group = jax.vmap(self._draw, (None, None, 0, None))
        draws = jax.vmap(draw_group, (None, None, 0, 0))(inputs, episodes, rows, logits)
        return episodes.append(rows.ravel(), jax.tree.map(jnp.ravel, draws), inputs.stops)

    def _advance(
        self, inputs: DecodeInputs, episodes: Sequences, rows: Int[Array, "slots"], logits: Float[Array, "slots vocab"]
    ) -> Sequences:
        episodes = episodes.replace(cached=episodes.cached.at[rows].add(1, mode="drop"))
        draws = jax.vmap(self._draw, (None, None, 0, 0))(inputs, episodes, rows, logits)
        # An episode that is reading or catching up has its next token already.
        is_new = episodes.cached[rows] == episodes.known[rows]
        return episodes.append(jnp.where(is_new, rows, len(episodes.live)), draws, inputs.stops)

    def _draw(
        self, inputs: DecodeInputs, episodes: Sequences, row: Array, logits: Float[Array, "vocab"]
    ) -> SampledToken:
        context = SamplingContext(episodes.seen(row), episodes.length[row], inputs.stops)
        return self.sampling.draw(logits, self._key(inputs, episodes, row), context)

    def _key(self, inputs: DecodeInputs, episodes: Sequences, row: Array) -> PRNGKeyArray:
        # Keyed by what is drawn, not by when or where, so that samples do not depend on slots or mesh.
        place = episodes.turn[row] * episodes.tokens.shape[1] + episodes.length[row]
        return jax.random.fold_in(jax.random.fold_in(inputs.key, episodes.number[row]), place)

    def _with_routing(self, episodes: Sequences, attention: PagedAttention, output: DecoderOutput) -> Sequences:
        if not self.inference_model.records_routing:
            return episodes
        choices = _choices(output).reshape(*attention.offset.shape, *self.inference_model.routing_shape)
        places = attention.episode[..., None], positions_of(attention)
        return episodes.replace(routing=jax.vmap(put)(episodes.routing, places, choices))


def after_reading(episodes: Sequences, attention: PagedAttention) -> Sequences:
    cached = jnp.minimum(attention.offset[..., -1] + 1, per_pack(episodes.known, attention.episode) - 1)
    return episodes.replace(cached=jax.vmap(put)(episodes.cached, attention.episode, cached))


def positions_of(attention: PagedAttention) -> Int[Array, "shards slots new"]:
    return per_pack(flat(attention.prompt_length), attention.episode)[..., None] + attention.offset


def shifted_positions(episodes: Sequences, attention: PagedAttention) -> Int[Array, "shards slots new"]:
    return positions_of(attention) + per_pack(episodes.shift, attention.episode)[..., None]


def ids_to_feed(episodes: Sequences, attention: PagedAttention) -> Int[Array, "shards slots new"]:
    return jax.vmap(lambda fed, rows, at: fed[rows[:, None], at])(episodes.fed, attention.episode, attention.offset)


def flat(array: Array) -> Array:
    """From `[shards, slots, new]` to the `[shards, tokens]` that a model takes."""
    return jax.lax.collapse(array, 1, 3)


def _choices(output: DecoderOutput) -> Int[Array, "shards tokens mixtures k"]:
    return jnp.stack([routing.chosen for routing in output.routings], axis=2).astype(jnp.int16)


def put(array: Array, index: Array | tuple[Array, Array], values: Array) -> Array:
    return array.at[index].set(values, mode="drop")
