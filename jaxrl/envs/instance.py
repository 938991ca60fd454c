"""One episode's instance of an environment, held to the protocol."""

import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxrl.data.rows import Messages, checked_prompt
from jaxrl.envs.threads import Lane, RaisedError
from jaxrl.errors import EpisodeError
from jaxrl.user_code import describe_exception


class Instance:
    """A method that takes too long raises `TimeoutError`, unless it says otherwise."""

    def __init__(self, make: Callable[[], Any], lane: Lane, title: str, place: str):
        self._make, self._lane, self._title, self._place = make, lane, title, place
        self._environment: Any = None

    async def reset(self, arguments: dict[str, Any]) -> str | Messages | None:
        """Without an opening there is no episode, so here a timeout is an error."""
        try:
            self._environment = await self._call("__init__", self._make)
            opening = await self._call("reset", lambda: self._environment.reset(**arguments))
        except TimeoutError:
            raise self._fault("reset", "took longer than environment.timeout") from None
        return None if opening is None else checked_prompt(opening, f"{self._title}, on {self._place}: reset's result")

    async def step(self, action: str) -> tuple[str, bool]:
        match result := await self._call("step", lambda: self._environment.step(action)):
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
            self._lane.close()

    async def _call(self, method: str, function: Callable[[], Any]) -> Any:
        try:
            return await self._lane.call(function)
        except RaisedError as raised:
            raise self._fault(method, f"raised {describe_exception(raised.error)}") from raised.error

    def _fault(self, method: str, what: str) -> EpisodeError:
        return EpisodeError(f"{self._title}, on {self._place}: {method} {what}.")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating | np.bool_)
