"""Calls one episode's instance of an environment, and checks that it keeps to the protocol."""

import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl.credentials import redact
from jaxrl.data.rows import Messages, checked_prompt
from jaxrl.envs.outages import is_failed_connection
from jaxrl.envs.threads import SerialExecutor, UserCodeError
from jaxrl.errors import EpisodeError
from jaxrl.user_code import describe_exception


class Disconnected(EpisodeError):
    """An environment could not reach its server."""


class EnvInstance:
    """One episode's environment. Unless it says otherwise, a method may raise `TimeoutError` or `Disconnected`."""

    def __init__(
        self, make: Callable[[], Any], executor: SerialExecutor, title: str, place: str, secrets: Sequence[str]
    ):
        """`secrets` are kept out of its errors."""
        self._make = make
        self._executor = executor
        self._title = title
        self._place = place
        self._secrets = secrets
        self._environment: Any = None
        self.is_open = False
        self.disconnection: Disconnected | None = None

    async def reset(self, arguments: dict[str, Any]) -> str | Messages | None:
        """Makes and resets the environment, and returns the opening that it gives, if any.

        Here a timeout is an `EpisodeError`, and a failed connection leaves the instance not open.
        """
        try:
            self._environment = await self._call("__init__", self._make)
            opening = await self._call("reset", lambda: self._environment.reset(**arguments))
        except TimeoutError:
            raise self._fault("reset", "took longer than environment.timeout") from None
        except Disconnected:
            return None
        self.is_open = True
        return None if opening is None else checked_prompt(opening, f"{self._title}, on {self._place}: reset's result")

    async def step(self, action: str) -> tuple[str, bool]:
        result = await self._call("step", lambda: self._environment.step(action))
        match result:
            case [str() as observation, bool() | np.bool_() as done]:
                return observation, bool(done)
            case [None, bool() | np.bool_() as done] if done:
                return "", True
        raise self._fault("step", f"returned {reprlib.repr(result)}; it should return a text, and True or False")

    async def score(self) -> float | None:
        if not hasattr(self._environment, "score"):
            return None
        score = await self._call("score", self._environment.score)
        if score is not None and (not _is_number(score) or math.isinf(score)):
            raise self._fault("score", f"returned {reprlib.repr(score)}; it should return a finite number or None")
        return None if score is None or math.isnan(score) else float(score)

    async def metrics(self) -> dict[str, float]:
        metrics = await self._call("metrics", lambda: getattr(self._environment, "metrics", {}))
        if not (isinstance(metrics, Mapping) and all(map(_is_number, metrics.values()))):
            raise self._fault("metrics", f"is {reprlib.repr(metrics)}; it should be a dict of numbers")
        return {str(name): float(value) for name, value in metrics.items()}

    async def close(self) -> None:
        try:
            if hasattr(self._environment, "close"):
                await self._call("close", self._environment.close)
        finally:
            self._executor.close()

    async def _call(self, method: str, function: Callable[[], Any]) -> Any:
        try:
            return await self._executor.call(function)
        except UserCodeError as raised:
            fault = self._fault(method, f"raised {redact(describe_exception(raised.error), self._secrets)}")
            if not is_failed_connection(raised.error):
                raise fault from raised.error
            disconnection = Disconnected(*fault.args)
            if method != "close":
                self.disconnection = disconnection
            raise disconnection from raised.error

    def _fault(self, method: str, what: str) -> EpisodeError:
        return EpisodeError(f"{self._title}, on {self._place}: {method} {what}.")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating | np.bool_)
