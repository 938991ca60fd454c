"""Presents a memory to the training loop. The weaver's actions are tokens, and the trigger's are its decisions."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrl.data.packing import PackedBatch, per_pack
from jaxrl.memgen.decoding import MemoryInferenceModel, MemoryStep
from jaxrl.memgen.model import FIRST_LATENT
from jaxrl.models.layers.linear import Hidden
from jaxrl.models.trainable import Params
from jaxrl.workers.policy import AuxiliaryMetrics, Policy, Predictions, by_episode


@dataclasses.dataclass(frozen=True)
class WeaverPolicy(Policy):
    """The policy that trains the weaver, through the frozen reasoner's log-probs."""

    inference_model: MemoryInferenceModel

    @property
    def decode_step(self) -> MemoryStep:
        return MemoryStep(self.inference_model, self.sampling, self.kernel)

    def __call__(
        self, params: Params, packs: PackedBatch, *, piece: int, remat: bool = False
    ) -> tuple[Predictions, AuxiliaryMetrics]:
        model = self.inference_model.model
        embeddings = self.woven(params, packs, remat)
        attention = packs.attention(self.kernel)
        output = model.run(
            params, embeddings, packs.positions, attention, vision_features=packs.vision_features, remat=remat
        )
        return self._predict(params, output.hidden, packs, piece), {}

    def woven(self, params: Params, packs: PackedBatch, remat: bool = False) -> Hidden:
        """Returns the reasoner's input with its latents. Each block depends on those before, so it takes a pass."""
        model = self.inference_model.model
        weaver = params["weaver"]
        attention = packs.attention(self.kernel)
        blocks, places = jnp.divmod(FIRST_LATENT - packs.ids, model.memory.block)
        queries = model.queries(params, blocks, places)

        def weave(fed: Hidden, block: Array | int) -> Hidden:
            # What the later blocks hold so far makes no difference, since attention is causal.
            is_here = (blocks == block)[..., None]
            inputs = jnp.where(is_here, queries, model.affine(weaver["project_in"], fed))
            hidden = model.run_weaver(params, inputs, packs.positions, attention, remat=remat).hidden
            return jnp.where(is_here, model.affine(weaver["project_out"], hidden), fed)

        # Recomputed in the backward pass, so that memory does not grow with the number of insertions.
        @jax.checkpoint
        def weave_if_used(fed: Hidden, block: Array) -> tuple[Hidden, None]:
            return jax.lax.cond((blocks == block).any(), weave, lambda fed, _: fed, fed, block), None

        fed = model.fed(params, packs.ids, packs.vision_features)
        max_insertions = model.memory.shape.max_insertions
        if not max_insertions:
            return weave(fed, 0)
        fed, _ = jax.lax.scan(weave_if_used, fed, jnp.arange(1 + max_insertions))
        return fed


@dataclasses.dataclass(frozen=True)
class TriggerPolicy(Policy):
    """The policy that trains the trigger.

    Tokens are greedy, so that a group differs only by its decisions, which are sampled at the temperature.
    """

    inference_model: MemoryInferenceModel

    @property
    def decode_step(self) -> MemoryStep:
        greedy = dataclasses.replace(self.sampling, temperature=0, first_token_temperature=None)
        return MemoryStep(self.inference_model, greedy, self.kernel, self.sampling.temperature)

    def for_evaluation(self) -> Policy:
        return WeaverPolicy(self.inference_model, self.sampling, self.kernel)

    def __call__(
        self, params: Params, packs: PackedBatch, *, piece: int, remat: bool = False
    ) -> tuple[Predictions, AuxiliaryMetrics]:
        model = self.inference_model.model
        output = model.run_trigger(params, packs.ids, packs.positions, packs.attention(self.kernel), remat=remat)
        logits = per_pack(output.hidden, packs.target_source)
        decisions = jax.vmap(jax.vmap(self.sampling.describe))(logits, packs.target_ids)
        return Predictions(by_episode(decisions.log_prob, packs), by_episode(decisions.entropy, packs)), {}
