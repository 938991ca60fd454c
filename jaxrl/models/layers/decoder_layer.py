"""Defines a decoder layer, and the draft head that is built around one."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxrl.kernels.experts import ExpertKernel
from jaxrl.models.layers.attention import AttentionBackend, SelfAttention
from jaxrl.models.layers.linear import Hidden, Linear
from jaxrl.models.layers.mlp import MLP
from jaxrl.models.layers.moe import Choices, MoE, Routing
from jaxrl.models.layers.norm import RMSNorm
from jaxrl.models.rope import RotaryEmbedding
from jaxrl.models.spec import LayerSpec
from jaxrl.sharding.rules import BATCH, constrain


class DecoderLayer(nn.Module):
    """Attention, then an MLP or a mixture of experts, each with its norms and a residual connection."""

    spec: LayerSpec
    expert_kernel: ExpertKernel = "plain"

    @nn.compact
    def __call__(
        self,
        hidden: Hidden,
        rotate: RotaryEmbedding,
        attend: AttentionBackend,
        cache: Any,
        replay: Choices | None = None,
        is_visual: Bool[Array, "packs tokens"] | None = None,
    ) -> tuple[Hidden, Any, Routing | None]:
        spec = self.spec
        routing = None
        moe = functools.partial(MoE, kernel=self.expert_kernel, is_decoding=cache is not None)
        normed = self._normed(hidden, "attention_norm", spec.input_norms)
        attended, cache = SelfAttention(spec, name="attention")(normed, rotate, attend, cache)
        attended = self._normed(attended, "attention_output_norm", spec.output_norms)
        hidden = constrain(hidden + attended, BATCH)
        normed = self._normed(hidden, "mlp_norm", spec.input_norms)
        if spec.experts and spec.visual_experts and is_visual is not None:
            update, text_routing = moe(spec.experts, name="mlp")(normed, replay, ~is_visual)
            visual_update, visual_routing = moe(spec.visual_experts, name="visual_mlp")(normed, replay, is_visual)
            update += visual_update
            routing = jax.tree.map(functools.partial(jnp.where, is_visual[..., None]), visual_routing, text_routing)
        elif spec.experts:
            update, routing = moe(spec.experts, name="mlp")(normed, replay)
        else:
            update = MLP(spec.mlp_size, spec.mlp_bias, spec.fused_projections, name="mlp")(normed)
        update = self._normed(update, "mlp_output_norm", spec.output_norms)
        return constrain(hidden + update, BATCH), cache, routing

    @nn.nowrap
    def _normed(self, hidden: Hidden, name: str, has_norm: bool) -> Hidden:
        return RMSNorm(self.spec.norm_eps, name=name)(hidden) if has_norm else hidden


class DraftHead(nn.Module):
    """A multi-token-prediction head (arXiv:2412.19437).

    Given a token and the state that predicted it, it predicts the token after.
    """

    spec: LayerSpec
    expert_kernel: ExpertKernel = "plain"

    @nn.compact
    def __call__(
        self, embeddings: Hidden, previous: Hidden, rotate: RotaryEmbedding, attend: AttentionBackend, cache: Any
    ) -> tuple[Hidden, Hidden, Any]:
        """Returns the normed state for the model's head, the state to draft on from, and the cache."""
        eps = self.spec.norm_eps
        embeddings = RMSNorm(eps, name="embed_norm")(embeddings)
        previous = RMSNorm(eps, name="state_norm")(previous)
        merged = Linear(self.spec.hidden_size, name="merge")(jnp.concatenate([embeddings, previous], axis=-1))
        state, cache, _ = DecoderLayer(self.spec, self.expert_kernel, name="layer")(merged, rotate, attend, cache)
        return RMSNorm(eps, name="norm")(state), state, cache
