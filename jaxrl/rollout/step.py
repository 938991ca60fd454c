"""What the model does under the decode loop: start episodes from their prompts, and advance them by a token."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl.data.packing import Packs, per_pack
from jaxrl.kernels.attention import Kernel
from jaxrl.kernels.paged_attention import LayerCache, PagedAttention, Pool, repeat_heads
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

    @property
    def tokens_per_slot(self) -> int:
        return self.served.draft_tokens + 1

    def start(self, inputs: Inputs, state: SamplerState, prompts: NewPrompts) -> SamplerState:
        """Computes each prompt once, and draws the first token of all its episodes."""
        return self._open(inputs, state, prompts, self._read_prompts(inputs, prompts))

    def __call__(
        self, inputs: Inputs, episodes: Episodes, attention: PagedAttention, caches: list[LayerCache]
    ) -> tuple[Episodes, list[LayerCache]]:
        model, params, rows = self.served.model, inputs.params, attention.episode
        ids = jax.vmap(lambda tokens, rows, offset: tokens[rows, offset])(
            episodes.tokens, rows, attention.offset[..., 0]
        )
        positions = positions_of(attention)[..., 0] + per_pack(episodes.shift, rows)
        output = model.run(params, model.embed(params, ids), positions, attention, caches)
        episodes, logits = self._with_routing(episodes, attention, output), model.logits(params, output.hidden)
        return jax.vmap(self._advance, (None, 0, 0, 0))(inputs, episodes, rows, logits), output.caches

    def _read_prompts(self, inputs: Inputs, prompts: NewPrompts) -> Output:
        model, params, packs = self.served.model, inputs.params, prompts.packs
        embeddings, attention = model.embed(params, packs.ids), packs.attention(self.kernel)
        return model.run(params, embeddings, packs.positions, attention, sight=packs.sight)

    def _open(self, inputs: Inputs, state: SamplerState, prompts: NewPrompts, output: Output) -> SamplerState:
        logits = self.served.model.logits(inputs.params, per_pack(output.hidden, prompts.places.max(2)))
        routing = per_pack(_choices(output), prompts.places) if self.served.records_routing else None

        def store(pool: Array, new: Array) -> Array:
            def one_head(pool: Array, new: Float[Array, "tokens dim"], entry: Array, places: Array) -> Array:
                return put(pool, entry, new[places])

            over_heads = jax.vmap(one_head, (0, 1, None, None))
            return jax.vmap(over_heads)(pool, repeat_heads(new, pool.shape[1]), prompts.entry, prompts.places)

        open_groups = jax.vmap(self._open_groups, (None, 0, 0, 0, 0, None))
        group_size = state.episodes.live.shape[1] // state.prompt_length.shape[1]
        return state.replace(
            episodes=open_groups(inputs, state.episodes, prompts, logits, routing, group_size),
            prompt_length=jax.vmap(put)(state.prompt_length, prompts.entry, prompts.length),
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
        logits: Float[Array, "prompts vocab"],
        routing: Array | None,
        size: int,
    ) -> Episodes:
        rows, numbers = (first[:, None] * size + jnp.arange(size) for first in (prompts.entry, prompts.number))
        is_filler = jnp.arange(prompts.places.shape[1]) >= prompts.length[:, None]
        ids = prompts.packs.ids[jnp.where(is_filler, prompts.places[:, :1], prompts.places)]
        episodes = jax.tree.map(lambda field: put(field, rows, jnp.zeros((), field.dtype)), episodes)
        episodes = episodes.replace(
            number=put(episodes.number, rows, numbers), prompt=put(episodes.prompt, rows, ids[:, None])
        )
        if sight := prompts.packs.sight:
            shift = jnp.take(sight.coordinates, prompts.places, axis=0).max((1, 2)) + 1 - prompts.length
            episodes = episodes.replace(shift=put(episodes.shift, rows, shift[:, None]))
        if routing is not None:
            episodes = episodes.replace(
                routing=episodes.routing.at[rows, : routing.shape[1]].set(routing[:, None], mode="drop")
            )
        draw_group = jax.vmap(self._draw, (None, None, 0, None))
        draws = jax.vmap(draw_group, (None, None, 0, 0))(inputs, episodes, rows, logits)
        return episodes.append(rows.ravel(), jax.tree.map(jnp.ravel, draws), inputs.stops)

    def _advance(
        self, inputs: Inputs, episodes: Episodes, rows: Int[Array, "slots"], logits: Float[Array, "slots vocab"]
    ) -> Episodes:
        episodes = episodes.replace(cached=episodes.cached.at[rows].add(1, mode="drop"))
        draws = jax.vmap(self._draw, (None, None, 0, 0))(inputs, episodes, rows, logits)
        # An episode that is catching up has its next token already.
        is_new = episodes.cached[rows] == episodes.length[rows]
        return episodes.append(jnp.where(is_new, rows, len(episodes.live)), draws, inputs.stops)

    def _draw(self, inputs: Inputs, episodes: Episodes, row: Array, logits: Float[Array, "vocab"]) -> Draw:
        context = Context(episodes.seen(row), episodes.length[row], inputs.stops)
        return self.sampling.draw(logits, self._key(inputs, episodes, row), context)

    def _key(self, inputs: Inputs, episodes: Episodes, row: Array) -> PRNGKeyArray:
        # Keyed by what is drawn, not by when or where, so that samples do not depend on slots or mesh.
        return jax.random.fold_in(jax.random.fold_in(inputs.key, episodes.number[row]), episodes.length[row])

    def _with_routing(self, episodes: Episodes, attention: PagedAttention, output: Output) -> Episodes:
        if not self.served.records_routing:
            return episodes
        choices = _choices(output).reshape(*attention.offset.shape, *self.served.routing_shape)
        places = attention.episode[..., None], positions_of(attention)
        return episodes.replace(routing=jax.vmap(put)(episodes.routing, places, choices))


def positions_of(attention: PagedAttention) -> Int[Array, "shards slots new"]:
    prompt = attention.episode // attention.episode_slot.shape[2]
    return per_pack(attention.prompt_length, prompt)[..., None] + attention.offset


def _choices(output: Output) -> Int[Array, "shards tokens mixtures k"]:
    return jnp.stack([routing.chosen for routing in output.routings], axis=2).astype(jnp.int16)


def put(array: Array, index: Array | tuple[Array, Array], values: Array) -> Array:
    return array.at[index].set(values, mode="drop")
