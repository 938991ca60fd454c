"""Applies layers so that equal ones are traced once, and optionally recomputed in the backward pass."""

import functools
from typing import Any

import flax.linen as nn
import jax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array


@jax.custom_jvp
def _differentiated_together(tree: Any) -> Any:
    """Returns `tree`, whose leaves' gradients are all computed before any is used.

    XLA would otherwise put off a layer's weight gradients, and keep the recomputed activations that they need.
    """
    return tree


@functools.partial(_differentiated_together.defjvp, symbolic_zeros=True)
def _with_barrier(primals: tuple, tangents: tuple) -> tuple:
    leaves, structure = jax.tree.flatten(tangents[0])
    # A frozen weight must not be given a gradient.
    nonzero = {index: leaf for index, leaf in enumerate(leaves) if not isinstance(leaf, SymbolicZero)}
    tied = jax.lax.optimization_barrier(nonzero)
    return primals[0], jax.tree.unflatten(structure, [tied.get(index, leaf) for index, leaf in enumerate(leaves)])


# Under `jit`, equal layers are traced, differentiated and lowered once, however many there are.
@functools.partial(jax.jit, static_argnums=(0, 1))
def apply_once(module: nn.Module, remat: bool, weights: Any, *inputs: Any) -> Any:
    """Applies `module` with these weights. `remat` recomputes it in the backward pass."""
    if not remat:
        return module.apply({"params": weights}, *inputs)
    weights, hidden = _differentiated_together((weights, inputs[0]))
    return jax.checkpoint(module.apply)({"params": weights}, hidden, *inputs[1:])


@functools.partial(jax.jit, static_argnums=0)
def _init(module: nn.Module, key: Array, *inputs: Any) -> Any:
    return module.init(key, *inputs)["params"]


def weights_of(parent: nn.Module, name: str, module: nn.Module, *inputs: Any) -> Any:
    """Returns the weights that `parent` holds under `name` for `apply_once`, and makes them if it is initialising."""
    return parent.variable("params", name, lambda: _init(module, parent.make_rng("params"), *inputs)).value
