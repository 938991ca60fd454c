"""Multiplies matrices at the precision that their types promise."""

import functools
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

# Up to this many rows, a product on the CPU is bound by reading the weights rather than by arithmetic.
FEW_ROWS = 128


def contract(subscripts: str, left: Array, right: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """Computes an einsum with a result in `dtype`.

    Left to its default, an accelerator rounds float32 inputs to fewer bits.
    """
    if jax.default_backend() == "cpu" and left.dtype == right.dtype == jnp.bfloat16:
        return _bfloat16_on_cpu(subscripts, left, right).astype(dtype)
    precision = jax.lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _bfloat16_on_cpu(subscripts: str, left: Array, right: Array) -> Array:
    """Multiplies two bfloat16 inputs to a float32 result, in the backward pass too.

    XLA uses a processor's bfloat16 instructions only for these types. JAX's own gradient would multiply by a float32
    cotangent, and so would not use them.
    """
    left_axes, right_axes, result_axes = re.split(",|->", subscripts)
    # XLA also widens both inputs unless the summed axes of the left one come last in memory.
    summed_last = "".join(sorted(left_axes, key=lambda axis: axis not in result_axes))
    if summed_last != left_axes:
        left = _row_major(jnp.einsum(f"{left_axes}->{summed_last}", left))
    return jnp.einsum(f"{summed_last},{right_axes}->{result_axes}", left, right, preferred_element_type=jnp.float32)


def _row_major(array: Array) -> Array:
    """Makes XLA store `array` with its axes in order. It may lay out a matrix in either order, but not a vector."""
    if jax.sharding.get_abstract_mesh().size > 1:  # Devices would have to exchange their parts to flatten it.
        return jax.lax.optimization_barrier(array)
    return jax.lax.optimization_barrier(array.ravel()).reshape(array.shape)


def _backward(subscripts: str, operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    left_axes, right_axes, result_axes = re.split(",|->", subscripts)
    left, right = operands
    cotangent = cotangent.astype(jnp.bfloat16)
    d_left = contract(f"{result_axes},{right_axes}->{left_axes}", cotangent, right, jnp.bfloat16)
    return d_left, contract(f"{result_axes},{left_axes}->{right_axes}", cotangent, left, jnp.bfloat16)


_bfloat16_on_cpu.defvjp(lambda subscripts, *operands: (_bfloat16_on_cpu(subscripts, *operands), operands), _backward)


def project(
    inputs: Float[Array, "packs tokens in"], weight: Float[Array, "out in"], dtype: DTypeLike
) -> Float[Array, "packs tokens out"]:
    """Returns `inputs @ weight.T`."""
    # With more than two axes, XLA copies an operand into transposed order for the gradient.
    rows = jax.lax.collapse(inputs, 0, 2)
    if jax.default_backend() == "cpu" and len(rows) <= FEW_ROWS:
        # XLA repacks a product's right operand at every call, so the weights go on the left.
        product = jax.lax.optimization_barrier(contract("oi,ti->ot", weight, rows, dtype)).T
    else:
        product = contract("ti,oi->to", rows, weight, dtype)
    return product.reshape(*inputs.shape[:2], -1)


def materialised(array: Array) -> Array:
    """Makes XLA compute `array` once.

    On the CPU, it would otherwise do so again for each element that a gather or a broadcast makes of it.
    """
    return jax.lax.optimization_barrier(array) if jax.default_backend() == "cpu" else array


def zeros_after(dependency: Array, like: Any, dtype: DTypeLike | None = None) -> Any:
    """Returns a tree of zeros that is made only once `dependency` is there.

    XLA would otherwise fill the sums of every layer's loop at the start of the program, and hold them all.
    """
    zero, _ = jax.lax.optimization_barrier((jnp.zeros(()), dependency))
    return jax.tree.map(lambda leaf: jnp.full(leaf.shape, zero, dtype or leaf.dtype), like)
