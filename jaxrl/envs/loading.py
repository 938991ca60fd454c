"""Loads and checks the environment that a config names, whichever interface it has."""

import functools
import inspect
from types import ModuleType
from typing import Any

import pydantic

from jaxrl.envs.adapters.gym import load_gym
from jaxrl.envs.adapters.openenv import load_openenv
from jaxrl.envs.adapters.trl import load_trl
from jaxrl.envs.config import EnvironmentConfig
from jaxrl.envs.instance import EnvInstance, EnvRuntime, EnvSpec, constructor_of
from jaxrl.envs.search import Search, SearchOptions
from jaxrl.envs.vault import Vault, VaultOptions
from jaxrl.errors import ConfigError, EpisodeError, suggest
from jaxrl.settings import first_problem
from jaxrl.user_code import import_function

_BUILT_IN: dict[Any, tuple[type, Any]] = {"search": (Search, SearchOptions), "vault": (Vault, VaultOptions)}


def load_environments(
    config: EnvironmentConfig, runtime: EnvRuntime, modules: dict[str, ModuleType]
) -> dict[str | None, EnvSpec]:
    """Returns the job's environments, by what a row's `environment` column calls them. An only one is under None."""
    if config.factory:
        return load_trl(config, runtime, modules)
    if config.api == "gym":
        return {None: load_gym(config, runtime, modules)}
    if config.api == "openenv":
        return {None: load_openenv(config, runtime, modules)}
    if not config.name:
        return {}
    env_class, make = _built_in(config) if config.name in _BUILT_IN else _user_class(config, modules)
    return {None: EnvSpec(functools.partial(EnvInstance, make, runtime), hasattr(env_class, "score"))}


def _built_in(config: EnvironmentConfig) -> tuple[type, Any]:
    env_class, options_class = _BUILT_IN[config.name]
    for name in config.options:
        if name not in options_class.model_fields:
            raise ConfigError(
                f"environment.options.{name} is not an option. {suggest(name, options_class.model_fields)}"
            )
    try:
        return env_class, options_class(**config.options).maker()
    except pydantic.ValidationError as error:
        raise ConfigError(f"environment.options.{' '.join(first_problem(error))}.") from None


def _user_class(config: EnvironmentConfig, modules: dict[str, ModuleType]) -> tuple[type, Any]:
    assert config.name
    user_class: Any = import_function(config.name, "environment.name", modules, EpisodeError)
    methods = ("reset", "step")
    if not (inspect.isclass(user_class) and all(callable(getattr(user_class, method, None)) for method in methods)):
        raise EpisodeError(
            f"environment.name is {config.name}; it should be a class with the methods reset and step. "
            "For another library's environment, set environment.api or environment.factory."
        )
    return user_class, constructor_of(user_class, config.name, config.options)
