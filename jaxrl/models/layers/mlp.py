"""Defines the gated MLP, which computes in the type of its input."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
from jaxtyping import Array

from jaxrl.models.layers.linear import Hidden, Linear, apply_projections
from jaxrl.models.spec import Activation
from jaxrl.sharding.rules import COLUMNS, constrain

ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": nn.silu,
    "tanh_gelu": functools.partial(nn.gelu, approximate=True),
}


# Recomputing this is cheaper than keeping its intermediate values, which are the widest in a layer.
@functools.partial(jax.checkpoint, static_argnums=0)
def gated(activation: Activation, gate: Array, up: Array) -> Array:
    return ACTIVATIONS[activation](gate) * up


class MLP(nn.Module):
    width: int
    use_bias: bool
    is_fused: bool = False
    activation: Activation = "silu"

    @nn.compact
    def __call__(self, hidden: Hidden) -> Hidden:
        projected = apply_projections(self, "gate_up", [self.width] * 2, self.use_bias, hidden, is_fused=self.is_fused)
        gate, up = (constrain(part, COLUMNS) for part in projected)
        return Linear(hidden.shape[-1], self.use_bias, name="down")(gated(self.activation, gate, up))
