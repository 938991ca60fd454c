"""What the model does under the decode loop: start episodes from their prompts, and advance them by a token."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl.data.packing import Packs, per_pack
from jaxrl.kernels.attention import Kernel, repeat_heads
from jaxrl.kernels.paged_attention import LayerCache, PagedAttention, Pool
from jaxrl.models.decoder import Output, Params
from jaxrl.rollout.sampling import Context, Draw, Sampling
from jaxrl.rollout.served import Served
from jaxrl.rollout.state import Episodes, SamplerState


class Inputs(NamedTuple):
    """What stays the same throughout a rollout."""

    params: Params
    key: PRNGKeyArray
    stops: Bool[Array, "vocab"]


class NewPrompts(NamedTuple):
    packs: Packs
    """One for each shard, without completions."""
    places: Int[Array, "shards prompts width"]
    """Where in its pack each token of each prompt is."""
    length: Int[Array, "shards prompts"]
    entry: Int[Array, "shards prompts"]
    """Where in the prompt pool each goes; one past the last for filler."""
    number: Int[Array, "shards prompts"]
    """Its place in the whole rollout."""


@dataclasses.dataclass(frozen=True)
class PlainStep:
    """Feeds one token to each slot and draws the next."""

    served: Served
    sampling: Sampling
    kernel: Kernel = "plain"

    def start(self, inputs: Inputs, state: SamplerState, prompts: NewPrompts) -> SamplerState:
        """Computes each prompt once, and draws the first token of all its episodes unless they have a stream."""
        return self._open(inputs, state, prompts, self._read_prompts(inputs, prompts))

    def __call__(
        self, inputs: Inputs, episodes: Episodes, attention: PagedAttention, caches: list[LayerCache]
    ) -> tuple[Episodes, list[LayerCache]]:
        output = self._feed(inputs, episodes, attention, caches)
        episodes, logits = self._with_routing(episodes, attention, output), self._logits(inputs, output.hidden)
        return jax.vmap(self._advance, (None, 0, 0, 0))(inputs, episodes, attention.episode, logits), output.caches

    def read(
        self, inputs: Inputs, episodes: Episodes, attention: PagedAttention, caches: list[LayerCache]
    ) -> tuple[Episodes, list[LayerCache]]:
        """Feeds each slot several tokens that are known, though never the last of them, and draws nothing."""
        return after_reading(episodes, attention), self._feed(inputs, episodes, attention, caches).caches

    def _feed(self, inputs: Inputs, episodes: Episodes, attention: PagedAttention, caches: list[LayerCache]) -> Output:
        model, params = self.served.model, inputs.params
        embeddings = model.embed(params, flat(ids_to_feed(episodes, attention)))
        return model.run(params, embeddings, flat(shifted_positions(episodes, attention)), attention, caches)

    def _logits(self, inputs: Inputs, hidden: Array) -> Array:
        return self.served.model.logits(inputs.params, hidden)

    def _read_prompts(self, inputs: Inputs, prompts: NewPrompts) -> Output:
        model, params, packs = self.served.model, inputs.params, prompts.packs
        embeddings, attention = model.embed(params, packs.ids), packs.attention(self.kernel)
        return model.run(params, embeddings, packs.positions, attention, sight=packs.sight)

    def _open(self, inputs: Inputs, state: SamplerState, prompts: NewPrompts, output: Output) -> SamplerState:
        last = per_pack(output.hidden, prompts.places.max(2))
        logits = None if state.episodes.stream.size else self._logits(inputs, last)
        routing = per_pack(_choices(output), prompts.places) if self.served.records_routing else None

        def store(pool: Array, new: Array) -> Array:
            def one_head(pool: Array, new: Float[Array, "tokens dim"], entry: Array, places: Array) -> Array:
                return put(pool, entry, new[places].astype(pool.dtype))

            over_heads = jax.vmap(one_head, (0, 1, None, None))
            return jax.vmap(over_heads)(pool, repeat_heads(new, pool.shape[1]), prompts.entry, prompts.places)

        open_groups = jax.vmap(self._open_groups, (None, 0, 0, 0, 0, None))
        return state.replace(
            episodes=open_groups(inputs, state.episodes, prompts, logits, routing, state.group_size),
            caches=[
                LayerCache(Pool(*map(store, cache.prompts, new)), cache.pages)
                for cache, new in zip(state.caches, output.caches, strict=True)
            ],
        )

    def _open_groups(
        self,
        inputs: Inputs,
        episodes: Episodes,
        prompts: NewPrompts,
        logits: Float[Array, "prompts vocab"] | None,
        routing: Array | None,
        size: int,
    ) -> Episodes:
        rows, numbers = (first[:, None] * size + jnp.arange(size) for first in (prompts.entry, prompts.number))
        episodes = jax.tree.map(lambda field: put(field, rows, jnp.zeros((), field.dtype)), episodes)
        episodes = episodes.replace(
            number=put(episodes.number, rows, numbers),
            prompt=put(episodes.prompt, rows, prompts.packs.ids[prompts.places][:, None]),
            prompt_length=put(episodes.prompt_length, rows, prompts.length[:, None]),
        )
        if sight := prompts.packs.sight:
            shift = jnp.take(sight.coordinates, prompts.places, axis=0).max((1, 2)) + 1 - prompts.length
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
        self, inputs: Inputs, episodes: Episodes, rows: Int[Array, "slots"], logits: Float[Array, "slots vocab"]
    ) -> Episodes:
        episodes = episodes.replace(cached=episodes.cached.at[rows].add(1, mode="drop"))
        draws = jax.vmap(self._draw, (None, None, 0, 0))(inputs, episodes, rows, logits)
        # An episode that is reading or catching up has its next token already.
        is_new = episodes.cached[rows] == episodes.known[rows]
        return episodes.append(jnp.where(is_new, rows, len(episodes.live)), draws, inputs.stops)

    def _draw(self, inputs: Inputs, episodes: Episodes, row: Array, logits: Float[Array, "vocab"]) -> Draw:
        context = Context(episodes.seen(row), episodes.length[row], inputs.stops)
        return self.sampling.draw(logits, self._key(inputs, episodes, row), context)

    def _key(self, inputs: Inputs, episodes: Episodes, row: Array) -> PRNGKeyArray:
        # Keyed by what is drawn, not by when or where, so that samples do not depend on slots or mesh.
        place = episodes.turn[row] * episodes.tokens.shape[1] + episodes.length[row]
        return jax.random.fold_in(jax.random.fold_in(inputs.key, episodes.number[row]), place)

    def _with_routing(self, episodes: Episodes, attention: PagedAttention, output: Output) -> Episodes:
        if not self.served.records_routing:
            return episodes
        choices = _choices(output).reshape(*attention.offset.shape, *self.served.routing_shape)
        places = attention.episode[..., None], positions_of(attention)
        return episodes.replace(routing=jax.vmap(put)(episodes.routing, places, choices))


def after_reading(episodes: Episodes, attention: PagedAttention) -> Episodes:
    cached = jnp.minimum(attention.offset[..., -1] + 1, per_pack(episodes.known, attention.episode) - 1)
    return episodes.replace(cached=jax.vmap(put)(episodes.cached, attention.episode, cached))


def positions_of(attention: PagedAttention) -> Int[Array, "shards slots new"]:
    return per_pack(flat(attention.prompt_length), attention.episode)[..., None] + attention.offset


def shifted_positions(episodes: Episodes, attention: PagedAttention) -> Int[Array, "shards slots new"]:
    return positions_of(attention) + per_pack(episodes.shift, attention.episode)[..., None]


def ids_to_feed(episodes: Episodes, attention: PagedAttention) -> Int[Array, "shards slots new"]:
    return jax.vmap(lambda fed, rows, at: fed[rows[:, None], at])(episodes.fed, attention.episode, attention.offset)


def flat(array: Array) -> Array:
    """From `[shards, slots, new]` to the `[shards, tokens]` that a model takes."""
    return jax.lax.collapse(array, 1, 3)


def _choices(output: Output) -> Int[Array, "shards tokens mixtures k"]:
    return jnp.stack([routing.chosen for routing in output.routings], axis=2).astype(jnp.int16)


def put(array: Array, index: Array | tuple[Array, Array], values: Array) -> Array:
    return array.at[index].set(values, mode="drop")
