"""Defines a decoder layer, and the draft head that is built around one."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxrl.kernels.experts import ExpertKernel
from jaxrl.models.layers.attention import AttentionBackend, SelfAttention
from jaxrl.models.layers.gated_delta import GatedDeltaNet
from jaxrl.models.layers.linear import Hidden, Linear
from jaxrl.models.layers.mlp import MLP, gated
from jaxrl.models.layers.moe import Choices, MoE, Routing
from jaxrl.models.layers.norm import RMSNorm
from jaxrl.models.rope import RotaryEmbedding
from jaxrl.models.spec import LayerSpec
from jaxrl.sharding.rules import BATCH, constrain


class DecoderLayer(nn.Module):
    """Attention or a gated delta net, then an MLP or experts, each with its norms and a residual connection."""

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
        own_input: Array | None = None,
    ) -> tuple[Hidden, Any, Routing | None]:
        """`own_input` is this layer's part of a model's `per_layer_inputs`."""
        spec = self.spec
        normed = self._normed(hidden, "attention_norm", spec.input_norms)
        if spec.gated_delta:
            net = GatedDeltaNet(spec.gated_delta, spec.norm_eps, name="linear_attention")
            attended, cache = net(normed, attend.recurrence(), cache)
        else:
            attended, cache = SelfAttention(spec, name="attention")(normed, rotate, attend, cache)
        attended = self._normed(attended, "attention_output_norm", spec.output_norms)
        hidden = constrain(hidden + attended, BATCH)

        update, routing = self._feed_forward(hidden, replay, is_visual, attend.is_decoding)
        hidden += self._normed(update, "mlp_output_norm", spec.output_norms)

        if own_input is not None:
            gate = Linear(own_input.shape[-1], name="input_gate")(hidden)
            update = Linear(spec.hidden_size, name="input_projection")(gated(spec.activation, gate, own_input))
            hidden += self._normed(update, "input_norm")
        if spec.has_output_scale:
            hidden *= self.param("output_scale", nn.initializers.ones, (1,)).astype(hidden.dtype)
        return constrain(hidden, BATCH), cache, routing

    @nn.nowrap
    def _feed_forward(
        self, hidden: Hidden, replay: Choices | None, is_visual: Array | None, is_decoding: bool
    ) -> tuple[Hidden, Routing | None]:
        spec = self.spec
        normed = self._normed(hidden, "mlp_norm", spec.input_norms)
        if not spec.experts:
            mlp = MLP(spec.mlp_size, spec.mlp_bias, spec.fused_projections, spec.activation, name="mlp")
            return mlp(normed), None
        moe = functools.partial(MoE, kernel=self.expert_kernel, is_decoding=is_decoding)
        if not spec.visual_experts or is_visual is None:
            return moe(spec.experts, name="mlp")(normed, replay, residual=hidden)
        update, text_routing = moe(spec.experts, name="mlp")(normed, replay, ~is_visual)
        visual_update, visual_routing = moe(spec.visual_experts, name="visual_mlp")(normed, replay, is_visual)
        routing = jax.tree.map(functools.partial(jnp.where, is_visual[..., None]), visual_routing, text_routing)
        return update + visual_update, routing

    @nn.nowrap
    def _normed(self, hidden: Hidden, name: str, has_norm: bool = True) -> Hidden:
        return RMSNorm(self.spec.norm_eps, self.spec.zero_centred_norms, name=name)(hidden) if has_norm else hidden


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
        norm = functools.partial(RMSNorm, self.spec.norm_eps, self.spec.zero_centred_norms)
        embeddings = norm(name="embed_norm")(embeddings)
        previous = norm(name="state_norm")(previous)
        merged = Linear(self.spec.hidden_size, name="merge")(jnp.concatenate([embeddings, previous], axis=-1))
        state, cache, _ = DecoderLayer(self.spec, self.expert_kernel, name="layer")(merged, rotate, attend, cache)
        return norm(name="norm")(state), state, cache
