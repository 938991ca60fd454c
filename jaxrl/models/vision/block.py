"""Defines one layer of a vision tower."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxrl.kernels.attention import Kernel, segment_attention
from jaxrl.models.layers.linear import Hidden, Linear
from jaxrl.models.layers.mlp import ACTIVATIONS, MLP, gated
from jaxrl.models.layers.norm import RMSNorm, rms_normed
from jaxrl.models.rope import RotaryEmbedding
from jaxrl.models.vision.spec import VisionBlockSpec
from jaxrl.sharding.rules import BATCH, COLUMNS, HEADS, constrain

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(nn.gelu, approximate=False),
    "tanh_gelu": ACTIVATIONS["tanh_gelu"],
    "quick_gelu": lambda values: values * nn.sigmoid(1.702 * values),
}


def normed(hidden: Hidden, spec: VisionBlockSpec, name: str = "norm") -> Hidden:
    """Applies the tower's kind of norm, which becomes a submodule of the calling module."""
    if spec.rms_norm:
        return RMSNorm(spec.norm_eps, name=name)(hidden)
    return nn.LayerNorm(spec.norm_eps, hidden.dtype, use_fast_variance=False, name=name)(hidden)


def two_layer_mlp(inputs: Hidden, width: int, outputs: int, activation: str = "gelu") -> Hidden:
    """Applies an ungated MLP, whose `up` and `down` become submodules of the calling module."""
    wide = constrain(Linear(width, use_bias=True, name="up")(inputs), COLUMNS)
    return Linear(outputs, use_bias=True, name="down")(_ACTIVATIONS[activation](wide))


def stored_constant(module: nn.Module, name: str, initial: float, shape: tuple[int, ...] = ()) -> Array:
    """Returns numbers that are stored with the weights, but have no gradient."""
    return jax.lax.stop_gradient(module.param(name, nn.initializers.constant(initial), shape))


class VisionBlock(nn.Module):
    spec: VisionBlockSpec
    longest: int
    kernel: Kernel

    @nn.compact
    def __call__(self, hidden: Hidden, rotate: RotaryEmbedding | None, segment: Int[Array, "packs patches"]) -> Hidden:
        spec = self.spec
        update = self._attention(normed(hidden, spec, "attention_norm"), rotate, segment)
        hidden += normed(update, spec, "attention_output_norm") if spec.output_norms else update
        update = self._mlp(normed(hidden, spec, "mlp_norm"))
        hidden += normed(update, spec, "mlp_output_norm") if spec.output_norms else update
        return constrain(hidden, BATCH)

    @nn.nowrap
    def _attention(self, inputs: Hidden, rotate: RotaryEmbedding | None, segment: Array) -> Hidden:
        spec = self.spec
        if spec.fused_qkv:
            parts = jnp.split(self._project(inputs, 3 * spec.hidden_size, "qkv"), 3, axis=-1)
        else:
            parts = [self._project(inputs, spec.hidden_size, name) for name in ("query", "key", "value")]
        query, key, value = (constrain(part.reshape(*segment.shape, spec.heads, -1), HEADS) for part in parts)
        if spec.head_norms:
            # Every kernel divides the scores by the root of the head size.
            query = (normed(query, spec, "query_norm") * jnp.float32(query.shape[-1] ** 0.5)).astype(query.dtype)
            key = normed(key, spec, "key_norm")
            value = rms_normed(value, spec.norm_eps).astype(value.dtype)
        if spec.pairs_within_halves:
            query = _paired_across_halves(query)
            key = _paired_across_halves(key)
        if rotate:
            query = rotate(query)
            key = rotate(key)
        attended = segment_attention(query, key, value, segment, self.longest, self.kernel)
        return self._project(jax.lax.collapse(attended, 2), spec.hidden_size, "output")

    @nn.nowrap
    def _mlp(self, inputs: Hidden) -> Hidden:
        spec = self.spec
        if spec.activation == "swiglu":
            return MLP(spec.mlp_size, use_bias=spec.has_biases, name="mlp")(inputs)
        if spec.activation == "geglu":
            gate, up = (constrain(self._project(inputs, spec.mlp_size, name), COLUMNS) for name in ("gate", "up"))
            return self._project(gated("tanh_gelu", gate, up), spec.hidden_size, "down")
        return two_layer_mlp(inputs, spec.mlp_size, spec.hidden_size, spec.activation)

    @nn.nowrap
    def _project(self, inputs: Hidden, features: int, name: str) -> Hidden:
        linear = Linear(features, self.spec.has_biases, name=name)
        if not self.spec.clips_projections:
            return linear(inputs)
        outputs = linear(self._clipped(inputs, f"{name}_input"))
        return self._clipped(outputs, f"{name}_output")

    @nn.nowrap
    def _clipped(self, values: Hidden, name: str) -> Hidden:
        low = stored_constant(self, f"{name}_min", -jnp.inf).astype(values.dtype)
        high = stored_constant(self, f"{name}_max", jnp.inf).astype(values.dtype)
        # At a bound, `jnp.clip` would halve the gradient, and in bfloat16 many values lie exactly there.
        return jnp.where(values < low, low, jnp.where(values > high, high, values))


def _paired_across_halves(heads: Array) -> Array:
    """Swaps the middle quarters of each head. Done to both queries and keys, that changes no score."""
    return heads.reshape(*heads.shape[:-1], 2, 2, -1).swapaxes(-3, -2).reshape(heads.shape)
