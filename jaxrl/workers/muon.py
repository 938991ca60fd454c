"""Applies Muon (kellerjordan.github.io/posts/muon) to a model's hidden matrices, and Adam to the rest."""

import functools
import re
from typing import Any

import jax
import optax
from jaxtyping import ScalarLike

from jaxrl.sharding.rules import path_name

_MATRIX = re.compile(r"/(weight|adapter/[ab])$")
# Tables and heads, whose rows are tokens or classes, and the tower's first layer.
_INPUT_OR_OUTPUT = re.compile(r"(^|/)(embed|head|score|decision|vision_input)/")


def is_decayed(path: jax.tree_util.KeyPath, leaf: jax.Array) -> bool:
    """Whether weight decay applies, under any optimiser. It spares vectors, and the stacked biases of experts."""
    return leaf.ndim > 1 and not path_name(path).endswith("/bias")


@functools.wraps(optax.contrib.muon, assigned=())
def muon(learning_rate: ScalarLike, weight_decay: float = 0.0, **options: Any) -> optax.GradientTransformation:
    """Returns the optimiser. It takes the arguments of `optax.contrib.muon`."""
    options.setdefault("muon_weight_dimension_numbers", _axes)
    optimizer = optax.contrib.muon(learning_rate, weight_decay=weight_decay, **options)
    if not weight_decay or options.get("adam_weight_decay") or options["muon_weight_dimension_numbers"] is None:
        return optimizer
    adam_rate = learning_rate if options.get("adam_learning_rate") is None else options["adam_learning_rate"]

    def decayed(path: jax.tree_util.KeyPath, step: jax.Array, leaf: jax.Array) -> jax.Array:
        return step - adam_rate * weight_decay * leaf if is_decayed(path, leaf) and not _is_hidden(path) else step

    # Optax decays either all that Adam updates, norms and biases too, or none of it.
    def update(grads: Any, state: optax.OptState, params: Any = None) -> tuple[Any, optax.OptState]:
        steps, state = optimizer.update(grads, state, params)
        return jax.tree.map_with_path(decayed, steps, params), state

    return optax.GradientTransformation(optimizer.init, update)


def _axes(params: Any) -> Any:
    """Tells Optax which leaves get Muon, and along which axes.

    Matrices are `[out, in]`, where Optax assumes `[in, out]`. Each expert of a stack is a matrix of its own.
    """
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=-1, output_axis=-2)
    return jax.tree.map_with_path(lambda path, _: axes if _is_hidden(path) else None, params)


def _is_hidden(path: jax.tree_util.KeyPath) -> bool:
    name = path_name(path)
    return bool(_MATRIX.search(name)) and not _INPUT_OR_OUTPUT.search(name)
