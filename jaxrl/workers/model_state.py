"""Holds a model's weights and optimiser state, and applies gradients to them.

The optimiser works on one top-level module at a time. Like layers then share one compiled program, and state that is
kept on the host needs room on the device for only one of them.
"""

import collections
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax.sharding import Mesh
from jax.stages import Traced

from jaxrl.config.sections import OptimizerConfig
from jaxrl.kernels.rounding import round_weights
from jaxrl.models.trainable import Params, SplitParams, by_path, from_paths, held_type
from jaxrl.sharding.devices import on_device, on_host, oom_hint
from jaxrl.sharding.rules import parameter_shardings, placed
from jaxrl.workers.optimizer import make_optimizer


class ModelState(struct.PyTreeNode):
    params: Params
    """The trained weights. Always float32: a step of 1e-6 is below the spacing of bfloat16."""
    cast: Params | None
    """The same in the compute type, if that is another."""
    average: Params | None
    """Their exponential moving average, if one is kept."""
    optimizer: dict[str, optax.OptState]
    """The optimiser's state for each top-level module."""
    frozen: Params

    @classmethod
    def start(
        cls, weights: SplitParams, dtype: str, config: OptimizerConfig, mesh: Mesh, *, offload: bool
    ) -> "ModelState":
        """Returns the state before any update. With `offload`, the optimiser's state is kept on the host."""
        params = weights.trained
        optimizer = {}
        for name, module in params.items():
            state = _init(_without_schedule(config), mesh, {_kind(name): module})
            optimizer[name] = on_host(state) if offload else state
        average = copy_as(params, "float32") if config.ema_decay else None
        cast = None if dtype == "float32" else copy_as(params, dtype)
        return cls(params=params, cast=cast, average=average, optimizer=optimizer, frozen=weights.frozen)

    @property
    def weights(self) -> SplitParams:
        """The weights that the model computes with."""
        return SplitParams(self.cast or self.params, self.frozen)

    @property
    def result(self) -> SplitParams:
        """The weights that the run exports, in float32: the moving average, if one is kept."""
        return SplitParams(self.average or self.params, self.frozen)

    def result_in(self, dtype: str) -> SplitParams:
        """Returns the `result` as the model computes with it."""
        return SplitParams(copy_as(self.average, dtype), self.frozen) if self.average else self.weights

    def apply_gradients(
        self,
        grads: Params,
        norms: dict[str, float],
        rate: float,
        config: OptimizerConfig,
        mesh: Mesh,
        *,
        offload: bool = False,
    ) -> "ModelState":
        """Clips a gradient by its `gradient_norms`, and takes an optimiser step. The old arrays are donated."""
        trees = (self.params, self.cast, self.average)
        optimizer = {}
        new_trees = [tree and dict(tree) for tree in trees]  # `cast` and `average` may be None.
        for name in self.params:
            kind = _kind(name)
            state = on_device(self.optimizer[name]) if offload else self.optimizer[name]
            norm = norms[_norm_name(name)]
            limit = config.max_grad_norm
            scale = 1.0 if limit is None or norm <= limit else limit / norm
            modules = [tree and {kind: tree[name]} for tree in trees]
            modules, state = _step(_without_schedule(config), mesh, modules, state, {kind: grads[name]}, scale, rate)
            optimizer[name] = jax.block_until_ready(on_host(state)) if offload else state
            for tree, module in zip(new_trees, modules, strict=True):
                if tree:
                    tree[name] = module[kind]
        params, cast, average = new_trees
        return self.replace(params=params, cast=cast, average=average, optimizer=optimizer)


def gradient_norms(grads: Params) -> dict[str, float]:
    """Returns the global norm, and apart that of a draft head, whose loss must not slow the policy down."""
    parts: dict[str, list[Params]] = {}
    for name, module in grads.items():
        parts.setdefault(_norm_name(name), []).append(module)
    return {name: float(_norm(modules)) for name, modules in parts.items()}


_norm = jax.jit(optax.tree.norm)


def _norm_name(module: str) -> str:
    return "draft/grad_norm" if module == "draft" else "grad_norm"


def copy_as(params: Params, dtype: str) -> Params:
    """Returns a copy of the weights in the compute type `dtype`."""
    with oom_hint("copying the weights", "raise mesh.fsdp, with more devices"):
        return from_paths({path: _copy_as(leaf, held_type(path, dtype)) for path, leaf in by_path(params).items()})


def _copy_as(leaf: jax.Array, dtype: str) -> jax.Array:
    return jnp.array(leaf) if leaf.dtype == dtype else round_weights(leaf, dtype)


def trace_optimizer_step(params: Params, dtype: str, config: OptimizerConfig, mesh: Mesh) -> list[tuple[Traced, int]]:
    """Returns the programs of a step on placed float32 shapes, each with the number of times that it runs."""
    states = optimizer_shapes(params, config)
    programs = [(_norm.trace(list(params.values())), 1)]
    for kind, count in collections.Counter(map(_kind, params)).items():
        name = next(name for name in params if _kind(name) == kind)
        module = {kind: params[name]}
        modules = [
            module,
            None if dtype == "float32" else placed(module, mesh, dtype),
            module if config.ema_decay else None,
        ]
        traced = _step.trace(_without_schedule(config), mesh, modules, placed(states[name], mesh), module, 1.0, 1.0)
        programs.append((traced, count))
    return programs


def optimizer_shapes(params: Params, config: OptimizerConfig) -> dict[str, optax.OptState]:
    return {name: jax.eval_shape(make_optimizer(config).init, {_kind(name): module}) for name, module in params.items()}


def _kind(name: str) -> str:
    """Returns a module's name without its number, so that like layers share a compiled program."""
    return name.rstrip("_0123456789")


def _without_schedule(config: OptimizerConfig) -> OptimizerConfig:
    """Leaves out the schedule, so that the policy and the critic share their programs."""
    return config.model_copy(update={"learning_rate": 0.0, "final_learning_rate": 0.0})


def _with_param_shardings(tree: Any, mesh: Mesh) -> Any:
    return jax.lax.with_sharding_constraint(tree, parameter_shardings(tree, mesh))


@functools.partial(jax.jit, static_argnums=(0, 1), keep_unused=True)
def _init(config: OptimizerConfig, mesh: Mesh, params: Params) -> optax.OptState:
    return _with_param_shardings(make_optimizer(config).init(params), mesh)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=(2, 3), keep_unused=True)
def _step(
    config: OptimizerConfig, mesh: Mesh, modules: list, state: Any, grads: Params, scale: float, rate: float
) -> tuple[list, Any]:
    params, cast, average = modules
    updates, state = make_optimizer(config, rate).update(optax.tree.scale(scale, grads), state, params)
    params = optax.apply_updates(params, updates)
    if config.ema_decay:
        average = optax.incremental_update(params, average, 1 - config.ema_decay)
    if cast:
        cast = jax.tree.map(lambda leaf, old: round_weights(leaf, old.dtype), params, cast)
    return _with_param_shardings(([params, cast, average], state), mesh)
