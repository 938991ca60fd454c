"""Applies experts with a library's grouped product, which multiplies only the rows that chose each."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Float, Int

from jaxrl.kernels.expert_weights import ExpertLinear, ExpertWeights, accumulated, differentiated
from jaxrl.kernels.fused_attention import import_tokamax
from jaxrl.kernels.matmul import contract, zeros_after

Rows = Float[Array, "tokens hidden"]
Stack = Float[Array, "experts out in"]
# Takes rows that are sorted by expert, the experts' matrices and each expert's count of rows; returns the products.
GroupedProduct = Callable[[Rows, Stack, Int[Array, "experts"]], Rows]
_TILE_ROWS = 128
_TILE_COLUMNS = 128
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
    experts: ExpertWeights,
    size: int,
) -> Rows:
    """Returns the float32 sum over each token's experts. A choice that is out of range adds nothing.

    `size` is the number of choices in a round.
    """
    held = experts.size
    experts = experts.map(_with_rank_in_tiles)
    choices = jnp.where((chosen >= 0) & (chosen < held), chosen, held).ravel()
    order = jnp.pad(jnp.argsort(choices), (0, -len(choices) % size))
    ends = (choices <= jnp.arange(held)[:, None]).sum(1)
    one_round = functools.partial(_round, PRODUCTS[kernel], size)
    if len(order) == size:
        return jax.checkpoint(one_round)(0, (order, ends), (rows, gates, experts))
    rounds = -(-ends[-1] // size)
    return _sum_of_rounds(one_round, rounds, (order, ends), (rows, gates, experts))


def _with_rank_in_tiles(linear: ExpertLinear) -> ExpertLinear:
    """Pads an adapter's rank with zeros, since the kernels multiply whole tiles."""
    adapter = linear.adapter
    if adapter is None:
        return linear
    padding = 0, -adapter.a.shape[1] % _TILE_COLUMNS
    a = jnp.pad(adapter.a, ((0, 0), padding, (0, 0)))
    b = jnp.pad(adapter.b, ((0, 0), (0, 0), padding))
    return linear._replace(adapter=adapter._replace(a=a, b=b))


class _Sorted(NamedTuple):
    """The dispatch of `size` rows that are sorted by expert. Those past the last expert's give zeros."""

    product: GroupedProduct
    size: int
    ends: Int[Array, "experts"]

    def multiply(self, rows: Rows, stack: Stack) -> Rows:
        # A kernel leaves the unused rows unwritten, in its result and in its gradient.
        is_used = jnp.arange(self.size)[:, None] < self.ends[-1]
        outputs = self.product(jnp.where(is_used, rows, 0), stack, jnp.diff(self.ends, prepend=0))
        return jnp.where(is_used, outputs, 0)

    def look_up(self, vectors: Array) -> Array:
        # The gradient of a gather would add up an expert's rows in bfloat16.
        row_experts = (self.ends <= jnp.arange(self.size)[:, None]).sum(1)
        return contract("te,eo->to", jax.nn.one_hot(row_experts, len(vectors), dtype=vectors.dtype), vectors)


def _round(product: GroupedProduct, size: int, index: Any, sorting: tuple, operands: tuple) -> Rows:
    order, ends = sorting
    rows, gates, experts = operands
    choices = jax.lax.dynamic_slice_in_dim(order, index * size, size)
    tokens = choices // gates.shape[1]
    dispatch = _Sorted(product, size, jnp.clip(ends - index * size, 0, size))
    inputs = rows[tokens]
    outputs = experts(inputs, gates.ravel()[choices], dispatch)
    return zeros_after(inputs, rows, jnp.float32).at[tokens].add(outputs)


# A loop whose length depends on data has no automatic gradient. The one below recomputes each round.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum_of_rounds(one_round: Callable, rounds: Array, sorting: tuple, operands: tuple) -> Rows:
    zeros = zeros_after(rounds, operands[0], jnp.float32)
    return jax.lax.fori_loop(0, rounds, lambda index, sums: sums + one_round(index, sorting, operands), zeros)


def _forward(one_round: Callable, rounds: Any, sorting: Any, operands: Any) -> tuple[Rows, tuple]:
    inputs = custom_vjp_primal_tree_values((rounds, sorting, operands))
    return _sum_of_rounds(one_round, *inputs), (*inputs, differentiated(operands))


def _backward(one_round: Callable, saved: tuple, cotangent: Rows) -> tuple:
    if isinstance(cotangent, SymbolicZero):
        return None, None, None
    rounds, sorting, operands, trained = saved

    def add_round(index: Array, grads: tuple) -> tuple:
        _, pull_back = jax.vjp(functools.partial(one_round, index, sorting), operands)
        return accumulated(jnp.add, grads, *pull_back(cotangent))

    return None, None, jax.lax.fori_loop(0, rounds, add_round, zeros_after(cotangent, trained))


_sum_of_rounds.defvjp(_forward, _backward, symbolic_zeros=True)
