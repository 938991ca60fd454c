"""Decodes with insertions of latents, as a step of the engine's loop.

A latent joins the episode's stream under a negative id, and is then fed like any known token, so no row waits for
another. The weaver's and the trigger's caches follow the reasoner's, on the same pages.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl.data.packing import per_pack
from jaxrl.kernels.paged_attention import PagedAttention
from jaxrl.kernels.paged_cache import KVBlocks, LayerCache
from jaxrl.memgen.model import FIRST_LATENT, MemoryModel
from jaxrl.models.decoder import DecoderOutput
from jaxrl.models.spec import LayerSpec
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.decode_step import (
    DecodeInputs,
    DecodeStep,
    PrefillBatch,
    flat,
    ids_to_feed,
    positions_of,
    put,
    shifted_positions,
)
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.rollout.state import Sequences

# What is recorded of the choice before each token. The flags are logged under these names.
_CHOICES = {"decisions": bool, "insertions": bool, "log_probs": jnp.float32, "entropy": jnp.float32}


@dataclasses.dataclass(frozen=True)
class MemoryInferenceModel(InferenceModel):
    """The reasoner as the engine runs it, with KV caches for the weaver and the trigger too."""

    model: MemoryModel

    @property
    def cached_layers(self) -> tuple[LayerSpec, ...]:
        return sum((part.spec.layers for part in self.model.memory.parts.values()), self.model.spec.layers)

    @property
    def tokens_per_slot(self) -> int:
        """One token and a block of queries, which go where their latents will, and are overwritten by them."""
        return 1 + self.model.memory.block

    def stream_width(self, config: RolloutConfig, longest_context: int) -> int:
        return longest_context + config.max_new_tokens + self.model.memory.shape.most_latents + self.tokens_per_slot

    def extra_fields(self, array: Callable[..., Any], actions: int) -> dict[str, Any]:
        model = self.model
        memory = self.model.memory
        return {
            "latents": array(1 + memory.shape.max_insertions, memory.block, model.spec.hidden_size, dtype=model.dtype),
            "choices": {name: array(actions, dtype=dtype) for name, dtype in _CHOICES.items()},
        }


class _Choice(NamedTuple):
    """Whether each slot inserts latents before its next token."""

    is_due: Bool[Array, "*slots"]
    """Whether the token just fed is the episode's last, so that a choice is to be recorded."""
    block: Int[Array, "*slots"]
    """Which insertion of the turn this would be; 0 comes before the reply."""
    record: dict[str, Array]


@dataclasses.dataclass(frozen=True)
class MemoryStep(DecodeStep):
    """A decode step that may insert a block of latents in place of sampling a token."""

    inference_model: MemoryInferenceModel
    decision_temperature: float = 0.0

    def __call__(
        self, inputs: DecodeInputs, episodes: Sequences, attention: PagedAttention, caches: list[LayerCache]
    ) -> tuple[Sequences, list[LayerCache]]:
        rows = attention.episode
        token_offset, query_offsets = jnp.split(attention.offset, [1], axis=2)
        token_attention = attention.replace(offset=token_offset)
        query_attention = attention.replace(offset=query_offsets)
        output, decision_logits = self._forward_all(inputs, episodes, token_attention, caches)
        choose = jax.vmap(jax.vmap(self._choose, (None, None, 0, 0)), (None, 0, 0, 0))
        choice = choose(inputs, episodes, rows, decision_logits)
        episodes = jax.vmap(self._record)(episodes, rows, choice)
        episodes, caches = self._weave(inputs, episodes, query_attention, output.caches, choice)
        # An episode that inserts now has more to feed, and so samples nothing.
        logits = self._logits(inputs, output.hidden)
        return jax.vmap(self._advance, (None, 0, 0, 0))(inputs, episodes, rows, logits), caches

    def _run_prompts(self, inputs: DecodeInputs, prompts: PrefillBatch) -> DecoderOutput:
        model = self.inference_model.model
        packs = prompts.packs
        output = super()._run_prompts(inputs, prompts)
        params = inputs.params
        attention = packs.attention(self.kernel)
        projected = model.affine(params["weaver"]["project_in"], model.fed(params, packs.ids, packs.vision_features))
        caches = output.caches + model.run_weaver(params, projected, packs.positions, attention).caches
        if model.memory.trigger:
            caches = caches + model.run_trigger(params, packs.ids, packs.positions, attention).caches
        return output._replace(caches=caches)

    def _forward(
        self, inputs: DecodeInputs, episodes: Sequences, attention: PagedAttention, caches: list[LayerCache]
    ) -> DecoderOutput:
        return self._forward_all(inputs, episodes, attention, caches)[0]

    def _forward_all(
        self, inputs: DecodeInputs, episodes: Sequences, attention: PagedAttention, caches: list[LayerCache]
    ) -> tuple[DecoderOutput, Float[Array, "shards tokens 2"]]:
        """Runs the reasoner, and the weaver and the trigger if needed. Also returns the trigger's logits."""
        model = self.inference_model.model
        params = inputs.params
        ids = ids_to_feed(episodes, attention)

        def latents_on_shard(blocks: Array, rows: Array, places: Array) -> Array:
            return jax.lax.collapse(blocks, 1, 3)[rows[:, None], places]

        latents = jax.vmap(latents_on_shard)(episodes.latents, attention.episode, jnp.maximum(FIRST_LATENT - ids, 0))
        fed = jnp.where(flat(ids)[..., None] < 0, flat(latents), model.fed(params, flat(ids)))
        reasoner_caches = caches[: len(model.spec.layers)]
        submodel_caches = caches[len(model.spec.layers) :]
        output = model.run(params, fed, flat(shifted_positions(episodes, attention)), attention, reasoner_caches)
        undecided = jnp.zeros((*fed.shape[:2], 2))
        weaver_layers = len(model.memory.weaver.spec.layers)

        def run_submodels(caches: list[LayerCache]) -> tuple[Array, list[LayerCache]]:
            weaver_caches = caches[:weaver_layers]
            trigger_caches = caches[weaver_layers:]
            projected = model.affine(params["weaver"]["project_in"], fed)
            woven = model.run_weaver(params, projected, flat(positions_of(attention)), attention, weaver_caches)
            if not model.memory.trigger:
                return undecided, woven.caches
            tokens = jnp.maximum(flat(ids), 0)
            trigger_attention = _without_latents(episodes, attention, ids)
            positions = flat(positions_of(trigger_attention))
            decided = model.run_trigger(params, tokens, positions, trigger_attention, trigger_caches)
            return decided.hidden, woven.caches + decided.caches

        is_needed = jax.vmap(self._may_weave_again)(episodes, attention.episode).any()
        logits, submodel_caches = _only_if(is_needed, run_submodels, undecided, submodel_caches)
        return output._replace(caches=output.caches + submodel_caches), logits

    def _may_weave_again(self, episodes: Sequences, rows: Int[Array, "slots"]) -> Bool[Array, "slots"]:
        """Returns which slots still need the weaver and the trigger to run.

        After a turn's last insertion they can rest, for the next turn goes back to before its first. They cannot while
        a preempted episode feeds its stream again, which includes that earlier part.
        """
        memory = self.inference_model.model.memory
        is_sampled = jnp.arange(episodes.tokens.shape[1]) < episodes.length[rows, None]
        inserted = episodes.choices["insertions"][rows] & is_sampled
        has_more = inserted[:, 1:].sum(1) < (0 if memory.mode == "never" else memory.shape.max_insertions)
        is_behind = episodes.cached[rows] + 1 < episodes.known[rows]
        return (rows < len(episodes.live)) & (has_more | is_behind | ~inserted.any(1))

    def _choose(self, inputs: DecodeInputs, episodes: Sequences, row: Array, logits: Float[Array, "2"]) -> _Choice:
        """Decides whether one episode inserts latents before its next token."""
        memory = self.inference_model.model.memory
        place = episodes.length[row]
        last_id = episodes.stream[row, episodes.cached[row]]
        is_due = (row < len(episodes.live)) & (episodes.cached[row] + 1 == episodes.known[row]) & (last_id >= 0)
        inserted_in_reply = episodes.choices["insertions"][row, 1:] & (jnp.arange(1, episodes.tokens.shape[1]) < place)
        inserted_count = inserted_in_reply.sum()
        is_candidate = inputs.params["is_delimiter"][last_id] & (inserted_count < memory.shape.max_insertions)
        is_asked = is_due & jnp.where(place == 0, memory.shape.gate_prompt, is_candidate)
        is_forced = is_due & (place == 0) & bool(memory.shape.prompt_latents and not memory.shape.gate_prompt)

        chance: Any = {"always": 1.0, "never": 0.0, "random": memory.probability}.get(memory.mode)
        if chance is None:
            lead = logits[1] - logits[0]
            temperature = self.decision_temperature
            chance = jax.nn.sigmoid(lead / temperature) if temperature else lead >= 0
        accepts = jax.random.uniform(jax.random.fold_in(self._key(episodes, row), 1)) < chance
        decision = SamplingParams(self.decision_temperature).describe(logits, accepts.astype(int))
        record = {
            "decisions": is_asked,
            "insertions": is_forced | (is_asked & accepts),
            "log_probs": decision.log_prob,
            "entropy": decision.entropy,
        }
        return _Choice(is_due, jnp.where(place == 0, 0, 1 + inserted_count), record)

    def _record(self, episodes: Sequences, rows: Int[Array, "slots"], choice: _Choice) -> Sequences:
        """Records each slot's choice, and adds the ids of new latents to the streams, on one shard."""
        memory = self.inference_model.model.memory
        no_episode = len(episodes.live)
        due = jnp.where(choice.is_due, rows, no_episode)
        inserting = jnp.where(choice.record["insertions"], rows, no_episode)
        places = jnp.arange(memory.block)
        next_token = due, episodes.length[rows]
        count = jnp.where(choice.block == 0, memory.shape.prompt_latents, memory.shape.inference_latents)
        ids = memory.latent_ids(choice.block[:, None], places)
        return episodes.replace(
            choices={name: put(episodes.choices[name], next_token, value) for name, value in choice.record.items()},
            stream=put(episodes.stream, (inserting[:, None], episodes.known[rows, None] + places), ids),
            unsampled=episodes.unsampled.at[inserting].add(count, mode="drop"),
        )

    def _weave(
        self,
        inputs: DecodeInputs,
        episodes: Sequences,
        attention: PagedAttention,
        caches: list[LayerCache],
        choice: _Choice,
    ) -> tuple[Sequences, list[LayerCache]]:
        """Runs the weaver on its queries, and stores the latents of the slots that insert."""
        model = self.inference_model.model
        params = inputs.params
        inserts = choice.record["insertions"]
        weaver_layers = slice(len(model.spec.layers), len(model.spec.layers) + len(model.memory.weaver.spec.layers))
        blank = jnp.zeros((*attention.offset.shape, model.spec.hidden_size), model.dtype)

        def weave(caches: list[LayerCache]) -> tuple[Array, list[LayerCache]]:
            queries = model.queries(params, *jnp.broadcast_arrays(choice.block[..., None], jnp.arange(blank.shape[2])))
            woven = model.run_weaver(params, flat(queries), flat(positions_of(attention)), attention, caches)
            return model.affine(params["weaver"]["project_out"], woven.hidden).reshape(blank.shape), woven.caches

        latents, written = _only_if(inserts.any(), weave, blank, caches[weaver_layers])
        destination = jnp.where(inserts, attention.episode, episodes.live.shape[1]), choice.block
        episodes = episodes.replace(latents=jax.vmap(put)(episodes.latents, destination, latents))
        return episodes, [*caches[: weaver_layers.start], *written, *caches[weaver_layers.stop :]]


def _only_if(
    condition: Array, run: Callable, otherwise: Array, caches: list[LayerCache]
) -> tuple[Array, list[LayerCache]]:
    """Returns `run(caches)` if `condition` holds, and else `otherwise` with the caches as they are.

    Only the pages pass through the branch, since the prompt pool would be copied on the way.
    """

    def with_prompts(pages: list[KVBlocks]) -> list[LayerCache]:
        return [LayerCache(cache.prompts, pool) for cache, pool in zip(caches, pages, strict=True)]

    def on_pages(pages: list[KVBlocks]) -> tuple[Array, list[KVBlocks]]:
        result, changed = run(with_prompts(pages))
        return result, [cache.pages for cache in changed]

    pages = [cache.pages for cache in caches]
    result, pages = jax.lax.cond(condition, on_pages, lambda pages: (otherwise, pages), pages)
    return result, with_prompts(pages)


def _without_latents(episodes: Sequences, attention: PagedAttention, ids: Array) -> PagedAttention:
    """Returns the trigger's attention, which counts only tokens.

    A latent gets a place past every page, and so is not written.
    """
    latents_so_far = jnp.cumsum(per_pack(episodes.stream, attention.episode) < 0, axis=2)
    offset = attention.offset - jnp.take_along_axis(latents_so_far, attention.offset, axis=2, mode="clip")
    return attention.replace(offset=jnp.where(ids < 0, 2**30, offset))
