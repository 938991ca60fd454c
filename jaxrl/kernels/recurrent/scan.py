"""Carries a few matrices from chunk to chunk, forwards and backwards. It is the only sequential part of a pack.

The matrices are stacked along their rows, and a token's key is spread over the same rows, with zeros for the matrices
that it does not read or write. The gradient is written out, so that all that can be is computed outside the loops.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxrl.kernels.matmul import contract
from jaxrl.kernels.recurrent.delta_rule import WORTH_KEEPING

Roots = Float[Array, "*chunks heads rows value_dim"]
PerToken = Float[Array, "*chunks heads tokens value_dim"]


class ScanInputs(NamedTuple):
    reading_key: Float[Array, "*chunks heads tokens rows"]
    writing_key: Float[Array, "*chunks heads tokens rows"]
    value: PerToken
    solver: Float[Array, "*chunks heads tokens tokens"]
    carry: Float[Array, "*chunks heads roots roots"]
    """The weight of each matrix before a chunk in each matrix after it."""


@jax.custom_vjp
def scan_chunks(inputs: ScanInputs) -> tuple[Roots, PerToken]:
    """Returns the matrices that each chunk starts with, and each token's correction. The carry stays in float32."""
    return _forward(inputs)[0]


def _forward(inputs: ScanInputs) -> tuple[tuple[Roots, PerToken], tuple]:
    dtype = inputs.value.dtype

    def step(roots: Roots, chunk: ScanInputs) -> tuple[Roots, tuple[Roots, PerToken]]:
        rounded = roots.astype(dtype)
        errors = (chunk.value - contract("htr,hrv->htv", chunk.reading_key, rounded)).astype(dtype)
        corrections = contract("hij,hjv->hiv", chunk.solver, errors, dtype)
        return _mixed(chunk.carry, roots) + contract("htr,htv->hrv", chunk.writing_key, corrections), (rounded, errors)

    _, (roots, errors) = jax.lax.scan(step, _zeros(inputs), inputs)
    roots = checkpoint_name(roots, WORTH_KEEPING)
    errors = checkpoint_name(errors, WORTH_KEEPING)
    corrections = contract("chij,chjv->chiv", inputs.solver, errors, dtype)
    return (roots, corrections), (inputs, roots, errors, corrections)


def _backward(saved: tuple, cotangents: tuple[Roots, PerToken]) -> tuple[ScanInputs]:
    inputs, roots, errors, corrections = saved
    dtype = inputs.value.dtype

    def step(d_after: Roots, sliced: tuple) -> tuple[Roots, tuple[Roots, PerToken]]:
        chunk, (d_roots, d_corrections) = sliced
        rounded = d_after.astype(dtype)
        d_corrections = (d_corrections + contract("htr,hrv->htv", chunk.writing_key, rounded)).astype(dtype)
        d_errors = contract("hij,hiv->hjv", chunk.solver, d_corrections, dtype)
        d_before = _mixed(chunk.carry.mT, d_after) + d_roots - contract("htr,htv->hrv", chunk.reading_key, d_errors)
        return d_before, (rounded, d_corrections)

    _, (d_after, d_corrections) = jax.lax.scan(step, _zeros(inputs), (inputs, cotangents), reverse=True)
    d_errors = contract("chij,chiv->chjv", inputs.solver, d_corrections, dtype)
    by_root = (array.reshape(*inputs.carry.shape[:3], -1) for array in (d_after, roots))
    gradients = ScanInputs(
        reading_key=contract("chtv,chrv->chtr", -d_errors, roots, dtype),
        writing_key=contract("chtv,chrv->chtr", corrections, d_after, dtype),
        value=d_errors,
        solver=contract("chiv,chjv->chij", d_corrections, errors, dtype),
        carry=contract("chan,chbn->chab", *by_root),
    )
    return (gradients,)


scan_chunks.defvjp(_forward, _backward)


def _zeros(inputs: ScanInputs) -> Roots:
    _, heads, _, rows = inputs.reading_key.shape
    return jnp.zeros((heads, rows, inputs.value.shape[-1]))


def _mixed(weights: Float[Array, "heads roots roots"], roots: Roots) -> Roots:
    heads, count, _ = weights.shape
    by_root = roots.reshape(heads, 1, count, -1)
    terms = (weights[:, :, root, None] * by_root[:, :, root] for root in range(count))
    return functools.reduce(jnp.add, terms).reshape(roots.shape)
