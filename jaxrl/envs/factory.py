"""Checks a job's environment and tools once, and then starts episodes for each batch of rows."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from jaxrl.credentials import secrets_in
from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Messages, Row
from jaxrl.envs.agent_loop import AgentLoop
from jaxrl.envs.config import EnvironmentConfig
from jaxrl.envs.context import ChatContext
from jaxrl.envs.escaping import MarkerEscaper
from jaxrl.envs.instance import Disconnected, EnvInstance, EnvRuntime
from jaxrl.envs.loading import load_environments
from jaxrl.envs.outages import FailureStreak
from jaxrl.envs.threads import SerialExecutor, submit
from jaxrl.envs.tools import Tools
from jaxrl.errors import ConfigError, DataError, EpisodeError, suggest

logger = logging.getLogger(__name__)
# As in TRL, this column says which of several environments a row is for.
_ROUTE = "environment"


class EnvFactory:
    """Starts an `AgentLoop` for each row, with its own instance of the environment if the job has one."""

    def __init__(
        self, config: EnvironmentConfig, encoder: PromptEncoder, modules: dict[str, ModuleType], max_new_tokens: int
    ):
        if not encoder.is_templated:
            raise ConfigError(
                f"environment.{config.main_key} needs a chat template to mark the turns, "
                "but the model has none or data.chat_template is false."
            )
        config.check_room_for(max_new_tokens)
        self._config = config
        self._max_new_tokens = max_new_tokens
        self._plain_encoder = encoder
        self._escaper = MarkerEscaper(encoder)
        self._title = f"The environment {config.name or config.url}"
        self._new_executor = functools.partial(SerialExecutor, asyncio.Semaphore(config.concurrency), config.timeout)
        runtime = EnvRuntime(self._title, self._new_executor, secrets_in(config.options))
        self._specs = load_environments(config, runtime, modules)
        methods = {route: spec.methods for route, spec in self._specs.items()} or {None: {}}
        self._tools = {
            route: Tools(config.tools, encoder, modules, own) if config.tools or own else None
            for route, own in methods.items()
        }
        self._disconnections = FailureStreak()
        self.has_score = any(spec.has_score for spec in self._specs.values())

    def encoder_for(self, row: Row) -> PromptEncoder:
        """Returns the encoder that describes the row's tools."""
        tools = self._tools[self._route(row)]
        return tools.encoder if tools else self._plain_encoder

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
        instances = [self._specs[self._route(row)].new_instance(row.place) for row in rows if self._specs]
        agent_loops: list[AgentLoop] = []
        try:
            prompts = self._reset(instances, rows, seeds) if self._specs else []
            # A group shares its opening, and so whatever is computed from its media.
            openings: dict[tuple[int, str], ChatContext] = {}
            for row, prompt, instance in itertools.zip_longest(rows, prompts, instances):
                key = (id(row), repr(prompt))
                if key not in openings:
                    openings[key] = self._opening(row, prompt, room, limit)
                tools = self._tools[self._route(row)]
                agent_loop = AgentLoop(openings[key], instance, tools, self._new_executor, self._config, room)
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

    def _route(self, row: Row) -> str | None:
        """Returns the name of the row's environment, if the job has several."""
        if None in self._tools:
            return None
        name = row.columns.get(_ROUTE)
        if not (isinstance(name, str) and name in self._specs):
            raise DataError(
                f"{row.place} has {name!r} in the column {_ROUTE!r}, which should pick one of environment.factory. "
                f"{suggest(str(name), map(str, self._specs))}"
            )
        return name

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
        columns = {identity: self._columns_of(row) for identity, row in distinct_rows.items()}

        async def reset(instance: EnvInstance, row: Row, seed: int) -> Any:
            row_seed = row.columns.get("seed")
            return await instance.reset(row.prompt, columns[id(row)], int(seed) if row_seed is None else row_seed)

        async def reset_all() -> list[Any]:
            # Even after an error all are waited for, so that none opens something after it was closed.
            return await asyncio.gather(*map(reset, instances, rows, seeds), return_exceptions=True)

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

    def _columns_of(self, row: Row) -> dict[str, Any]:
        columns = dict(self._plain_encoder.with_decoded_images(row).columns)
        if self._route(row) is not None:
            del columns[_ROUTE]
        return columns

    def _opening(self, row: Row, prompt: str | Messages | None, room: int, limit: float) -> ChatContext:
        encoder = self.encoder_for(row)
        if prompt is not None:
            row = dataclasses.replace(row, prompt=prompt)
            encoder.check(dataclasses.replace(row, place=f"The opening for {row.place}"))
        if limit == math.inf:  # It is only being measured.
            encoder = encoder.within(self._config.max_context_tokens + (encoder.limit or 0))
        context = ChatContext.opening(row, encoder, self._escaper)
        length = len(context.ids())
        if length + room > limit:
            raise DataError(
                f"The opening for {row.place} has {length} tokens, which leaves no room for {room} new ones within "
                f"environment.max_context_tokens ({self._config.max_context_tokens}). Raise that limit."
            )
        return context


async def _close(agent_loops: list[AgentLoop], instances: list[EnvInstance]) -> list[BaseException | None]:
    await asyncio.gather(*map(AgentLoop.abandon, agent_loops))
    return await asyncio.gather(*(instance.close() for instance in instances), return_exceptions=True)
