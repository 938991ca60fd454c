"""Sends each token through the experts that it chose. None is dropped, however uneven the choices are.

Choices are sorted by expert. A library's grouped product takes them as they are. For the plain kernel here, each
expert's share is padded to whole tiles. A loop goes through the tiles that exist, so work follows the tokens and not
the number of experts, and memory is that of one round of tiles.
"""

import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jaxtyping import Array, Float, Int

from jaxrl.kernels.expert_weights import ExpertAdapter, ExpertLinear, ExpertWeights, accumulated, differentiated
from jaxrl.kernels.grouped_experts import grouped_experts, round_size
from jaxrl.kernels.matmul import contract, zeros_after
from jaxrl.kernels.quantised import Quantised
from jaxrl.sharding.mesh import AXES, BATCH_AXES
from jaxrl.sharding.rules import BATCH, fit, per_device

ExpertKernel = Literal["plain", "tokamax", "megablox"]
Rows = Float[Array, "tokens hidden"]
Gates = Float[Array, "tokens k"]
Chosen = Int[Array, "tokens k"]
# An accelerator takes this many tokens a shard through every expert in about twice the time that it takes to read them.
_FEW_TOKENS = 512


class _Batched:
    """The dispatch of rows that are `[experts, tokens, width]`."""

    def multiply(self, rows: Array, stack: Array) -> Array:
        return contract("eti,eoi->eto", rows, stack, rows.dtype)

    def look_up(self, vectors: Array) -> Array:
        return vectors[:, None]


class Tiling(NamedTuple):
    """How many rows a tile has, and how many tiles are multiplied in one round of the loop."""

    rows: int
    per_round: int

    @classmethod
    def of(cls, choices: int, held: int, experts: int) -> "Tiling":
        """Picks the sizes for `choices` among `experts`, of which this device has `held`.

        One tile is large enough for all the tokens of a fairly busy expert.
        """
        is_cpu = jax.default_backend() == "cpu"
        load = choices / experts
        rows = min(math.ceil(1.25 * load / 8) * 8, 256 if is_cpu else 512)
        # A CPU is busy with one tile. An accelerator waits for the host after each round, so it takes few.
        per_round = 1 if is_cpu else min(held * math.ceil(load / rows), max(2**14 // rows, 1))
        return cls(rows, per_round)


def decodes_densely(kernel: ExpertKernel, tokens: int, *, is_cpu: bool) -> bool:
    """Whether a decode step takes its `tokens` through every expert.

    A loop over tiles would wait for the host in every layer, and tokamax would transpose a copy of the weights.
    """
    return not is_cpu and kernel != "megablox" and tokens <= _FEW_TOKENS


def apply_experts(
    hidden: Float[Array, "packs tokens hidden"],
    gates: Array,
    chosen: Array,
    experts: ExpertWeights,
    kernel: ExpertKernel = "plain",
    *,
    is_decoding: bool = False,
) -> Float[Array, "packs tokens hidden"]:
    """Returns the gated sum of each token's chosen experts.

    Devices along `expert` pool their tokens, apply the experts that each holds, and hand the sums back.
    """
    mesh = jax.sharding.get_abstract_mesh()
    expert_count = experts.size
    is_one_device = mesh.empty or mesh.size == 1
    batch = fit(BATCH, hidden.shape, mesh) if not is_one_device else jax.P(None)
    is_split = batch[0] is not None
    is_quantised = any(isinstance(linear.weight, Quantised) for linear in experts.projections)
    is_cpu = jax.default_backend() == "cpu"
    usable_kernel: ExpertKernel = "plain" if is_quantised else kernel
    is_dense = is_decoding and decodes_densely(usable_kernel, hidden.shape[1], is_cpu=is_cpu)
    is_grouped = kernel != "plain" and not (is_quantised or is_dense) and (is_one_device or is_split)

    def mix(hidden: Array, gates: Array, chosen: Array, experts: ExpertWeights) -> Array:
        rows, gates, chosen = (jax.lax.collapse(array, 0, 2) for array in (hidden, gates, chosen))
        if is_grouped:
            size = round_size(chosen.size, experts.size, expert_count)
            sums = grouped_experts(kernel, rows, gates, chosen, experts, size)
        elif is_dense:
            sums = plain_experts(rows, gates, chosen, experts)
        else:
            sums = tiled_experts(rows, gates, chosen, experts, Tiling.of(chosen.size, experts.size, expert_count))
        return sums.reshape(hidden.shape).astype(hidden.dtype)

    if not is_split:
        return mix(hidden, gates, chosen, experts)
    # XLA splits the plain kernel along `tensor` by itself, but cannot split a library's.
    splits_width = is_grouped and jax.tree.leaves(experts)[0].shape[1] % mesh.shape["tensor"] == 0

    def on_one_device(hidden: Array, gates: Array, chosen: Array, experts: ExpertWeights) -> Array:
        hidden, gates, chosen = jax.lax.all_gather((hidden, gates, chosen), "expert", tiled=True)
        first_expert = jax.lax.axis_index("expert") * experts.size
        if splits_width:
            experts = _with_one_output_bias(experts)
        sums = mix(hidden, gates, chosen - first_expert, experts)
        sums = jax.lax.psum_scatter(sums, "expert", tiled=True)
        return jax.lax.psum(sums, "tensor") if splits_width else sums

    specs = batch, batch, batch, _split_by_width(experts) if splits_width else jax.P("expert")
    return per_device(on_one_device, specs, batch, AXES if is_grouped else BATCH_AXES)(hidden, gates, chosen, experts)


def _split_by_width(experts: ExpertWeights) -> ExpertWeights:
    """Returns the spec of each leaf, where the devices along `tensor` share out the columns of every expert."""
    whole: Any = jax.P("expert")
    outputs: Any = jax.P("expert", "tensor")
    inputs: Any = jax.P("expert", None, "tensor")
    gate, up = (
        ExpertLinear(outputs, outputs, linear.adapter and ExpertAdapter(whole, outputs, whole))
        for linear in (experts.gate, experts.up)
    )
    down = ExpertLinear(inputs, whole, experts.down.adapter and ExpertAdapter(inputs, whole, whole))
    return experts.replace(gate=gate, up=up, down=down)


def _with_one_output_bias(experts: ExpertWeights) -> ExpertWeights:
    """Leaves the last bias to the first device along `tensor`, since the outputs of all are added up."""
    if experts.down.bias is None:
        return experts
    bias = jnp.where(jax.lax.axis_index("tensor") == 0, experts.down.bias, 0)
    return experts.replace(down=experts.down._replace(bias=bias))


def _batched(
    experts: ExpertWeights, rows: Float[Array, "experts tokens hidden"], gates: Float[Array, "experts tokens"]
) -> Float[Array, "experts tokens hidden"]:
    return experts(rows, gates, _Batched())


def plain_experts(rows: Rows, gates: Gates, chosen: Chosen, experts: ExpertWeights) -> Rows:
    """Sends every token through every expert. A choice that is out of range adds nothing."""
    rows, experts = jax.lax.optimization_barrier((rows, experts))
    weights = (jax.nn.one_hot(chosen, experts.size) * gates[..., None]).sum(1)
    return _batched(experts, jnp.broadcast_to(rows, (experts.size, *rows.shape)), weights.T).sum(0)


# A loop whose length depends on data has no automatic gradient. The one below recomputes each round.
@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def tiled_experts(rows: Rows, gates: Gates, chosen: Chosen, experts: ExpertWeights, tiling: Tiling) -> Rows:
    """Computes the same as `plain_experts`, but multiplies only what was chosen."""
    tiles = _Tiles.of(chosen, experts.size, tiling)

    def add_round(index: Array, sums: Rows) -> Rows:
        tile_experts, choices, tokens = tiles.round(index, tiling)
        operands = _operands(rows, gates, experts, tile_experts, choices, tokens)
        return sums.at[tokens].add(_batched(*operands), mode="drop")

    return jax.lax.fori_loop(0, tiles.rounds, add_round, zeros_after(tiles.rounds, rows, jnp.float32))


def _forward(rows: Any, gates: Any, chosen: Any, experts: Any, tiling: Tiling) -> tuple[Rows, tuple]:
    inputs = custom_vjp_primal_tree_values((rows, gates, chosen, experts))
    return tiled_experts(*inputs, tiling), (*inputs, differentiated(experts))


def _backward(tiling: Tiling, saved: tuple, cotangent: Rows) -> tuple:
    if isinstance(cotangent, SymbolicZero):
        return None, None, None, None
    rows, gates, chosen, experts, trained = saved
    tiles = _Tiles.of(chosen, experts.size, tiling)

    def add_round(index: Array, grads: tuple) -> tuple:
        tile_experts, choices, tokens = tiles.round(index, tiling)
        _, pull_back = jax.vjp(_batched, *_operands(rows, gates, experts, tile_experts, choices, tokens))
        d_rows, d_gates, d_experts = grads
        d_tile_experts, d_tile_rows, d_tile_gates = pull_back(cotangent.at[tokens].get(fill_value=0, mode="fill"))
        d_rows = d_rows.at[tokens].add(d_tile_rows, mode="drop")
        d_gates = d_gates.at[choices].add(d_tile_gates, mode="drop")
        d_experts = accumulated(functools.partial(_add_at, tile_experts), d_experts, d_tile_experts)
        return d_rows, d_gates, d_experts

    zeros = zeros_after(cotangent, (rows, gates.ravel(), trained), jnp.float32)
    d_rows, d_gates, d_experts = jax.lax.fori_loop(0, tiles.rounds, add_round, zeros)
    d_experts = jax.tree.map(lambda grad, leaf: grad.astype(leaf.dtype), d_experts, trained)
    return d_rows.astype(rows.dtype), d_gates.reshape(gates.shape), None, d_experts


tiled_experts.defvjp(_forward, _backward, symbolic_zeros=True)


class _Tiles(NamedTuple):
    order: Int[Array, "tokens k"]
    """The indices of all choices, sorted by expert."""
    load: Int[Array, "experts"]
    """How many tokens chose each expert."""
    tiles: Int[Array, "experts"]
    rounds: Int[Array, ""]

    @classmethod
    def of(cls, chosen: Chosen, experts: int, tiling: Tiling) -> "_Tiles":
        choices = jnp.where((chosen >= 0) & (chosen < experts), chosen, experts).ravel()
        load = jnp.bincount(choices, length=experts + 1)[:experts]
        tiles = -(-load // tiling.rows)
        order = jnp.argsort(choices).reshape(chosen.shape)
        rounds = -(-tiles.sum() // tiling.per_round)
        return cls(order, load, tiles, rounds)

    def round(self, index: Array, tiling: Tiling) -> tuple[Int[Array, "tiles"], Array, Array]:
        """Returns each tile's expert, and its rows' choices and tokens, which are out of range for padding."""
        tile = index * tiling.per_round + jnp.arange(tiling.per_round)
        ends = self.tiles.cumsum()
        tile_experts = jnp.minimum((ends <= tile[:, None]).sum(1), len(ends) - 1)
        rank_in_expert = (tile - (ends - self.tiles)[tile_experts])[:, None] * tiling.rows + jnp.arange(tiling.rows)
        places = (self.load.cumsum() - self.load)[tile_experts, None] + rank_in_expert
        is_real = rank_in_expert < self.load[tile_experts, None]
        choices = jnp.where(is_real, self.order.take(places, mode="clip"), self.order.size)
        return tile_experts, choices, choices // self.order.shape[1]


def _operands(
    rows: Rows, gates: Gates, experts: ExpertWeights, tile_experts: Array, choices: Array, tokens: Array
) -> tuple:
    def select_experts(stack: Array) -> Array:
        if len(tile_experts) == 1:
            return jax.lax.dynamic_slice_in_dim(stack, tile_experts[0], 1)
        return stack[tile_experts]

    return jax.tree.map(select_experts, experts), rows.take(tokens, 0, mode="clip"), gates.take(choices, fill_value=0)


def _add_at(tile_experts: Array, stack: Array, new: Array) -> Array:
    if len(tile_experts) > 1:
        return stack.at[tile_experts].add(new)
    # On a CPU, a scatter of whole matrices is several times slower than this.
    added = jax.lax.dynamic_slice_in_dim(stack, tile_experts[0], 1) + new
    return jax.lax.dynamic_update_slice_in_dim(stack, added, tile_experts[0], 0)
