"""All that a run needs in order to go on, and the optimiser step that changes it."""

import functools
from typing import Any

import jax
import optax
from flax import struct
from jax.sharding import Mesh

from jaxrl.config.sections import OptimizerConfig
from jaxrl.models.decoder import Params
from jaxrl.sharding.devices import explaining_memory
from jaxrl.sharding.rules import parameter_shardings, placed
from jaxrl.training.optimizer import learning_rate_schedule, make_optimizer


class TrainState(struct.PyTreeNode):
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


def cast(params: Params, dtype: str) -> Params:
    with explaining_memory("casting the weights", "raise mesh.fsdp, with more devices"):
        return params if dtype == "float32" else _cast(params, dtype)


_cast = jax.jit(optax.tree.cast, static_argnums=1)


def sampler_copy(params: Params, mesh: Mesh) -> Params:
    """Returns `params` in the sampler's layout, which without `fsdp` is the one they have."""
    with explaining_memory("gathering the sampler's weights", "raise mesh.tensor"):
        return params if mesh.shape["fsdp"] == 1 else _gather(params, mesh)


@functools.partial(jax.jit, static_argnums=1)
def _gather(params: Params, mesh: Mesh) -> Params:
    return jax.lax.with_sharding_constraint(params, parameter_shardings(params, mesh, for_sampling=True))
