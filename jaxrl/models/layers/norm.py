"""Defines the RMS norm, which takes its statistics in float32 and returns the type of its input."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array


def rms_normed(inputs: Array, eps: float) -> Array:
    """Returns the inputs in float32, scaled to a mean square of 1 along the last axis."""
    in_float32 = inputs.astype(jnp.float32)
    return in_float32 * jax.lax.rsqrt(jnp.square(in_float32).mean(-1, keepdims=True) + eps)


class RMSNorm(nn.Module):
    eps: float
    zero_centred: bool = False

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        initial = nn.initializers.zeros if self.zero_centred else nn.initializers.ones
        scale = self.param("scale", initial, inputs.shape[-1:])
        normed = rms_normed(inputs, self.eps)
        if self.zero_centred:
            # In bfloat16, the sum would lose most of a small weight's digits.
            return (normed * (1 + scale.astype(jnp.float32))).astype(inputs.dtype)
        return normed.astype(inputs.dtype) * scale.astype(inputs.dtype)
