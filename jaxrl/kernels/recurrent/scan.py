"""Carries a few matrices from chunk to chunk, forwards and backwards. It is the only sequential part of a pack.

The matrices are stacked along their rows, and a token's key is spread over the same rows, with zeros for the matrices
that it does not read or write. The gradient is written out, so that all that can be is computed outside the loops.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxrl.kernels.matmul import contract
from jaxrl.kernels.recurrent.delta_rule import WORTH_KEEPING

Roots = Float[Array, "*chunks heads rows value_dim"]
PerToken = Float[Array, "*chunks heads tokens value_dim"]


class ScanInputs(NamedTuple):
    key: Float[Array, "*chunks heads tokens key_dim"]
    value: PerToken
    solver: Float[Array, "*chunks heads tokens tokens"]
    reading: Float[Array, "*chunks heads tokens roots"]
    """The weight of each matrix before a chunk in what a token recalls."""
    writing: Float[Array, "*chunks heads tokens roots"]
    """The weight of a token's correction in each matrix after its chunk."""
    carry: Float[Array, "*chunks heads roots roots"]
    """The weight of each matrix before a chunk in each matrix after it."""


@jax.custom_vjp
def scan_chunks(inputs: ScanInputs) -> tuple[Roots, PerToken]:
    """Returns the matrices that each chunk starts with, and each token's correction. The carry stays in float32."""
    return _forward(inputs)[0]


def spread(vectors: Float[Array, "*tokens dim"], weights: Float[Array, "*tokens roots"]) -> Array:
    """Returns each vector once for each root, side by side, times its weight for that root."""
    parts = [(weight[..., None] * vectors).astype(vectors.dtype) for weight in jnp.unstack(weights, axis=-1)]
    return jnp.concatenate(parts, axis=-1)


def _forward(inputs: ScanInputs) -> tuple[tuple[Roots, PerToken], tuple]:
    dtype = inputs.value.dtype

    def step(roots: Roots, chunk: ScanInputs) -> tuple[Roots, Any]:
        rounded = roots.astype(dtype)
        recalled = contract("htr,hrv->htv", spread(chunk.key, chunk.reading), rounded)
        errors = (chunk.value - recalled).astype(dtype)
        corrections = contract("hij,hjv->hiv", chunk.solver, errors, dtype)
        written = contract("htr,htv->hrv", spread(chunk.key, chunk.writing), corrections, dtype)
        return _mixed(chunk.carry, roots) + written, (rounded, errors)

    _, (roots, errors) = jax.lax.scan(step, _zeros(inputs), inputs, unroll=_unroll())
    roots = checkpoint_name(roots, WORTH_KEEPING)
    errors = checkpoint_name(errors, WORTH_KEEPING)
    corrections = contract("chij,chjv->chiv", inputs.solver, errors, dtype)
    return (roots, corrections), (inputs, roots, errors, corrections)


def _backward(saved: tuple, cotangents: tuple[Roots, PerToken]) -> tuple[ScanInputs]:
    inputs, roots, errors, corrections = saved
    dtype = inputs.value.dtype

    def step(d_after: Roots, sliced: tuple) -> tuple[Roots, Any]:
        chunk, (d_roots, d_corrections) = sliced
        rounded = d_after.astype(dtype)
        through_roots = contract("htr,hrv->htv", spread(chunk.key, chunk.writing), rounded)
        d_corrections = (d_corrections + through_roots).astype(dtype)
        d_errors = contract("hij,hiv->hjv", chunk.solver, d_corrections, dtype)
        through_errors = contract("htr,htv->hrv", spread(chunk.key, chunk.reading), d_errors, dtype)
        return _mixed(chunk.carry.mT, d_after) + d_roots - through_errors, (rounded, d_corrections)

    sliced = inputs, cotangents
    _, (d_after, d_corrections) = jax.lax.scan(step, _zeros(inputs), sliced, reverse=True, unroll=_unroll())
    d_errors = contract("chij,chiv->chjv", inputs.solver, d_corrections, dtype)

    def through_spread(weights: Array, left: PerToken, right: Roots) -> tuple[Array, Array]:
        _, backward = jax.vjp(spread, inputs.key, weights)
        return backward(contract("chtv,chrv->chtr", left, right, dtype))

    d_key_read, d_reading = through_spread(inputs.reading, -d_errors, roots)
    d_key_written, d_writing = through_spread(inputs.writing, corrections, d_after)
    by_root = (array.reshape(*inputs.carry.shape[:3], -1) for array in (d_after, roots))
    gradients = ScanInputs(
        key=d_key_read + d_key_written,
        value=d_errors,
        solver=contract("chiv,chjv->chij", d_corrections, errors, dtype),
        reading=d_reading,
        writing=d_writing,
        carry=contract("chan,chbn->chab", *by_root),
    )
    return (gradients,)


scan_chunks.defvjp(_forward, _backward)


def _unroll() -> int:
    # The matrices cannot be mixed in place. With two steps a turn, they go back and forth instead of being copied.
    return 1 if jax.default_backend() == "cpu" else 2


def _zeros(inputs: ScanInputs) -> Roots:
    _, heads, _, key_dim = inputs.key.shape
    return jnp.zeros((heads, inputs.carry.shape[-1] * key_dim, inputs.value.shape[-1]))


def _mixed(weights: Float[Array, "heads roots roots"], roots: Roots) -> Roots:
    heads, count, _ = weights.shape
    by_root = roots.reshape(heads, 1, count, -1)
    terms = (weights[:, :, root, None] * by_root[:, :, root] for root in range(count))
    return functools.reduce(jnp.add, terms).reshape(roots.shape)
