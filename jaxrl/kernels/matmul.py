"""Matrix products, at the precision that their types promise."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

# Up to this many rows, a product on the CPU is bound by reading the weights rather than by arithmetic.
_FEW_ROWS = 128


def contract(subscripts: str, left: Array, right: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """An einsum with a result in `dtype`. Left to its default, an accelerator rounds float32 inputs to fewer bits."""
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=dtype)


def project(
    inputs: Float[Array, "packs tokens in"], weight: Float[Array, "out in"], dtype: DTypeLike
) -> Float[Array, "packs tokens out"]:
    """Returns `inputs @ weight.T`."""
    if jax.default_backend() == "cpu" and inputs.shape[0] * inputs.shape[1] <= _FEW_ROWS:
        # XLA repacks a product's right operand at every call, so the weights go on the left.
        columns = jax.lax.optimization_barrier(jnp.moveaxis(inputs, 2, 0))
        product = jax.lax.optimization_barrier(contract("oi,ipt->opt", weight, columns, dtype))
        return jnp.moveaxis(product, 0, 2)
    return contract("pti,oi->pto", inputs, weight, dtype)
