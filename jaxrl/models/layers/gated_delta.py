"""Defines the gated delta net, a recurrent layer in place of attention, and the interface of its backends."""

from typing import Any, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl.kernels.recurrent.delta_rule import DeltaInputs
from jaxrl.models.layers.linear import Hidden, Linear, matrix_init
from jaxrl.models.layers.norm import RMSNorm
from jaxrl.models.spec import GatedDeltaSpec
from jaxrl.sharding.rules import COLUMNS, HEADS, constrain

Channels = Float[Array, "packs tokens channels"]


class Recurrence(Protocol):
    """Knows which token each one follows, and where a sequence's state comes from."""

    def convolve(self, inputs: Channels, taps: Float[Array, "width channels"], cache: Any) -> Channels:
        """Returns the causal convolution of each channel. The last tap is for the token itself."""

    def delta_rule(self, inputs: DeltaInputs, conv_inputs: Channels, history: int, cache: Any) -> tuple[Array, Any]:
        """Returns `[packs, tokens, heads, dim]` and the new cache, which keeps the last `history` of `conv_inputs`."""


class GatedDeltaNet(nn.Module):
    spec: GatedDeltaSpec
    norm_eps: float

    @nn.compact
    def __call__(self, hidden: Hidden, recurrence: Recurrence, cache: Any) -> tuple[Hidden, Any]:
        spec = self.spec
        project = self._interleaved_projections if spec.interleaved else self._projections
        conv_inputs, gate, beta, time_step = project(hidden)
        kernel = self.param("conv", matrix_init, (spec.conv_channels, 1, spec.conv_width))
        log_rate = self.param("log_rate", nn.initializers.zeros, (spec.value_heads,))
        step_bias = self.param("step_bias", nn.initializers.zeros, (spec.value_heads,))

        convolved = recurrence.convolve(conv_inputs, kernel[:, 0].T.astype(jnp.float32), cache)
        query, key, value = self._heads(convolved)
        inputs = DeltaInputs(
            query=query,
            key=key,
            value=value,
            log_decay=-jnp.exp(log_rate) * nn.softplus(time_step.astype(jnp.float32) + step_bias),
            beta=nn.sigmoid(beta.astype(jnp.float32)),
        )
        outputs, cache = recurrence.delta_rule(inputs, conv_inputs, spec.conv_width - 1, cache)
        normed = RMSNorm(self.norm_eps, name="norm")(outputs.astype(hidden.dtype))
        gated = constrain(jax.lax.collapse(normed, 2), COLUMNS) * nn.silu(gate)
        return Linear(hidden.shape[-1], name="output")(gated), cache

    @nn.nowrap
    def _projections(self, hidden: Hidden) -> list[Array]:
        spec = self.spec
        widths = {
            "qkv": spec.conv_channels,
            "z": spec.value_heads * spec.value_size,
            "beta": spec.value_heads,
            "time_step": spec.value_heads,
        }
        return [Linear(width, name=name)(hidden) for name, width in widths.items()]

    @nn.nowrap
    def _interleaved_projections(self, hidden: Hidden) -> list[Array]:
        spec = self.spec
        heads_per_key = spec.value_heads // spec.key_heads

        def parts(name: str, widths: list[int]) -> list[Array]:
            """Takes a projection apart, in which each key head has parts of these widths."""
            projected = Linear(spec.key_heads * sum(widths), name=name)(hidden)
            by_head = projected.reshape(*hidden.shape[:2], spec.key_heads, -1)
            return [jax.lax.collapse(part, 2) for part in jnp.split(by_head, np.cumsum(widths[:-1]), axis=-1)]

        *qkv, gate = parts("qkvz", [spec.key_size] * 2 + [heads_per_key * spec.value_size] * 2)
        return [jnp.concatenate(qkv, axis=-1), gate, *parts("beta_time_step", [heads_per_key] * 2)]

    @nn.nowrap
    def _heads(self, convolved: Channels) -> list[Array]:
        """Returns a query, a key and a value for each value head."""
        spec = self.spec
        key_width = spec.key_heads * spec.key_size
        query, key, value = jnp.split(nn.silu(convolved), [key_width, 2 * key_width], axis=-1)

        def unit_heads(channels: Channels, length: float) -> Array:
            heads = channels.reshape(*convolved.shape[:2], spec.key_heads, -1).astype(jnp.float32)
            heads *= length * jax.lax.rsqrt(jnp.square(heads).sum(-1, keepdims=True) + 1e-6)
            return jnp.repeat(heads.astype(channels.dtype), spec.value_heads // spec.key_heads, axis=2)

        value = value.reshape(*convolved.shape[:2], spec.value_heads, -1)
        return [constrain(part, HEADS) for part in (unit_heads(query, spec.key_size**-0.5), unit_heads(key, 1), value)]
