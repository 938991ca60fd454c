"""Defines the gated (SwiGLU) MLP, which computes in the type of its input."""

import flax.linen as nn
import jax
from jaxtyping import Array

from jaxrl.models.layers.linear import Hidden, Linear, apply_projections
from jaxrl.sharding.rules import COLUMNS, constrain


# Recomputing this is cheaper than keeping its intermediate values, which are the widest in a layer.
@jax.checkpoint
def _swiglu(gate: Array, up: Array) -> Array:
    return nn.silu(gate) * up


class MLP(nn.Module):
    width: int
    use_bias: bool
    is_fused: bool = False

    @nn.compact
    def __call__(self, hidden: Hidden) -> Hidden:
        projected = apply_projections(self, "gate_up", [self.width] * 2, self.use_bias, hidden, is_fused=self.is_fused)
        gate, up = (constrain(part, COLUMNS) for part in projected)
        return Linear(hidden.shape[-1], self.use_bias, name="down")(_swiglu(gate, up))
