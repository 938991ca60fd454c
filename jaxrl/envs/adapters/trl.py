"""Runs TRL's `environment_factory`: public methods are tools, and `get_reward` gives the score."""

import asyncio
import collections
import dataclasses
import functools
import inspect
import reprlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from jaxrl.data.rows import Messages
from jaxrl.envs.adapters.openings import with_observation
from jaxrl.envs.adapters.pool import Lease
from jaxrl.envs.config import EnvironmentConfig
from jaxrl.envs.instance import EnvInstance, EnvRuntime, EnvSpec, constructor_of
from jaxrl.envs.threads import submit
from jaxrl.errors import EpisodeError
from jaxrl.user_code import import_function


class TrlInstance(EnvInstance):
    """One episode in a pooled environment."""

    score_method = "get_reward"
    seeds_globals = True

    def __init__(self, make: Callable[[], Any], idle: collections.deque[Any], runtime: EnvRuntime, place: str):
        super().__init__(lambda: idle.pop() if idle else make(), runtime, place)
        self.lease: Lease = Lease(idle)

    async def call(self, function: Callable[[], Any]) -> Any:
        try:
            return await super().call(function)
        except (TimeoutError, asyncio.CancelledError):
            self.lease.discard()
            raise

    async def step(self, action: str) -> tuple[str, bool]:
        return "", True  # A reply without a tool call ends the episode.

    async def metrics(self) -> dict[str, float]:
        return {}

    async def close(self) -> None:
        """Does nothing: the environment is used again, and in TRL a method `close` is a tool."""

    async def _open(self, prompt: str | Messages, columns: dict[str, Any], seed: Any) -> Any:
        offered = columns | {"prompt": prompt}
        # TRL passes no seed, so `**kwargs` gets none.
        if "seed" in inspect.signature(self.environment.reset).parameters:
            offered["seed"] = seed
        self.lease.hold(self.environment)
        try:
            observation = await self._reset_with(offered)
        except EpisodeError:
            self.lease.discard()
            raise
        if observation is not None and not isinstance(observation, str | list):
            raise self._fault("reset", f"returned {reprlib.repr(observation)}; it should return a text or None")
        return None if observation is None else with_observation(prompt, observation)


def load_trl(
    config: EnvironmentConfig, runtime: EnvRuntime, modules: dict[str, ModuleType]
) -> dict[str | None, EnvSpec]:
    # TRL makes all plain calls on one thread, so an environment may rely on that.
    executor = runtime.new_executor()
    specs = {}
    for route, name in config.factories.items():
        key = "environment.factory" if route is None else f"environment.factory.{route}"
        make = constructor_of(import_function(name, key, modules, EpisodeError), name, config.options)
        own_runtime = dataclasses.replace(runtime, title=f"The environment {name}", new_executor=lambda: executor)
        specs[route] = _spec(make, own_runtime, key)
    return specs


def _spec(make: Callable[[], Any], runtime: EnvRuntime, key: str) -> EnvSpec:
    """Makes a first environment, to find its methods."""
    idle = collections.deque[Any]()
    new_instance = functools.partial(TrlInstance, make, idle, runtime)
    environment = submit(new_instance("start-up").construct(seed=0)).result()
    # On the class, so that no property is evaluated.
    names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
    if "reset" not in names:
        raise EpisodeError(f"{key} made {reprlib.repr(environment)}; it should make an object with a method reset.")
    tools = [name for name in names if not name.startswith("_") and name not in ("reset", "get_reward")]
    idle.append(environment)
    return EnvSpec(new_instance, "get_reward" in names, {name: getattr(environment, name) for name in tools})
