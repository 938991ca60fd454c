"""All that a run needs in order to go on, and the optimiser step that changes it."""

import functools
from typing import Any

import jax
import optax
from flax import struct
from jax.sharding import Mesh

from jaxrl.config.sections import OptimizerConfig
from jaxrl.models.decoder import Params
from jaxrl.sharding.rules import parameter_shardings, placed
from jaxrl.training.optimizer import learning_rate_schedule, make_optimizer


@struct.dataclass
class TrainState:
    """Random keys follow from the seed and the step, so none is stored."""

    params: Params
    """Always float32: a step of 1e-6 is below the spacing of bfloat16."""
    optimizer: optax.OptState
    step: int = struct.field(pytree_node=False, default=0)
    data_position: int = struct.field(pytree_node=False, default=0)


def optimizer_shapes(params: Params, mesh: Mesh) -> Any:
    return placed(jax.eval_shape(make_optimizer(OptimizerConfig(), 1).init, params), mesh)


def initial_state(params: Params, mesh: Mesh) -> TrainState:
    shardings = parameter_shardings(optimizer_shapes(params, mesh), mesh)
    return TrainState(params, jax.jit(make_optimizer(OptimizerConfig(), 1).init, out_shardings=shardings)(params))


gradient_norm = jax.jit(optax.tree.norm)


def apply_gradient(
    state: TrainState, grads: Params, norm: float, config: OptimizerConfig, total_steps: int, mesh: Mesh
) -> tuple[TrainState, float]:
    """Returns the new state and the learning rate that was used. The old state's arrays are given up."""
    # The norm is known, and Optax's clipping would read the whole gradient again to find it.
    scale = 1.0 if config.max_grad_norm is None or norm <= config.max_grad_norm else config.max_grad_norm / norm
    params, optimizer, rate = _step(config, total_steps, mesh, state.params, state.optimizer, grads, scale)
    return state.replace(params=params, optimizer=optimizer), float(rate)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=(3, 4))
def _step(
    config: OptimizerConfig, total_steps: int, mesh: Mesh, params: Params, optimizer: Any, grads: Params, scale: float
) -> tuple:
    (_, count), *_ = optax.tree_utils.tree_get_all_with_path(optimizer, "count")
    updates, optimizer = make_optimizer(config, total_steps).update(optax.tree.scale(scale, grads), optimizer, params)
    new = optax.apply_updates(params, updates), optimizer
    rate = learning_rate_schedule(config, total_steps)(count)
    return *jax.lax.with_sharding_constraint(new, parameter_shardings(new, mesh)), rate


def compute_copy(params: Params, dtype: str, mesh: Mesh, *, for_sampling: bool = False) -> Params:
    """Returns `params` in the compute type and the layout of the sampler or the update, copying only if need be."""
    is_ready = all(leaf.dtype == dtype for leaf in jax.tree.leaves(params))
    if is_ready and not (for_sampling and mesh.shape["fsdp"] > 1):
        return params
    return _cast(dtype, mesh, for_sampling, params)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _cast(dtype: str, mesh: Mesh, for_sampling: bool, params: Params) -> Params:
    cast = jax.tree.map(lambda leaf: leaf.astype(dtype), params)
    return jax.lax.with_sharding_constraint(cast, parameter_shardings(cast, mesh, for_sampling=for_sampling))
