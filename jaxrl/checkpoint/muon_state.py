"""Converts optimiser state saved when Muon had every 2-D leaf: the embedding and the head, but not the experts."""

import logging
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.config.sections import OptimizerConfig
from jaxrl.models.trainable import Params
from jaxrl.sharding.rules import path_name, placed
from jaxrl.workers.model_state import optimizer_shapes

logger = logging.getLogger(__name__)
_ADAM_PREFIX = "inner_states/adam/"


def former_shapes(params: Params, config: OptimizerConfig, wanted: Any) -> Any:
    """Returns the stored state's shapes, on the mesh and in the kind of memory of the `wanted` ones."""
    sharding = jax.tree.leaves(wanted)[0].sharding
    by_rank = config.model_copy(update={"options": config.options | {"muon_weight_dimension_numbers": None}})
    shapes = placed(optimizer_shapes(params, by_rank), sharding.mesh)
    return jax.tree.map(lambda leaf: leaf.update(sharding=leaf.sharding.with_memory_kind(sharding.memory_kind)), shapes)


def regrouped(stored: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """Moves the stored state into the `wanted` structure, with zeros for the moments that start afresh."""
    logger.warning("Muon now has the experts, and Adam the embedding and the head. Their moments start afresh.")
    return {name: _regrouped_module(stored[name], shapes) for name, shapes in wanted.items()}


def _regrouped_module(stored: Any, wanted: Any) -> Any:
    kept = _by_name(stored)
    shapes = _by_name(wanted)
    # Adam's count is the whole module's, and would make the first steps of a leaf without moments far too large.
    if any(name.startswith(_ADAM_PREFIX) for name in shapes.keys() - kept.keys()):
        kept = {name: leaf for name, leaf in kept.items() if not name.startswith(_ADAM_PREFIX)}
    leaves = [kept[name] if name in kept else _zeros(shape) for name, shape in shapes.items()]
    return jax.tree.unflatten(jax.tree.structure(wanted), leaves)


def _by_name(tree: Any) -> dict[str, Any]:
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
    zeros = jnp.zeros(like.shape, like.dtype, device=like.sharding.with_memory_kind("device"))
    return jax.device_put(zeros, like.sharding)
