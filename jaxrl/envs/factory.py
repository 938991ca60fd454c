"""Checks a job's environment and tools once, and then starts episodes for each batch of rows."""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import pydantic

from jaxrl.credentials import secrets_in
from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Messages, Row
from jaxrl.data.vision.lazy import copied
from jaxrl.envs.agent_loop import AgentLoop
from jaxrl.envs.config import EnvironmentConfig
from jaxrl.envs.context import ChatContext
from jaxrl.envs.escaping import MarkerEscaper
from jaxrl.envs.instance import Disconnected, EnvInstance
from jaxrl.envs.outages import FailureStreak
from jaxrl.envs.search import Search, SearchOptions
from jaxrl.envs.threads import SerialExecutor, submit
from jaxrl.envs.tools import Tools
from jaxrl.envs.vault import Vault, VaultOptions
from jaxrl.errors import ConfigError, DataError, EpisodeError, suggest
from jaxrl.settings import first_problem
from jaxrl.user_code import accepted_arguments, import_function

logger = logging.getLogger(__name__)
_BUILT_IN: dict[Any, tuple[type, Any]] = {"search": (Search, SearchOptions), "vault": (Vault, VaultOptions)}


class EnvFactory:
    """Starts an `AgentLoop` for each row, with its own instance of the environment if the job has one."""

    def __init__(
        self, config: EnvironmentConfig, encoder: PromptEncoder, modules: dict[str, ModuleType], max_new_tokens: int
    ):
        if not encoder.is_templated:
            raise ConfigError(
                f"environment.{'name' if config.name else 'tools'} needs a chat template to mark the turns, "
                "but the model has none or data.chat_template is false."
            )
        if max_new_tokens >= config.max_context_tokens:
            raise ConfigError(
                f"environment.max_context_tokens ({config.max_context_tokens}) leaves no room for a prompt beside "
                f"rollout.max_new_tokens ({max_new_tokens}). Raise it."
            )
        self._config = config
        self._max_new_tokens = max_new_tokens
        self._tools = Tools(config.tools, encoder, modules) if config.tools else None
        self.encoder = self._tools.encoder if self._tools else encoder
        self._escaper = MarkerEscaper(encoder)
        self._title = f"The environment {config.name}"
        self._env_class, self._make = _load_environment(config, modules)
        self._new_executor = functools.partial(SerialExecutor, asyncio.Semaphore(config.concurrency), config.timeout)
        self._secrets = secrets_in(config.options)
        self._disconnections = FailureStreak()
        self.has_score = hasattr(self._env_class, "score")

    def encode(self, row: Row) -> list[int]:
        """Returns the row's opening for seed 0, to be measured. Its instance is closed without a step."""
        with self._opened([row], [0], room=0, limit=math.inf) as (agent_loop,):
            return agent_loop.opening

    def started(
        self, rows: Sequence[Row], seeds: Sequence[int], max_new_tokens: int | None = None
    ) -> contextlib.AbstractContextManager[list[AgentLoop]]:
        """Gives an episode for each row, and closes them all afterwards. Evaluation may have its own token limit."""
        return self._opened(rows, seeds, max_new_tokens or self._max_new_tokens, self._config.max_context_tokens)

    @contextlib.contextmanager
    def _opened(self, rows: Sequence[Row], seeds: Sequence[int], room: int, limit: float) -> Iterator[list[AgentLoop]]:
        """Opens the episodes, and closes them afterwards. An opening and `room` new tokens have to fit in `limit`."""
        instances = [self._new_instance(row) for row in rows if self._env_class]
        agent_loops: list[AgentLoop] = []
        try:
            prompts = self._reset(instances, rows, seeds) if self._env_class else []
            # A group shares its opening, and so whatever is computed from its media.
            openings: dict[tuple[int, str], ChatContext] = {}
            for row, prompt, instance in itertools.zip_longest(rows, prompts, instances):
                key = (id(row), repr(prompt))
                if key not in openings:
                    openings[key] = self._opening(row, prompt, room, limit)
                agent_loop = AgentLoop(openings[key], instance, self._tools, self._new_executor, self._config, room)
                agent_loops.append(agent_loop)
            yield agent_loops
        finally:
            faults = submit(_close(agent_loops, instances)).result()
        # An earlier error matters more, and a call that never returned may well keep an environment from closing.
        for fault, agent_loop in zip(faults, agent_loops, strict=False):
            is_unsound = agent_loop.metrics["timeouts"] or agent_loop.metrics["failed_connections"]
            if isinstance(fault, TimeoutError | Disconnected) or (fault and is_unsound):
                logger.warning("%s", str(fault) or f"{self._title}: close took longer than environment.timeout.")
            elif fault:
                raise fault
        self._check_connections(instances)

    def _new_instance(self, row: Row) -> EnvInstance:
        return EnvInstance(self._make, self._new_executor(), self._title, row.place, self._secrets)

    def _check_connections(self, instances: list[EnvInstance]) -> None:
        failures = [instance.disconnection for instance in instances if instance.disconnection]
        self._disconnections.add(len(failures), of=len(instances))
        if failures and self._disconnections.is_too_long:
            raise EpisodeError(f"{failures[0]} That makes {self._disconnections.length} failed connections in a row.")
        if failures:
            logger.warning("%s This cost %d of %d episodes.", failures[0], len(failures), len(instances))

    def _reset(self, instances: list[EnvInstance], rows: Sequence[Row], seeds: Sequence[int]) -> list[Any]:
        """Resets all instances at once, and returns the opening that each gave, or None."""
        distinct_rows = {id(row): row for row in rows}
        columns = {identity: self.encoder.with_decoded_images(row).columns for identity, row in distinct_rows.items()}
        arguments = [self._reset_arguments(row, columns[id(row)], seed) for row, seed in zip(rows, seeds, strict=True)]

        async def reset_all() -> list[Any]:
            # Even after an error all are waited for, so that none opens something after it was closed.
            return await asyncio.gather(
                *map(EnvInstance.reset, instances, map(copied, arguments)), return_exceptions=True
            )

        resetting = submit(reset_all())
        try:
            prompts = resetting.result()
        finally:
            resetting.cancel()
        for prompt in prompts:
            if isinstance(prompt, BaseException):
                raise prompt
        # An episode that could not be opened borrows its group's opening, since a group shares its prompt.
        group_openings = {
            id(row): prompt for row, prompt, instance in zip(rows, prompts, instances, strict=True) if instance.is_open
        }
        return [
            prompt if instance.is_open else group_openings.get(id(row))
            for row, prompt, instance in zip(rows, prompts, instances, strict=True)
        ]

    def _reset_arguments(self, row: Row, columns: Any, seed: int) -> dict[str, Any]:
        if not self._env_class:
            return {}
        row_seed = columns.get("seed")
        offered = columns | {"prompt": row.prompt, "seed": int(seed) if row_seed is None else row_seed}
        reset = functools.partial(self._env_class.reset, None)
        try:
            inspect.signature(reset).bind(**accepted_arguments(reset, offered))
        except TypeError as error:
            raise EpisodeError(
                f"{self._title} cannot be reset on {row.place}: {error}. reset is given {', '.join(offered)}, by name."
            ) from None
        return accepted_arguments(reset, offered)

    def _opening(self, row: Row, prompt: str | Messages | None, room: int, limit: float) -> ChatContext:
        if prompt is not None:
            row = dataclasses.replace(row, prompt=prompt)
            self.encoder.check(dataclasses.replace(row, place=f"The opening for {row.place}"))
        is_measured = limit == math.inf
        encoder = self.encoder.within(self._config.max_context_tokens + (self.encoder.limit or 0))
        context = ChatContext.opening(row, encoder if is_measured else self.encoder, self._escaper)
        length = len(context.ids())
        if length + room > limit:
            raise DataError(
                f"The opening for {row.place} has {length} tokens, which leaves no room for {room} new ones within "
                f"environment.max_context_tokens ({self._config.max_context_tokens}). Raise that limit."
            )
        return context


async def _close(agent_loops: list[AgentLoop], instances: list[EnvInstance]) -> list[BaseException | None]:
    await asyncio.gather(*map(AgentLoop.abandon, agent_loops))
    return await asyncio.gather(*map(EnvInstance.close, instances), return_exceptions=True)


def _load_environment(config: EnvironmentConfig, modules: dict[str, ModuleType]) -> tuple[Any, Callable[[], Any]]:
    """Returns the environment's class, and what makes an instance."""
    if not config.name:
        return None, object
    if config.name in _BUILT_IN:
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
    user_class: Any = import_function(config.name, "environment.name", modules, EpisodeError)
    methods = ("reset", "step")
    if not (inspect.isclass(user_class) and all(callable(getattr(user_class, method, None)) for method in methods)):
        raise EpisodeError(f"environment.name is {config.name}; it should be a class with the methods reset and step.")
    try:
        inspect.signature(user_class).bind(**config.options)
    except TypeError as error:
        raise ConfigError(f"environment.options do not suit the constructor of {config.name}: {error}.") from None
    return user_class, lambda: user_class(**copy.deepcopy(config.options))
