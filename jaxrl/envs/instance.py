"""Calls one episode's instance of an environment, and checks that it keeps to the protocol."""

import copy
import dataclasses
import functools
import inspect
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl.credentials import redact
from jaxrl.data.readers.problems import BLANK_PROMPT
from jaxrl.data.rows import Messages, checked_prompt
from jaxrl.data.vision.lazy import copied
from jaxrl.envs.adapters.pool import Lease
from jaxrl.envs.generators import GENERATORS_LOCK, GlobalGenerators
from jaxrl.envs.outages import is_failed_connection
from jaxrl.envs.threads import SerialExecutor, UserCodeError
from jaxrl.errors import ConfigError, EpisodeError
from jaxrl.user_code import accepted_arguments, describe_exception


class Disconnected(EpisodeError):
    """An environment could not reach its server."""


@dataclasses.dataclass(frozen=True)
class EnvRuntime:
    """What all instances of an environment share."""

    title: str
    new_executor: Callable[[], SerialExecutor]
    secrets: Sequence[str]
    """These are kept out of errors."""


@dataclasses.dataclass(frozen=True)
class EnvSpec:
    """An environment that has been loaded and checked."""

    new_instance: Callable[[str], "EnvInstance"]
    """Is given the place of the episode's row."""
    has_score: bool
    methods: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    """The methods that are tools, by name, as one environment has them."""


class EnvInstance:
    """One episode's environment. Unless it says otherwise, a method may raise `TimeoutError` or `Disconnected`.

    This class calls jaxrl's own interface. The subclasses in `adapters/` call other libraries'.
    """

    score_method = "score"
    seeds_globals = False
    """Whether plain methods run one at a time, with the episode's own state of the global random generators."""

    def __init__(self, make: Callable[[], Any], runtime: EnvRuntime, place: str):
        self._make = make
        self._executor = runtime.new_executor()
        self._runtime = runtime
        self._place = place
        self._generators: GlobalGenerators | None = None
        self.environment: Any = None
        self.lease: Lease | None = None
        self.is_open = False
        self.is_truncated = False
        """Whether the environment says that a limit of its own ended the episode."""
        self.disconnection: Disconnected | None = None

    async def construct(self, seed: Any) -> Any:
        """Makes the environment. A timeout is an `EpisodeError`."""
        self._seed_globals(f"constructor {seed}")
        try:
            self.environment = await self._call("__init__", self._make)
        except TimeoutError:
            raise self._fault("__init__", "took longer than environment.timeout") from None
        return self.environment

    async def reset(self, prompt: str | Messages, columns: dict[str, Any], seed: Any) -> str | Messages | None:
        """Makes and resets the environment, and returns the opening that it gives, if any.

        Here a timeout is an `EpisodeError`, and a failed connection leaves the instance not open.
        """
        try:
            await self.construct(seed)
            # Again, since a pooled environment has skipped its constructor's draws.
            self._seed_globals(seed)
            opening = await self._open(prompt, columns, seed)
        except TimeoutError:
            raise self._fault("reset", "took longer than environment.timeout") from None
        except Disconnected:
            return None
        self.is_open = True
        if (opening or prompt) == BLANK_PROMPT:
            raise self._fault("reset", "gave no prompt, and the row has none. Name a file of prompts in its place")
        origin = f"{self._runtime.title}, on {self._place}: reset's result"
        return None if opening is None else checked_prompt(opening, origin)

    async def step(self, action: str) -> tuple[str, bool]:
        result = await self._call("step", lambda: self.environment.step(action))
        match result:
            case [str() as observation, bool() | np.bool_() as done]:
                return observation, bool(done)
            case [None, bool() | np.bool_() as done] if done:
                return "", True
        raise self._fault("step", f"returned {reprlib.repr(result)}; it should return a text, and True or False")

    async def score(self) -> float | None:
        if not hasattr(self.environment, self.score_method):
            return None
        score = await self._call(self.score_method, getattr(self.environment, self.score_method))
        if score is not None and (not is_number(score) or math.isinf(score)):
            raise self._fault(
                self.score_method, f"returned {reprlib.repr(score)}; it should return a finite number or None"
            )
        return None if score is None or math.isnan(score) else float(score)

    async def metrics(self) -> dict[str, float]:
        metrics = await self._call("metrics", lambda: getattr(self.environment, "metrics", {}))
        if not (isinstance(metrics, Mapping) and all(map(is_number, metrics.values()))):
            raise self._fault("metrics", f"is {reprlib.repr(metrics)}; it should be a dict of numbers")
        return {str(name): float(value) for name, value in metrics.items()}

    async def close(self) -> None:
        try:
            if hasattr(self.environment, "close"):
                await self._call("close", self.environment.close)
        finally:
            self._executor.close()

    async def call(self, function: Callable[[], Any]) -> Any:
        """Calls a method on the environment's thread. Raises `UserCodeError` or `TimeoutError`."""
        if self._generators is None:
            return await self._executor.call(function)
        return await self._executor.call(functools.partial(self._generators.call, function), GENERATORS_LOCK)

    def _seed_globals(self, seed: Any) -> None:
        self._generators = GlobalGenerators(seed) if self.seeds_globals else None

    async def _open(self, prompt: str | Messages, columns: dict[str, Any], seed: Any) -> Any:
        """Calls the environment's `reset`, and returns the prompt to use in place of the row's, or None."""
        return await self._reset_with(columns | {"prompt": prompt, "seed": seed})

    async def _reset_with(self, offered: dict[str, Any]) -> Any:
        """Calls the environment's `reset` with copies of those arguments that it takes."""
        reset = getattr(self.environment, "reset", None)
        if not callable(reset):
            raise self._fault("__init__", f"made {reprlib.repr(self.environment)}, which has no method reset")
        arguments = copied(accepted_arguments(reset, offered))
        try:
            inspect.signature(reset).bind(**arguments)
        except TypeError as error:
            raise EpisodeError(
                f"{self._runtime.title} cannot be reset on {self._place}: {error}. "
                f"reset is given {', '.join(offered)}, by name."
            ) from None
        return await self._call("reset", lambda: reset(**arguments))

    async def _call(self, method: str, function: Callable[[], Any]) -> Any:
        try:
            return await self.call(function)
        except UserCodeError as raised:
            fault = self._fault(method, f"raised {redact(describe_exception(raised.error), self._runtime.secrets)}")
            if not is_failed_connection(raised.error):
                raise fault from raised.error
            disconnection = Disconnected(*fault.args)
            if method != "close":
                self.disconnection = disconnection
            raise disconnection from raised.error

    def _fault(self, method: str, what: str) -> EpisodeError:
        return EpisodeError(f"{self._runtime.title}, on {self._place}: {method} {what}.")


def constructor_of(constructor: Callable[..., Any], name: str, options: dict[str, Any]) -> Callable[[], Any]:
    """Checks `environment.options` against a class or function, and returns a call of it with a copy of them."""
    try:
        inspect.signature(constructor).bind(**options)
    except TypeError as error:
        raise ConfigError(f"environment.options do not suit the constructor of {name}: {error}.") from None
    return lambda: constructor(**copy.deepcopy(options))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating | np.bool_)
