"""A memory as the training loop sees it. The weaver's actions are tokens, and the trigger's are its decisions."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrl.data.packing import PackedBatch, per_pack
from jaxrl.memgen.decoding import MemoryInferenceModel, MemoryStep
from jaxrl.memgen.model import FIRST_LATENT
from jaxrl.models.layers.linear import Hidden
from jaxrl.models.trainable import Params
from jaxrl.workers.policy import Policy, Predictions, Side, by_episode


@dataclasses.dataclass(frozen=True)
class WeaverPolicy(Policy):
    inference_model: MemoryInferenceModel

    @property
    def decode_step(self) -> MemoryStep:
        return MemoryStep(self.inference_model, self.sampling, self.kernel)

    def __call__(
        self, params: Params, packs: PackedBatch, *, piece: int, remat: bool = False
    ) -> tuple[Predictions, Side]:
        inputs = self.woven(params, packs, remat), packs.positions, packs.attention(self.kernel)
        hidden = self.inference_model.model.run(
            params, *inputs, vision_features=packs.vision_features, remat=remat
        ).hidden
        return self._predict(params, hidden, packs, piece), {}

    def woven(self, params: Params, packs: PackedBatch, remat: bool = False) -> Hidden:
        """Returns the reasoner's input with its latents. Each block depends on those before, so it takes a pass."""
        model = self.inference_model.model
        own = params["weaver"]
        attention = packs.attention(self.kernel)
        blocks, places = jnp.divmod(FIRST_LATENT - packs.ids, model.memory.block)
        queries = model.queries(params, blocks, places)

        def weave(fed: Hidden, block: Array | int) -> Hidden:
            # What the later blocks hold so far makes no difference, since attention is causal.
            is_here = (blocks == block)[..., None]
            inputs = jnp.where(is_here, queries, model.affine(own["project_in"], fed))
            hidden = model.run_weaver(params, inputs, packs.positions, attention, remat=remat).hidden
            return jnp.where(is_here, model.affine(own["project_out"], hidden), fed)

        # Recomputed in the backward pass, so that memory does not grow with the number of insertions.
        @jax.checkpoint
        def weave_if_used(fed: Hidden, block: Array) -> tuple[Hidden, None]:
            return jax.lax.cond((blocks == block).any(), weave, lambda fed, _: fed, fed, block), None

        fed = model.fed(params, packs.ids, packs.vision_features)
        most = model.memory.shape.max_insertions
        return jax.lax.scan(weave_if_used, fed, jnp.arange(1 + most))[0] if most else weave(fed, 0)


@dataclasses.dataclass(frozen=True)
class TriggerPolicy(Policy):
    """Tokens are greedy, so that a group differs only by its decisions, which have the sampling's temperature."""

    inference_model: MemoryInferenceModel

    @property
    def decode_step(self) -> MemoryStep:
        greedy = dataclasses.replace(self.sampling, temperature=0, first_token_temperature=None)
        return MemoryStep(self.inference_model, greedy, self.kernel, self.sampling.temperature)

    def for_evaluation(self) -> Policy:
        return WeaverPolicy(self.inference_model, self.sampling, self.kernel)

    def __call__(
        self, params: Params, packs: PackedBatch, *, piece: int, remat: bool = False
    ) -> tuple[Predictions, Side]:
        inputs = packs.ids, packs.positions, packs.attention(self.kernel)
        logits = per_pack(
            self.inference_model.model.run_trigger(params, *inputs, remat=remat).hidden, packs.target_source
        )
        draws = jax.vmap(jax.vmap(self.sampling.describe))(logits, packs.target_ids)
        return Predictions(by_episode(draws.log_prob, packs), by_episode(draws.entropy, packs)), {}
