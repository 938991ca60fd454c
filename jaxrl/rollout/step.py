"""What the model does under the decode loop: start episodes from their prompts, and advance them by a token."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxrl.data.packing import Packs
from jaxrl.kernels.attention import Kernel
from jaxrl.kernels.paged_attention import LayerCache, PagedAttention, Pool, repeat_heads
from jaxrl.models.decoder import Decoder, Params
from jaxrl.rollout.sampling import Context, Draw, Sampling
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

    model: Decoder
    sampling: Sampling
    kernel: Kernel = "plain"
    tokens_per_slot: ClassVar[int] = 1

    def start(self, inputs: Inputs, state: SamplerState, prompts: NewPrompts) -> SamplerState:
        """Computes each prompt once, and draws the first token of all its episodes."""
        model, params, packs = self.model, inputs.params, prompts.packs
        computed: Any
        hidden, computed = model.apply(
            {"params": params}, model.embed(params, packs.ids), packs.positions, packs.attention(self.kernel)
        )
        last = jnp.take_along_axis(hidden, prompts.places.max(2, keepdims=True), axis=1)

        def store(pool: Array, new: Array) -> Array:
            def one_head(pool: Array, new: Float[Array, "tokens dim"], entry: Array, places: Array) -> Array:
                return _put(pool, entry, new[places])

            over_heads = jax.vmap(one_head, (0, 1, None, None))
            return jax.vmap(over_heads)(pool, repeat_heads(new, pool.shape[1]), prompts.entry, prompts.places)

        open_groups = jax.vmap(self._open_groups, (None, 0, 0, 0, None))
        group_size = state.episodes.live.shape[1] // state.prompt_length.shape[1]
        return state.replace(
            episodes=open_groups(inputs, state.episodes, prompts, model.logits(params, last), group_size),
            prompt_length=jax.vmap(_put)(state.prompt_length, prompts.entry, prompts.length),
            caches=[
                LayerCache(Pool(*map(store, cache.prompts, new)), cache.pages)
                for cache, new in zip(state.caches, computed, strict=True)
            ],
        )

    def __call__(
        self, inputs: Inputs, episodes: Episodes, attention: PagedAttention, caches: list[LayerCache]
    ) -> tuple[Episodes, list[LayerCache]]:
        model, params = self.model, inputs.params
        rows, offset = attention.episode, attention.offset[..., 0]
        ids = jax.vmap(lambda tokens, rows, offset: tokens[rows, offset])(episodes.tokens, rows, offset)
        prompt = rows // attention.episode_slot.shape[2]
        positions = jnp.take_along_axis(attention.prompt_length, prompt, axis=1, mode="clip") + offset
        written: Any
        hidden, written = model.apply({"params": params}, model.embed(params, ids), positions, attention, caches)
        return jax.vmap(self._advance, (None, 0, 0, 0))(inputs, episodes, rows, model.logits(params, hidden)), written

    def _open_groups(
        self, inputs: Inputs, episodes: Episodes, prompts: NewPrompts, logits: Float[Array, "prompts vocab"], size: int
    ) -> Episodes:
        rows, numbers = (first[:, None] * size + jnp.arange(size) for first in (prompts.entry, prompts.number))
        is_filler = jnp.arange(prompts.places.shape[1]) >= prompts.length[:, None]
        ids = prompts.packs.ids[jnp.where(is_filler, prompts.places[:, :1], prompts.places)]
        episodes = jax.tree.map(lambda field: _put(field, rows, jnp.zeros((), field.dtype)), episodes)
        episodes = episodes.replace(
            number=_put(episodes.number, rows, numbers), prompt=_put(episodes.prompt, rows, ids[:, None])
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
        place = episodes.length[row]
        # Keyed by what is drawn, not by when or where, so that samples do not depend on slots or mesh.
        key = jax.random.fold_in(jax.random.fold_in(inputs.key, episodes.number[row]), place)
        return self.sampling.draw(logits, key, Context(episodes.seen(row), place, inputs.stops))


def _put(array: Array, index: Array, values: Array) -> Array:
    return array.at[index].set(values, mode="drop")
