"""Holds what Gym-style and OpenEnv environments share: a reward for each step, and actions that need not be text."""

import contextlib
import dataclasses
import logging
import math
import reprlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple, Self

from jaxrl.data.replies.readers import after_thought
from jaxrl.data.rows import Messages
from jaxrl.envs.adapters.openings import with_observation
from jaxrl.envs.config import EnvironmentConfig
from jaxrl.envs.instance import EnvInstance, EnvRuntime, is_number
from jaxrl.errors import EpisodeError
from jaxrl.user_code import import_function


class InvalidAction(Exception):
    """A reply is no action of this environment. The model is shown the message."""


class Transition(NamedTuple):
    observation: Any
    info: dict[str, Any]
    reward: Any = None
    terminated: bool = False
    truncated: bool = False


@dataclasses.dataclass(frozen=True)
class TextInterface:
    """Turns replies into actions, and observations into text."""

    parse_action: Callable[[str], Any]
    format_observation: Callable[[Any, dict[str, Any]], Any]

    def overridden_by(self, config: EnvironmentConfig, modules: dict[str, ModuleType]) -> Self:
        own = {}
        for field in dataclasses.fields(self):
            if name := getattr(config, field.name):
                own[field.name] = import_function(name, f"environment.{field.name}", modules, EpisodeError)
        return dataclasses.replace(self, **own)


class StepwiseInstance(EnvInstance):
    """An episode whose score is the sum of its steps' rewards. A subclass has `_first` and `_next`."""

    def __init__(
        self, make: Callable[[], Any], text: TextInterface, seeds_globals: bool, runtime: EnvRuntime, place: str
    ):
        super().__init__(make, runtime, place)
        self.seeds_globals = seeds_globals
        self._text = text
        self._return = 0.0
        self._invalid_actions = 0

    async def step(self, action: str) -> tuple[str, bool]:
        try:
            transition = await self._next(await self._parsed((after_thought(action) or "").strip()))
        except InvalidAction as error:
            self._invalid_actions += 1
            return f"Error: {error}", False
        reward = 0.0 if transition.reward is None else transition.reward
        if not (is_number(reward) and math.isfinite(reward)):
            raise self._fault("step", f"gave the reward {reprlib.repr(reward)}; it should be a finite number")
        self._return += float(reward)
        self.is_truncated = transition.truncated and not transition.terminated
        if transition.terminated or transition.truncated:
            return "", True
        return await self._shown(transition), False

    async def score(self) -> float:
        return self._return

    async def metrics(self) -> dict[str, float]:
        return {"invalid_actions": float(self._invalid_actions)}

    async def _open(self, prompt: str | Messages, columns: dict[str, Any], seed: Any) -> Any:
        # A seed from a CSV file is text.
        number = int(seed) if isinstance(seed, str) and seed.isdecimal() else seed
        transition = await self._first(columns | {"seed": number})
        return with_observation(prompt, await self._shown(transition), "\n\n")

    async def _first(self, arguments: dict[str, Any]) -> Transition:
        raise NotImplementedError

    async def _next(self, action: Any) -> Transition:
        raise NotImplementedError

    async def _parsed(self, reply: str) -> Any:
        def parse() -> Any:
            try:
                return self._text.parse_action(reply)
            except ValueError as error:
                return InvalidAction(error)

        action = await self._call("parse_action", parse)
        if isinstance(action, InvalidAction):
            raise action
        return action

    async def _shown(self, transition: Transition) -> str:
        show = self._text.format_observation
        text = await self._call("format_observation", lambda: show(transition.observation, transition.info))
        if not isinstance(text, str):
            raise self._fault(
                "an observation", f"is {reprlib.repr(text)}; environment.format_observation should make a text of it"
            )
        return text


@contextlib.contextmanager
def root_logger_kept() -> Iterator[None]:
    """Undoes a `logging.basicConfig` at import, such as GEM's, which would print every library's debugging notes."""
    root = logging.getLogger()
    handlers = list(root.handlers)
    level = root.level
    try:
        yield
    finally:
        root.handlers[:] = handlers
        root.setLevel(level)
