"""Builds the Optax optimiser that a config names, and computes its learning rate."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jaxtyping import ScalarLike

from jaxrl.config.sections import OptimizerConfig
from jaxrl.errors import ConfigError, suggest
from jaxrl.workers.muon import is_decayed, muon

# Each of jaxrl's keys, with the arguments that it stands for.
_ARGUMENTS = {"betas": ("b1", "b2"), "eps": ("eps",), "weight_decay": ("weight_decay",)}


def learning_rate(config: OptimizerConfig, updates_done: int, total_steps: int, updates_per_step: int = 1) -> float:
    """Returns the rate of the next update: a linear warm-up, and then the config's schedule."""
    total = total_steps * updates_per_step
    warmup = config.warmup_steps * updates_per_step or math.ceil(round(config.warmup_ratio * total, 6))
    if updates_done < warmup:
        return config.learning_rate * updates_done / warmup
    fraction_done = min((updates_done - warmup) / max(total - warmup, 1), 1)
    decays = {"constant": 1, "linear": 1 - fraction_done, "cosine": (1 + math.cos(math.pi * fraction_done)) / 2}
    decay = decays[config.schedule]
    return config.final_learning_rate + (config.learning_rate - config.final_learning_rate) * decay


def make_optimizer(config: OptimizerConfig, rate: ScalarLike = 0.0) -> optax.GradientTransformation:
    """Builds the optimiser for one learning rate.

    The rate is an argument of each update, so that the state holds nothing of the schedule.
    """
    factories = _factories()
    if config.name not in factories:
        raise ConfigError(f"optimizer.name is {config.name!r}, which Optax lacks. {suggest(config.name, factories)}")
    parameters = inspect.signature(factories[config.name]).parameters
    arguments: dict[str, Any] = {"learning_rate": rate}
    for key, names in _ARGUMENTS.items():
        value = getattr(config, key)
        if value and names[0] not in parameters:
            raise ConfigError(
                f"optimizer.{key} cannot apply: {config.name} takes no {names[0]}. See optimizer.options."
            )
        if value is not None and names[0] in parameters:
            arguments |= zip(names, jax.tree.leaves(value), strict=True)
    arguments |= dict.fromkeys(parameters.keys() & {"mask", "weight_decay_mask"}, _matrices)
    options = [name for name in parameters if name not in arguments]
    unknown = next((name for name in config.options if name not in options), None)
    if unknown:
        raise ConfigError(
            f"optimizer.options has {unknown}, which is no option of {config.name}. {suggest(unknown, options)}"
        )
    return factories[config.name](**arguments, **config.options)


def check_optimizer(config: OptimizerConfig) -> None:
    """Traces one update, since Optax checks little until then."""

    def update(params: Any) -> Any:
        optimizer = make_optimizer(config, params["vector"][0])
        return optimizer.update(params, optimizer.init(params), params)

    try:
        jax.eval_shape(update, {"matrix": np.zeros((2, 2), np.float32), "vector": np.zeros(2, np.float32)})
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"optimizer.name is {config.name}, which cannot take a step from a gradient and these optimizer.options: "
            f"{str(error).splitlines()[0]}"
        ) from error


@functools.cache
def _factories() -> dict[str, Callable[..., optax.GradientTransformation]]:
    """Returns Optax's optimisers and Muon by name; but not Rprop, which reads the rate only at the start."""
    functions = dict(inspect.getmembers(optax, inspect.isfunction)) | {"muon": muon}
    return {
        name: function
        for name, function in functions.items()
        if "learning_rate" in inspect.signature(function).parameters and not name.startswith(("scale_", "rprop"))
    }


def _matrices(params: Any) -> Any:
    return jax.tree.map_with_path(is_decayed, params)
