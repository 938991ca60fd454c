"""Runs one episode: answers each reply of the model, until the episode ends or meets a limit."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from jaxrl.credentials import redact
from jaxrl.data.replies.readers import Reply
from jaxrl.data.rows import Messages
from jaxrl.data.turns import Turn, TurnLimits
from jaxrl.envs.adapters.pool import find_lease
from jaxrl.envs.config import EnvironmentConfig
from jaxrl.envs.context import ChatContext, assistant_message
from jaxrl.envs.escaping import plain
from jaxrl.envs.instance import Disconnected, EnvInstance
from jaxrl.envs.messages import parsed_message
from jaxrl.envs.threads import SerialExecutor, UserCodeError, submit
from jaxrl.envs.tools import Tools, as_text


@dataclasses.dataclass
class EpisodeResult:
    """The messages, score and metrics of an episode that is over."""

    metrics: dict[str, float]
    messages: Messages = dataclasses.field(default_factory=list)
    """The messages that followed the opening. An observation that the model never got to read is left out."""
    parsed_messages: Messages = dataclasses.field(default_factory=list)
    """The same, with each reply's `reasoning_content` and `tool_calls` taken out of its `content`."""
    transcript: str = ""
    last_reply: str = ""
    last_prompt_opens_thought: bool = False
    """Whether the last reply began within a thought, which the template had opened."""
    score: float | None = None
    truncated: bool = False
    """Whether a limit, a timeout or a failed connection ended it."""
    is_lost: bool = False
    """Whether its environment hung or lost its connection after a reply, which may have been the cause."""
    is_void: bool = False
    """Whether its environment could not be opened, so that its reply means nothing."""
    lease_id: str | None = None
    """Leads to its object from `environment.factory`, on the host that played it."""

    def __post_init__(self) -> None:
        # No field, since it cannot travel. While it is here, the object is not reset for another episode.
        self.lease = find_lease(self.lease_id)


class AgentLoop(EpisodeResult):
    """Answers the model's turns in one episode, with tool results or the environment's observations.

    It fills in its own `EpisodeResult` fields. All attributes but `opening` are final once the episode is over.
    """

    def __init__(
        self,
        context: ChatContext,
        instance: EnvInstance | None,
        tools: Tools | None,
        new_executor: Callable[[], SerialExecutor],
        config: EnvironmentConfig,
        max_new_tokens: int,
    ):
        self._context = context
        self._instance = instance
        self._tools = tools
        self._new_executor = new_executor
        self._config = config
        self._longest_context = config.max_context_tokens - max_new_tokens
        self._turn: asyncio.Task[object] | None = None
        self.opening = context.ids()
        """The first context, with the generation header."""
        self.limits = TurnLimits()
        counts = ["turns", "cut_turns", "timeouts"]
        if instance:
            counts += ["failed_connections"]
        if tools:
            counts += ["tool_calls", "malformed", "tool_errors"]
        lease = instance.lease if instance else None
        super().__init__(dict.fromkeys(counts, 0.0), lease_id=lease.id if lease else None)

    def reply(self, turn: Turn) -> concurrent.futures.Future[list[int] | None]:
        """Takes a turn, whose ids include their stop token. Gives the whole next context, or None at the end."""
        assert not self.transcript, "The episode is over."
        return submit(self._take_turn(list(turn.ids), turn.is_cut))

    async def abandon(self) -> None:
        """Cancels the turn that is being answered, if there is one."""
        if self._turn and self._turn.cancel():
            await asyncio.wait([self._turn])

    async def _take_turn(self, ids: list[int], cut: bool) -> list[int] | None:
        self._turn = asyncio.current_task()
        context = self._context
        reply = context.read(ids)
        self.last_prompt_opens_thought = context.opens_thought
        self.last_reply = context.encoder.decode([ids])[0]
        self.messages.append(assistant_message(reply.text))
        self.metrics["turns"] += 1
        self.metrics["cut_turns"] += cut
        self.is_void = self._instance is not None and not self._instance.is_open
        self.truncated = self.is_void
        if self.is_void:
            self.metrics["failed_connections"] = 1.0
        else:
            next_ids = await self._advance(ids, reply)
            if next_ids:
                return next_ids
        self.transcript = context.transcript(ids)
        self.parsed_messages = [parsed_message(message, self._tools) for message in self.messages]
        return None

    async def _advance(self, ids: list[int], reply: Reply) -> list[int] | None:
        """Answers a reply, and returns the next context. At the episode's end, takes the score and returns None."""
        try:
            observations, calls = await self._answer(reply)
            next_ids = self._extend_context(ids, observations, calls) if observations else None
            if next_ids:
                return next_ids
            self.truncated = bool(observations)
            if self._instance:
                self.truncated |= self._instance.is_truncated
                self.score = await self._instance.score()
                for name, value in (await self._instance.metrics()).items():
                    self.metrics[name] = self.metrics.get(name, 0.0) + value
        except (TimeoutError, Disconnected) as error:
            # The environment's state is unknown, so it is not asked for a score.
            self.truncated = True
            self.is_lost = self.score is None
            self.metrics["timeouts" if isinstance(error, TimeoutError) else "failed_connections"] += 1
        return None

    async def _answer(self, reply: Reply) -> tuple[Messages, list[dict[str, Any]]]:
        """Returns the tool results or the observation for a reply, and its calls; nothing if it ends the episode."""
        if self._tools and (calls := self._tools.calls(reply.text)):
            results = [{"role": "tool"} | await self._call_tool(self._tools, call) for call in calls]
            return results, list(map(self._tools.as_function, calls))
        if self._instance:
            observation, done = await self._instance.step(reply.response)
            return ([] if done else [{"role": "user", "content": observation}]), []
        return [], []

    async def _call_tool(self, tools: Tools, call: str) -> dict[str, str]:
        self.metrics["tool_calls"] += 1
        try:
            name, bound = tools.bind(call, self._instance and self._instance.environment)
        except ValueError as error:
            self.metrics["malformed"] += 1
            return {"content": f"Error: {error}"}
        with contextlib.closing(self._new_executor()) as executor:
            runner = self._instance if self._instance and tools.is_method(name) else executor
            try:
                content = as_text(await runner.call(bound))
            except UserCodeError as raised:
                self.metrics["tool_errors"] += 1
                content = f"Error: {type(raised.error).__name__}: {redact(str(raised.error))}"
            except TimeoutError:
                self.metrics["timeouts"] += 1
                content = f"Error: {name} did not finish within {self._config.timeout:g} seconds"
        return {"name": name, "content": content}

    def _extend_context(self, ids: list[int], observations: Messages, calls: list[dict[str, Any]]) -> list[int] | None:
        """Returns the next context, if the limits allow another turn."""
        if self.metrics["turns"] >= self._config.max_turns:
            return None
        escaper = self._context.escaper
        limit = self._config.max_observation_tokens
        place = self._context.place
        escaped = [
            message | {"content": escaper.observation(message["content"], limit, place)} for message in observations
        ]
        context = self._context.after(ids, escaped, calls)
        next_ids = context.ids()
        if len(next_ids) > self._longest_context:
            return None
        self._context = context
        self.messages += [message | {"content": plain(message["content"])} for message in escaped]
        return next_ids
