"""Defines what an expert computes. Kernels differ only in how they bring each row and its expert together."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from jaxrl.kernels.quantised import Matrix, expanded

# Joins the outputs of the gate and up projections.
Gating = Callable[[Array, Array], Array]


def swiglu(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate) * up


class Dispatch(Protocol):
    """Knows which expert each row belongs to."""

    def multiply(self, rows: Float[Array, "*rows in"], stack: Float[Array, "experts out in"]) -> Array:
        """Multiplies each row by its expert's matrix."""

    def look_up(self, vectors: Float[Array, "experts out"]) -> Array:
        """Returns the vector of each row's expert."""


class ExpertAdapter(NamedTuple):
    """A LoRA adapter for each expert."""

    a: Float[Array, "experts rank in"]
    b: Float[Array, "experts out rank"]
    scale: Float[Array, "experts 1"]


class ExpertLinear(NamedTuple):
    """One projection of every expert. The weight is `[experts, out, in]`."""

    weight: Matrix
    bias: Float[Array, "experts out"] | None = None
    adapter: ExpertAdapter | None = None

    def __call__(self, rows: Array, dispatch: Dispatch, bias_scale: Array | float = 1.0) -> Array:
        dtype = rows.dtype
        outputs = dispatch.multiply(rows, expanded(self.weight, dtype))
        if self.adapter:
            low_rank = dispatch.multiply(rows, self.adapter.a.astype(dtype)) * dispatch.look_up(self.adapter.scale)
            outputs += dispatch.multiply(low_rank.astype(dtype), self.adapter.b.astype(dtype))
        if self.bias is not None:
            outputs += (dispatch.look_up(self.bias) * bias_scale).astype(dtype)
        return outputs


class ExpertWeights(struct.PyTreeNode):
    """The experts' MLPs. Every leaf is stacked along its first axis."""

    gate: ExpertLinear
    up: ExpertLinear
    down: ExpertLinear
    gating: Gating = struct.field(pytree_node=False, default=swiglu)

    @property
    def size(self) -> int:
        return len(jax.tree.leaves(self)[0])

    @property
    def projections(self) -> tuple[ExpertLinear, ExpertLinear, ExpertLinear]:
        return self.gate, self.up, self.down

    def map(self, change: Callable[[ExpertLinear], ExpertLinear]) -> "ExpertWeights":
        return self.replace(gate=change(self.gate), up=change(self.up), down=change(self.down))

    def __call__(self, rows: Float[Array, "*rows hidden"], gates: Float[Array, "*rows"], dispatch: Dispatch) -> Array:
        """Returns each row's output times its gate, in float32."""
        gates = gates[..., None]
        # With the gates before the last product, the backward pass need not compute that again.
        gated = self.gating(self.gate(rows, dispatch), self.up(rows, dispatch)) * gates
        return self.down(gated.astype(rows.dtype), dispatch, bias_scale=gates).astype(jnp.float32)


def differentiated(primals: Any) -> Any:
    """Returns the arrays that a `custom_vjp` is given, with None for each that is frozen.

    A loop would otherwise sum a gradient for every frozen stack, which under LoRA is most of its work.
    """
    return jax.tree.map(lambda primal: primal.value if primal.perturbed else None, primals)


def accumulated(add: Callable[[Array, Array], Array], sums: Any, grads: Any) -> Any:
    """Adds `grads` to `sums`, which has None for each frozen leaf."""

    def add_unless_frozen(total: Array | None, grad: Array) -> Array | None:
        return None if total is None else add(total, grad)

    return jax.tree.map(add_unless_frozen, sums, grads, is_leaf=lambda node: node is None)
