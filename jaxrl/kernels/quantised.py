"""Holds matrices, or stacks of them, in four or eight bits a weight, and expands them only to multiply."""

import math
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8
from jaxtyping import Int8 as Int8Array

from jaxrl.kernels.matmul import FEW_ROWS, contract, project

_BLOCK = 64


def _levels() -> np.ndarray:
    """Returns 16 evenly spaced quantiles of a normal distribution, with an exact 0, scaled to reach -1 and 1."""
    last = 1 - (1 / 32 + 1 / 30) / 2
    shares = [*np.linspace(1 - last, 0.5, 8), *np.linspace(0.5, last, 9)[1:]]
    quantiles = np.array([statistics.NormalDist().inv_cdf(share) for share in shares])
    return (quantiles / quantiles[-1]).astype(np.float32)


class NF4(struct.PyTreeNode):
    """QLoRA's NormalFloat (arXiv:2305.14314): each block of 64 inputs is its largest magnitude times 16 levels."""

    codes: UInt8[Array, "*stack out in/2"]
    scales: Float[Array, "*stack out blocks"]

    @staticmethod
    @jax.jit
    def of(weight: Float[Array, "*stack out in"]) -> "NF4":
        blocks = weight.astype(jnp.float32).reshape(*weight.shape[:-1], -1, math.gcd(weight.shape[-1], _BLOCK))
        scales = jnp.abs(blocks).max(-1)
        levels = _levels()
        borders = scales[..., None, None] * (levels[1:] + levels[:-1]) / 2
        codes = (blocks[..., None] > borders).sum(-1, jnp.uint8).reshape(*weight.shape[:-1], -1, 2)
        return NF4(codes[..., 0] << 4 | codes[..., 1], scales)

    def expand(self, dtype: DTypeLike) -> Float[Array, "*stack out in"]:
        codes = (self.codes[..., None] >> jnp.array([4, 0], jnp.uint8)) & 15
        levels = jnp.asarray(_levels()).at[codes].get(mode="promise_in_bounds").reshape(*self.scales.shape, -1)
        return jax.lax.collapse(levels * self.scales[..., None], -2).astype(dtype)


class Int8(struct.PyTreeNode):
    """Paddle's `wint8`: symmetric, with one scale for each output."""

    codes: Int8Array[Array, "*stack out in"]
    scales: Float[Array, "*stack out"]

    @staticmethod
    def of(weight: Float[Array, "*stack out in"]) -> "Int8":
        in_float32 = weight.astype(jnp.float32)
        peaks = jnp.abs(in_float32).max(-1)
        # XLA would turn a division by a constant into a multiplication, which can differ in the last bit.
        scales = peaks / jnp.where(peaks > 0, 127.0, 1.0)
        codes = jax.lax.round(
            in_float32 / jnp.where(peaks > 0, scales, 1)[..., None], jax.lax.RoundingMethod.AWAY_FROM_ZERO
        )
        return Int8(jnp.clip(codes, -127, 127).astype(jnp.int8), scales.astype(weight.dtype))

    def expand(self, dtype: DTypeLike) -> Float[Array, "*stack out in"]:
        return self.codes.astype(dtype) * self.scales[..., None].astype(dtype)


Quantised = NF4 | Int8
Matrix = Array | Quantised


def expanded(weight: Matrix, dtype: DTypeLike) -> Float[Array, "*stack out in"]:
    return weight.expand(dtype) if isinstance(weight, Quantised) else weight.astype(dtype)


@jax.custom_vjp
def project_quantised(inputs: Float[Array, "packs tokens in"], weight: Quantised) -> Float[Array, "packs tokens out"]:
    """Returns `inputs @ weight.T`, with a gradient for `inputs` only.

    The barriers make each expansion wait for its other operand, so XLA cannot do them all early and keep them.
    """
    inputs, weight = jax.lax.optimization_barrier((inputs, weight))
    if isinstance(weight, Int8) and jax.default_backend() == "cpu" and math.prod(inputs.shape[:2]) <= FEW_ROWS:
        return (_project_in_int8(inputs, weight.codes) * weight.scales).astype(inputs.dtype)
    if isinstance(weight, Int8):
        # Scaling afterwards lets an accelerator convert the codes inside the product.
        return (project(inputs, weight.codes.astype(inputs.dtype), jnp.float32) * weight.scales).astype(inputs.dtype)
    return project(inputs, weight.expand(inputs.dtype), inputs.dtype)


def _project_in_int8(inputs: Float[Array, "packs tokens in"], codes: Int8Array[Array, "out in"]) -> Array:
    """Multiplies without widening the weights, which takes a CPU longer than a product with few rows.

    Each input is written as two int8 digits. One would lose the small channels beside a model's few huge ones.
    """
    in_float32 = inputs.astype(jnp.float32)
    unit = jnp.maximum(jnp.abs(in_float32).max(-1, keepdims=True), 1e-30) / 127
    high = jnp.round(in_float32 / unit)
    low = jnp.round((in_float32 / unit - high) * 254)
    digits = jnp.concatenate([high, low], axis=1).astype(jnp.int8)
    high_product, low_product = jnp.split(project(digits, codes, jnp.int32), 2, axis=1)
    return (high_product + low_product / 254) * unit


def _backward(weight: Quantised, cotangent: Float[Array, "packs tokens out"]) -> tuple[Array, None]:
    cotangent, weight = jax.lax.optimization_barrier((cotangent, weight))
    rows = contract("to,oi->ti", jax.lax.collapse(cotangent, 0, 2), weight.expand(cotangent.dtype), cotangent.dtype)
    return rows.reshape(*cotangent.shape[:2], -1), None


project_quantised.defvjp(lambda inputs, weight: (project_quantised(inputs, weight), weight), _backward)
