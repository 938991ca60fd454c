"""Applies experts with a library's grouped product, which multiplies only the rows that chose each."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.kernels.fused_attention import import_tokamax
from jaxrl.kernels.matmul import zeros_after

Rows = Float[Array, "tokens hidden"]
Stack = Float[Array, "experts out in"]
# Takes rows that are sorted by expert, the experts' matrices and each expert's count of rows; returns the products.
GroupedProduct = Callable[[Rows, Stack, Int[Array, "experts"]], Rows]
_TILE_ROWS = 128
# Up to this many choices go through in one round, without a loop.
_FEW_CHOICES = 2**15


def _tokamax(rows: Rows, stack: Stack, counts: Array) -> Rows:
    return import_tokamax().ragged_dot(rows, stack.swapaxes(1, 2), counts, implementation="mosaic")


def _megablox(rows: Rows, stack: Stack, counts: Array) -> Rows:
    from jax.experimental.pallas.ops.tpu import megablox

    # The backward pass swaps the two widths, and keeps the tiles.
    width = math.gcd(*stack.shape[1:], 1024)
    tiles = math.gcd(len(rows), 512), max(width, 128), max(width, 128)
    interpret = jax.default_backend() == "cpu"
    return megablox.gmm(rows, stack, counts, rows.dtype, tiles, transpose_rhs=True, interpret=interpret)


PRODUCTS: dict[str, GroupedProduct] = {"tokamax": _tokamax, "megablox": _megablox}


def round_size(choices: int, held: int, experts: int) -> int:
    """Returns how many sorted choices are multiplied at once: a little more than those of the `held` experts."""
    wanted = min(choices, max(_FEW_CHOICES, 1.25 * choices * held / experts))
    return math.ceil(wanted / _TILE_ROWS) * _TILE_ROWS


def grouped_experts(
    kernel: str,
    rows: Rows,
    gates: Float[Array, "tokens k"],
    chosen: Int[Array, "tokens k"],
    stacks: Sequence[Stack],
    size: int,
) -> Rows:
    """Returns the float32 sum over each token's experts. A choice that is out of range adds nothing.

    `stacks` are the gate, up and down matrices, and `size` is the number of choices in a round.
    """
    held = len(stacks[0])
    choices = jnp.where((chosen >= 0) & (chosen < held), chosen, held).ravel()
    order = jnp.pad(jnp.argsort(choices), (0, -len(choices) % size))
    ends = (choices <= jnp.arange(held)[:, None]).sum(1)
    one_round = functools.partial(_round, PRODUCTS[kernel], size)
    if len(order) == size:
        return jax.checkpoint(one_round)(0, (order, ends), (rows, gates, stacks))
    rounds = -(-ends[-1] // size)
    return _sum_of_rounds(one_round, rounds, (order, ends), (rows, gates, stacks))


def _round(product: GroupedProduct, size: int, index: Any, sorting: tuple, operands: tuple) -> Rows:
    order, ends = sorting
    rows, gates, (gate, up, down) = operands
    choices = jax.lax.dynamic_slice_in_dim(order, index * size, size)
    tokens = choices // gates.shape[1]
    ends = jnp.clip(ends - index * size, 0, size)
    counts = jnp.diff(ends, prepend=0)

    def zero_unused(values: Array) -> Array:
        """Zeroes the rows past the last group, which a kernel leaves unwritten in its result and its gradient."""
        return jnp.where(jnp.arange(size)[:, None] < ends[-1], values, 0)

    inputs = zero_unused(rows[tokens])
    gated = jax.nn.silu(zero_unused(product(inputs, gate, counts))) * zero_unused(product(inputs, up, counts))
    gated = zero_unused(gated * gates.ravel()[choices, None]).astype(rows.dtype)
    return zeros_after(gated, rows, jnp.float32).at[tokens].add(zero_unused(product(gated, down, counts)))


# A loop whose length depends on data has no automatic gradient. The one below recomputes each round.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_of_rounds(one_round: Callable, rounds: Array, sorting: tuple, operands: tuple) -> Rows:
    zeros = zeros_after(rounds, operands[0], jnp.float32)
    return jax.lax.fori_loop(0, rounds, lambda index, sums: sums + one_round(index, sorting, operands), zeros)


def _backward(one_round: Callable, saved: tuple, cotangent: Rows) -> tuple:
    rounds, sorting, operands = saved

    def add_round(index: Array, grads: tuple) -> tuple:
        _, pull_back = jax.vjp(functools.partial(one_round, index, sorting), operands)
        return jax.tree.map(jnp.add, grads, *pull_back(cotangent))

    return None, None, jax.lax.fori_loop(0, rounds, add_round, zeros_after(cotangent, operands))


_sum_of_rounds.defvjp(lambda *inputs: (_sum_of_rounds(*inputs), inputs[1:]), _backward)
