"""Decodes speculatively: a draft head proposes a few tokens, and the model checks them in one pass.

The acceptance rule is exact (arXiv:2211.17192), so samples follow the model's own distribution whatever the head says.
"""

import dataclasses
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxrl.data.packing import per_pack
from jaxrl.kernels.attention import Kernel
from jaxrl.kernels.paged_attention import PagedAttention
from jaxrl.kernels.paged_cache import LayerCache
from jaxrl.models.decoder import DecoderOutput
from jaxrl.rollout.decode_step import (
    DecodeInputs,
    DecodeStep,
    PrefillBatch,
    after_reading,
    flat,
    ids_to_feed,
    put,
    shifted_positions,
)
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sampling import SampledToken, SamplingContext, SamplingParams, categorical
from jaxrl.rollout.state import EngineState, Sequences


class Proposal(NamedTuple):
    tokens: Int[Array, "*slots new"]
    """The last token of the episode, and then the drafts."""
    probabilities: Float[Array, "*slots new-1 vocab"]
    """What each draft was drawn from."""


def verify(
    drafts: Int[Array, "drafts"],
    draft_probs: Float[Array, "drafts vocab"],
    target_probs: Float[Array, "drafts+1 vocab"],
    key: PRNGKeyArray,
) -> tuple[Int[Array, ""], Int[Array, "drafts+1"]]:
    """Returns how many drafts are kept, and the tokens: those, and then one more from the model."""
    accept_key, final_key = jax.random.split(key)
    drafted = jnp.arange(len(drafts)), drafts
    is_accepted = jax.random.uniform(accept_key, drafts.shape) * draft_probs[drafted] < target_probs[drafted]
    kept = jnp.cumprod(is_accepted).sum()
    residual = jnp.maximum(target_probs[kept] - draft_probs.at[kept].get(mode="fill", fill_value=0), 0)
    final = categorical(jnp.where(residual.any(), residual, target_probs[kept]), final_key)
    return kept, jnp.append(drafts, 0).at[kept].set(final)


@dataclasses.dataclass(frozen=True)
class SpeculativeStep(DecodeStep):
    """A decode step that drafts several tokens for each slot, and keeps those that the model accepts.

    The head's KV cache is the last. It caches each token together with the hidden state that predicted it.
    """

    def prefill(self, inputs: DecodeInputs, state: EngineState, prompts: PrefillBatch) -> EngineState:
        model = self.inference_model.model
        packs = prompts.packs
        output = self._run_prompts(inputs, prompts)
        attention = packs.attention(self.kernel)
        previous = per_pack(output.hidden, attention.predecessor)
        embeddings = model.embed(inputs.params, packs.ids)
        *_, draft_cache = model.draft(
            inputs.params, embeddings, previous, packs.positions, attention, vision_features=packs.vision_features
        )
        state = self._store_prefill(inputs, state, prompts, output._replace(caches=[*output.caches, draft_cache]))
        rows = prompts.entry[..., None] * state.group_size + jnp.arange(state.group_size)
        last_hidden = per_pack(output.hidden, prompts.places.max(2))
        states = jax.vmap(put)(state.episodes.states, rows, last_hidden[:, :, None, None])
        return state.replace(episodes=state.episodes.replace(states=states))

    def __call__(
        self, inputs: DecodeInputs, episodes: Sequences, attention: PagedAttention, caches: list[LayerCache]
    ) -> tuple[Sequences, list[LayerCache]]:
        model = self.inference_model.model
        params = inputs.params
        rows = attention.episode
        proposal, draft_cache = self._propose(inputs, episodes, attention, caches[-1])

        caches = [*caches[:-1], draft_cache]
        output, hidden = self._forward_both(inputs, episodes, proposal.tokens, attention, caches)
        logits = model.logits(params, output.hidden).reshape(*proposal.tokens.shape, -1)
        episodes = self._with_routing(episodes, attention, output)
        episodes = jax.vmap(self._commit, (None, 0, 0, 0, 0, 0))(inputs, episodes, rows, proposal, logits, hidden)
        return episodes, output.caches

    def read(
        self, inputs: DecodeInputs, episodes: Sequences, attention: PagedAttention, caches: list[LayerCache]
    ) -> tuple[Sequences, list[LayerCache]]:
        tokens = ids_to_feed(episodes, attention)
        output, hidden = self._forward_both(inputs, episodes, tokens, attention, caches)
        episodes = after_reading(episodes, attention)
        last = per_pack(episodes.cached, attention.episode) - 1 - attention.offset[..., 0]
        state = jnp.take_along_axis(hidden, last[..., None, None], axis=2, mode="clip")[:, :, 0]
        places = attention.episode, jnp.ones_like(attention.episode)
        return episodes.replace(states=jax.vmap(put)(episodes.states, places, state)), output.caches

    def _forward_both(
        self,
        inputs: DecodeInputs,
        episodes: Sequences,
        tokens: Array,
        attention: PagedAttention,
        caches: list[LayerCache],
    ) -> tuple[DecoderOutput, Float[Array, "shards slots new hidden"]]:
        """Feeds the model, and then the head with the model's true states in place of its own guesses at them."""
        model = self.inference_model.model
        params = inputs.params
        embeddings = model.embed(params, flat(tokens))
        positions = flat(shifted_positions(episodes, attention))
        output = model.run(params, embeddings, positions, attention, caches)
        hidden = output.hidden.reshape(*tokens.shape, -1)
        previous = jnp.concatenate([_state_before(episodes, attention)[:, :, None], hidden[:, :, :-1]], axis=2)
        *_, draft_cache = model.draft(params, embeddings, flat(previous), positions, attention, caches[-1])
        return output._replace(caches=[*output.caches, draft_cache]), hidden

    def _propose(
        self, inputs: DecodeInputs, episodes: Sequences, attention: PagedAttention, cache: LayerCache
    ) -> tuple[Proposal, LayerCache]:
        """Runs the draft head once for each draft."""
        model = self.inference_model.model
        params = inputs.params
        rows = attention.episode
        tokens = jnp.take_along_axis(per_pack(episodes.tokens, rows), attention.offset, axis=2, mode="clip")
        is_known = attention.offset < per_pack(episodes.length, rows)[..., None]
        draft_slots = jax.vmap(jax.vmap(self._draft, (None, None, 0, 0, 0, None)), (None, 0, 0, 0, 0, None))
        state = _state_before(episodes, attention)
        probabilities = []
        for index in range(self.inference_model.draft_tokens):
            one_token = attention.replace(offset=attention.offset[..., index : index + 1])
            embeddings = model.embed(params, tokens[..., index])
            positions = shifted_positions(episodes, one_token)[..., 0]
            normed, state, cache = model.draft(params, embeddings, state, positions, one_token, cache)
            drafts, draft_probs = draft_slots(inputs, episodes, rows, tokens, model.logits(params, normed), index)
            # An episode that is recomputing after preemption feeds the tokens that it has.
            tokens = tokens.at[..., index + 1].set(jnp.where(is_known[..., index + 1], tokens[..., index + 1], drafts))
            probabilities.append(draft_probs)
        return Proposal(tokens, jnp.stack(probabilities, axis=2)), cache

    def _draft(
        self, inputs: DecodeInputs, episodes: Sequences, row: Array, tokens: Array, logits: Array, index: int
    ) -> tuple[Array, Array]:
        draft_probs = self.sampling.probabilities(logits, self._context(inputs, episodes, row, tokens, index))
        return categorical(draft_probs, jax.random.fold_in(self._key(episodes, row), index + 1)), draft_probs

    def _commit(
        self, inputs: DecodeInputs, episodes: Sequences, rows: Array, proposal: Proposal, logits: Array, hidden: Array
    ) -> Sequences:
        """Verifies each slot's drafts, and appends those that are kept and one more token, on one shard."""
        new = self.inference_model.tokens_per_slot
        no_episode = len(episodes.live)

        def check(row: Array, proposal: Proposal, logits: Array) -> tuple:
            def probabilities(logits: Array, index: Array) -> Array:
                return self.sampling.probabilities(logits, self._context(inputs, episodes, row, proposal.tokens, index))

            def with_support(sampled: SampledToken, logits: Array, index: Array) -> SampledToken:
                context = self._context(inputs, episodes, row, proposal.tokens, index)
                return self.sampling.with_support(sampled, logits, context, self.inference_model.support_width)

            target_probs = jax.vmap(probabilities)(logits, jnp.arange(new))
            key = jax.random.fold_in(self._key(episodes, row), 0)
            kept, tokens = verify(proposal.tokens[1:], proposal.probabilities, target_probs, key)
            sampled = jax.vmap(self.sampling.describe)(logits, tokens)
            if self.inference_model.support_width:
                sampled = jax.vmap(with_support)(sampled, logits, jnp.arange(new))
            return kept, sampled

        kept, sampled = jax.vmap(check)(rows, proposal, logits)
        behind = episodes.length[rows] - 1 - episodes.cached[rows]
        # Recomputing stops just where the episode was, so that its later rounds are those that it would have had.
        fed = jnp.where(behind > 0, jnp.minimum(behind, new), kept + 1)
        sampling_rows = jnp.where(behind > 0, no_episode, rows)
        for index in range(new):
            is_appended = (index <= kept) & episodes.live[rows]
            appending_rows = jnp.where(is_appended, sampling_rows, no_episode)
            token = jax.tree.map(operator.itemgetter((slice(None), index)), sampled)
            episodes = episodes.append(appending_rows, token, inputs.is_stop)
        return episodes.replace(
            cached=episodes.cached.at[rows].add(fed, mode="drop"),
            states=episodes.states.at[rows, 1].set(hidden[jnp.arange(len(rows)), fed - 1], mode="drop"),
            drafts=episodes.drafts.at[sampling_rows].add(
                jnp.stack([jnp.full_like(kept, new - 1), kept], axis=1), mode="drop"
            ),
        )

    def _context(
        self, inputs: DecodeInputs, episodes: Sequences, row: Array, tokens: Array, index: Array | int
    ) -> SamplingContext:
        """Returns the context of the token that follows the first `index` drafts."""
        drafted = jnp.where(jnp.arange(len(tokens)) <= index, tokens, tokens[0])
        seen = jnp.concatenate([episodes.seen_ids(row), drafted])
        return SamplingContext(seen, episodes.length[row] + index, inputs.is_stop)


def _state_before(episodes: Sequences, attention: PagedAttention) -> Float[Array, "shards slots hidden"]:
    """Returns the hidden state that predicted each slot's first new token: after preemption, its prompt's last."""
    states = per_pack(episodes.states, attention.episode)
    return jnp.where(attention.offset[..., :1] == 0, states[:, :, 0], states[:, :, 1])


def step_for(inference_model: InferenceModel, sampling: SamplingParams, kernel: Kernel = "plain") -> DecodeStep:
    step_class = SpeculativeStep if inference_model.draft_tokens else DecodeStep
    return step_class(inference_model, sampling, kernel)
