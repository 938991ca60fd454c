"""Defines the mixture of experts that can replace a layer's MLP. All families use the same router."""

import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl.kernels.expert_weights import ExpertAdapter, ExpertLinear, ExpertWeights
from jaxrl.kernels.experts import ExpertKernel, apply_experts
from jaxrl.kernels.matmul import project
from jaxrl.models.layers.linear import Hidden, matrix_init
from jaxrl.models.layers.mlp import ACTIVATIONS, MLP
from jaxrl.models.layers.norm import RMSNorm, rms_normed
from jaxrl.models.spec import Activation, ExpertsSpec

Choices = Int[Array, "packs tokens k"]
# With this gain, x * sigmoid(gain * x) is close to GELU.
SIGMOID_GAIN = 1.702


class Routing(NamedTuple):
    logits: Float[Array, "packs tokens experts"]
    chosen: Choices
    """The router's own choice, also where another was replayed."""


class Router(nn.Module):
    spec: ExpertsSpec

    @nn.compact
    def __call__(
        self, hidden: Hidden, replay: Choices | None
    ) -> tuple[Float[Array, "packs tokens k"], Choices, Routing]:
        """Returns the gates and the experts to use: those of `replay`, except where it is negative."""
        spec = self.spec
        weight = self.param("weight", matrix_init, (spec.count, hidden.shape[-1]))
        if spec.branch_norm_eps:
            channel_scale = self.param("scale", nn.initializers.ones, hidden.shape[-1:])
            hidden = rms_normed(hidden, spec.branch_norm_eps) * channel_scale * hidden.shape[-1] ** -0.5
        logits = project(hidden.astype(jnp.float32), weight.astype(jnp.float32), jnp.float32)
        if spec.has_biases:
            logits += self.param("bias", nn.initializers.zeros, (spec.count,))
        scores = jax.nn.sigmoid(logits) if spec.sigmoid else jax.nn.softmax(logits)
        ranking = scores
        if spec.corrected:
            ranking = scores + self.param("correction", nn.initializers.zeros, (spec.count,))
        ranking = _within_best_groups(jax.lax.stop_gradient(ranking), spec)
        _, top_experts = jax.lax.top_k(ranking, spec.top_k)
        chosen = top_experts if replay is None else jnp.where(replay < 0, top_experts, replay)
        gates = jnp.take_along_axis(scores, chosen, axis=-1)
        if spec.norm_floor is not None:
            gates /= jnp.maximum(gates.sum(-1, keepdims=True), spec.norm_floor)
        if spec.branch_norm_eps:
            gates *= self.param("expert_scale", nn.initializers.ones, (spec.count,))[chosen]
        return gates * spec.scale, chosen, Routing(logits, top_experts)


def _within_best_groups(ranking: Float[Array, "*tokens experts"], spec: ExpertsSpec) -> Array:
    """Rules out all but the groups of experts whose two best rank highest."""
    if spec.top_groups == spec.groups:
        return ranking
    grouped = ranking.reshape(*ranking.shape[:-1], spec.groups, -1)
    best_two, _ = jax.lax.top_k(grouped, 2)
    _, best_groups = jax.lax.top_k(best_two.sum(-1), spec.top_groups)
    is_kept = (best_groups[..., None] == jnp.arange(spec.groups)).any(-2)
    return jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(ranking.shape)


@dataclasses.dataclass(frozen=True, order=True)
class ExpertGating:
    """Joins the outputs of an expert's gate and up projections."""

    activation: Activation
    clamp: float
    """The limit of gpt-oss's SwiGLU, or 0."""

    @classmethod
    def of(cls, spec: ExpertsSpec) -> "ExpertGating":
        return cls(spec.activation, spec.clamp or 0)

    def __call__(self, gate: Array, up: Array) -> Array:
        if not self.clamp:
            return ACTIVATIONS[self.activation](gate) * up
        gate = jnp.minimum(gate, self.clamp)
        up = jnp.clip(up, -self.clamp, self.clamp)
        return gate * nn.sigmoid(SIGMOID_GAIN * gate) * (up + 1)


def _projection(stacks: dict[str, Any], name: str) -> ExpertLinear:
    own = stacks[name]
    linear = ExpertLinear(own["weight"], own.get("bias"))
    if "adapter" not in own:
        return linear
    a = stacks["down" if name == "down" else "gate_up"]["adapter"]["a"]
    scale = jnp.broadcast_to(own["adapter"]["scale"], (len(a), 1))
    return linear._replace(adapter=ExpertAdapter(a, own["adapter"]["b"], scale))


class MoE(nn.Module):
    spec: ExpertsSpec
    kernel: ExpertKernel = "plain"
    is_decoding: bool = False

    @nn.compact
    def __call__(
        self,
        hidden: Hidden,
        replay: Choices | None,
        is_routed: Bool[Array, "packs tokens"] | None = None,
        residual: Hidden | None = None,
    ) -> tuple[Hidden, Routing]:
        """Returns the experts' output and the routing. Tokens outside `is_routed` go through the shared MLP alone.

        `residual` is `hidden` before its norm.
        """
        spec = self.spec
        routed_input = residual if spec.branch_norm_eps and residual is not None else hidden
        gates, chosen, routing = Router(spec, name="router")(routed_input, replay)
        if is_routed is not None:
            chosen = jnp.where(is_routed[..., None], chosen, -1)
        routed = self._routed(self._branch_normed(routed_input, "input_norm"), gates, chosen)
        mixed = self._branch_normed(routed, "output_norm")
        if spec.shared_width:
            mixed += self._branch_normed(self._shared(hidden), "shared_norm")
        return mixed, routing

    @nn.nowrap
    def _routed(self, hidden: Hidden, gates: Array, chosen: Choices) -> Hidden:
        stacks = self.variable("params", "experts", self._init_experts, hidden.shape[-1]).value
        gate, up, down = (_projection(stacks, name) for name in ("gate", "up", "down"))
        experts = ExpertWeights(gate, up, down, ExpertGating.of(self.spec))
        return apply_experts(hidden, gates, chosen, experts, self.kernel, is_decoding=self.is_decoding)

    @nn.nowrap
    def _shared(self, hidden: Hidden) -> Hidden:
        spec = self.spec
        output = MLP(spec.shared_width, use_bias=False, activation=spec.activation, name="shared")(hidden)
        if not spec.gated_shared:
            return output
        gate = self.param("shared_gate", matrix_init, (1, hidden.shape[-1]))
        return output * nn.sigmoid(project(hidden, gate.astype(hidden.dtype), hidden.dtype))

    @nn.nowrap
    def _branch_normed(self, hidden: Hidden, name: str) -> Hidden:
        eps = self.spec.branch_norm_eps
        return RMSNorm(eps, name=name)(hidden) if eps else hidden

    def _init_experts(self, hidden_size: int) -> dict[str, dict[str, Array]]:
        inward = (self.spec.count, self.spec.width, hidden_size)
        outward = (self.spec.count, hidden_size, self.spec.width)
        return {"gate": self._init_stack(inward), "up": self._init_stack(inward), "down": self._init_stack(outward)}

    def _init_stack(self, shape: tuple[int, int, int]) -> dict[str, Array]:
        stack = {"weight": matrix_init(self.make_rng("params"), shape)}
        return stack | {"bias": jnp.zeros(shape[:2])} if self.spec.has_biases else stack
