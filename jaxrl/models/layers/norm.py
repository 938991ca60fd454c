"""Defines the RMS norm, which takes its statistics in float32 and returns the type of its input."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array


class RMSNorm(nn.Module):
    eps: float

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, inputs.shape[-1:])
        in_float32 = inputs.astype(jnp.float32)
        normed = in_float32 * jax.lax.rsqrt(jnp.square(in_float32).mean(-1, keepdims=True) + self.eps)
        return normed.astype(inputs.dtype) * scale.astype(inputs.dtype)
