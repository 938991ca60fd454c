"""Multiplies each channel of many tokens by a weight, with a gradient that is quick on a CPU too."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl.kernels.matmul import contract


def scale_channels(inputs: Float[Array, "packs tokens channels"], weights: Float[Array, "channels"]) -> Array:
    """Returns `inputs * weights` in float32."""
    multiply = _multiply_on_cpu if jax.default_backend() == "cpu" else jnp.multiply
    return multiply(inputs.astype(jnp.float32), weights.astype(jnp.float32))


@jax.custom_vjp
def _multiply_on_cpu(inputs: Array, weights: Array) -> Array:
    return inputs * weights


def _backward(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    inputs, weights = operands
    terms = jax.lax.collapse(cotangent * inputs, 0, 2)
    # XLA sums over rows ten times as fast by a product with ones, unless it sees that they are ones.
    ones, terms = jax.lax.optimization_barrier((jnp.ones((1, len(terms))), terms))
    return cotangent * weights, contract("ot,tc->oc", ones, terms)[0]


_multiply_on_cpu.defvjp(lambda inputs, weights: (inputs * weights, (inputs, weights)), _backward)
