"""Frozen matrices in four bits a weight, expanded only while they are multiplied."""

import math
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8

from jaxrl.kernels.matmul import contract, project

_BLOCK = 64


def _levels() -> np.ndarray:
    """Sixteen evenly spaced quantiles of a normal distribution, with an exact 0, scaled to reach -1 and 1."""
    last = 1 - (1 / 32 + 1 / 30) / 2
    shares = [*np.linspace(1 - last, 0.5, 8), *np.linspace(0.5, last, 9)[1:]]
    quantiles = np.array([statistics.NormalDist().inv_cdf(share) for share in shares])
    return (quantiles / quantiles[-1]).astype(np.float32)


class NF4(struct.PyTreeNode):
    """QLoRA's NormalFloat (arXiv:2305.14314): each block of 64 inputs is its largest magnitude times 16 levels."""

    codes: UInt8[Array, "out in/2"]
    scales: Float[Array, "out blocks"]

    @staticmethod
    @jax.jit
    def of(weight: Float[Array, "out in"]) -> "NF4":
        blocks = weight.astype(jnp.float32).reshape(len(weight), -1, math.gcd(weight.shape[1], _BLOCK))
        scales, levels = jnp.abs(blocks).max(-1), _levels()
        borders = scales[..., None, None] * (levels[1:] + levels[:-1]) / 2
        codes = (blocks[..., None] > borders).sum(-1, jnp.uint8).reshape(len(weight), -1, 2)
        return NF4(codes[..., 0] << 4 | codes[..., 1], scales)

    def expand(self, dtype: DTypeLike) -> Float[Array, "out in"]:
        codes = (self.codes[..., None] >> jnp.array([4, 0], jnp.uint8)) & 15
        levels = jnp.asarray(_levels()).at[codes].get(mode="promise_in_bounds").reshape(*self.scales.shape, -1)
        return jax.lax.collapse(levels * self.scales[..., None], 1).astype(dtype)


@jax.custom_vjp
def project_quantised(inputs: Float[Array, "packs tokens in"], weight: NF4) -> Float[Array, "packs tokens out"]:
    """The barriers make each expansion wait for its other operand, so XLA cannot do them all early and keep them."""
    inputs, weight = jax.lax.optimization_barrier((inputs, weight))
    return project(inputs, weight.expand(inputs.dtype), inputs.dtype)


def _backward(weight: NF4, cotangent: Float[Array, "packs tokens out"]) -> tuple[Array, None]:
    cotangent, weight = jax.lax.optimization_barrier((cotangent, weight))
    rows = contract("to,oi->ti", jax.lax.collapse(cotangent, 0, 2), weight.expand(cotangent.dtype), cotangent.dtype)
    return rows.reshape(*cotangent.shape[:2], -1), None


project_quantised.defvjp(lambda inputs, weight: (project_quantised(inputs, weight), weight), _backward)
