"""Runs environments in the style of Gymnasium and GEM, whose `step` returns five values."""

import functools
import reprlib
from types import ModuleType
from typing import Any

import numpy as np

from jaxrl.envs.adapters.stepwise import StepwiseInstance, TextInterface, Transition, root_logger_kept
from jaxrl.envs.config import EnvironmentConfig
from jaxrl.envs.instance import EnvRuntime, EnvSpec, constructor_of
from jaxrl.errors import EpisodeError
from jaxrl.user_code import import_function, require_package


class GymInstance(StepwiseInstance):
    async def _first(self, arguments: dict[str, Any]) -> Transition:
        result = await self._reset_with(arguments)
        match result:
            case [observation, dict() as info]:
                return Transition(observation, info)
        raise self._fault("reset", f"returned {reprlib.repr(result)}; it should return (observation, info)")

    async def _next(self, action: Any) -> Transition:
        result = await self._call("step", lambda: self.environment.step(action))
        match result:
            case [observation, reward, int() | np.bool_() as ended, int() | np.bool_() as cut, dict() as info]:
                return Transition(observation, info, reward, bool(ended), bool(cut))
        expected = "(observation, reward, terminated, truncated, info)"
        raise self._fault("step", f"returned {reprlib.repr(result)}; it should return {expected}")


def load_gym(config: EnvironmentConfig, runtime: EnvRuntime, modules: dict[str, ModuleType]) -> EnvSpec:
    assert config.name
    if config.name.startswith(("gem:", "gem.envs.")):
        require_package("gem", "gem", f"environment.name ({config.name})")
    with root_logger_kept():
        constructor = import_function(config.name, "environment.name", modules, EpisodeError)
    make = constructor_of(constructor, config.name, config.options)
    text = TextInterface(str, _with_prefix_and_suffix).overridden_by(config, modules)
    return EnvSpec(functools.partial(GymInstance, make, text, config.seed_globals, runtime), has_score=True)


def _with_prefix_and_suffix(observation: Any, info: dict[str, Any]) -> Any:
    """Adds the texts that GEM keeps in `info`. In some of its games, only they show the board."""
    if not isinstance(observation, str):
        return observation
    suffix = info.get("suffix") or ""
    gap = "\n" if suffix and not observation.endswith("\n") else ""
    return f"{info.get('prefix') or ''}{observation}{gap}{suffix}"
