"""One episode: each reply of the model is answered, until the episode ends or meets a limit."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Callable

from jaxrl.credentials import scrubbed
from jaxrl.data.rows import Messages
from jaxrl.envs.config import EnvironmentConfig
from jaxrl.envs.context import ChatContext, assistant_message
from jaxrl.envs.escaping import plain
from jaxrl.envs.instance import Disconnected, EnvInstance
from jaxrl.envs.messages import parsed_message
from jaxrl.envs.threads import SerialExecutor, UserCodeError, submit
from jaxrl.envs.tools import Tools, as_text


@dataclasses.dataclass
class EpisodeResult:
    """What is left of an episode once it is over."""

    metrics: dict[str, float]
    messages: Messages = dataclasses.field(default_factory=list)
    """What followed the opening. An observation that the model never got to read is left out."""
    parsed_messages: Messages = dataclasses.field(default_factory=list)
    """The same, with each reply's `reasoning_content` and `tool_calls` taken out of its `content`."""
    transcript: str = ""
    last_reply: str = ""
    score: float | None = None
    truncated: bool = False
    """Whether a limit, a timeout or a failed connection ended it."""
    is_lost: bool = False
    """Whether its environment hung or lost its connection after a reply, which may have been the cause."""
    is_void: bool = False
    """Whether its environment could not be opened, so that its reply means nothing."""


class AgentLoop(EpisodeResult):
    """All attributes but `opening` are final once the episode is over."""

    def __init__(
        self,
        context: ChatContext,
        instance: EnvInstance | None,
        tools: Tools | None,
        new_lane: Callable[[], SerialExecutor],
        config: EnvironmentConfig,
        max_new_tokens: int,
    ):
        self._context = context
        self._instance = instance
        self._tools = tools
        self._new_lane = new_lane
        self._config = config
        self._longest_context = config.max_context_tokens - max_new_tokens
        self._turn: asyncio.Task[object] | None = None
        self.opening = context.ids()
        """The first context, with the generation header."""
        counts = ["turns", "cut_turns", "timeouts"]
        counts += ["failed_connections"] if instance else []
        counts += ["tool_calls", "malformed", "tool_errors"] if tools else []
        super().__init__(dict.fromkeys(counts, 0.0))

    def reply(self, ids: list[int], cut: bool) -> concurrent.futures.Future[list[int] | None]:
        """Takes a turn's sampled ids, with their stop token. Gives the whole next context, or None at the end.

        `cut` says that the turn ran into its token limit.
        """
        assert not self.transcript, "The episode is over."
        return submit(self._take_turn(list(ids), cut))

    async def abandon(self) -> None:
        """Cancels the turn that is being answered, if there is one."""
        if self._turn and self._turn.cancel():
            await asyncio.wait([self._turn])

    async def _take_turn(self, ids: list[int], cut: bool) -> list[int] | None:
        self._turn, context = asyncio.current_task(), self._context
        reply = plain(context.escaper.reply(ids)[0])
        self.last_reply = context.encoder.decode([ids])[0]
        self.messages.append(assistant_message(reply))
        self.metrics["turns"] += 1
        self.metrics["cut_turns"] += cut
        self.is_void = self.truncated = self._instance is not None and not self._instance.is_open
        self.metrics |= {"failed_connections": 1.0} if self.is_void else {}
        if not self.is_void and (following := await self._play(ids, reply)):
            return following
        self.transcript = context.transcript(reply)
        self.parsed_messages = [parsed_message(message, self._tools) for message in self.messages]
        return None

    async def _play(self, ids: list[int], reply: str) -> list[int] | None:
        try:
            observations = await self._answer(reply)
            if observations and (following := self._go_on(ids, observations)):
                return following
            self.truncated = bool(observations)
            if self._instance:
                self.score = await self._instance.score()
                for name, value in (await self._instance.metrics()).items():
                    self.metrics[name] = self.metrics.get(name, 0.0) + value
        except (TimeoutError, Disconnected) as error:
            # The environment's state is unknown, so it is not asked for a score.
            self.truncated, self.is_lost = True, self.score is None
            self.metrics["timeouts" if isinstance(error, TimeoutError) else "failed_connections"] += 1
        return None

    async def _answer(self, reply: str) -> Messages:
        """Returns nothing if the reply ends the episode."""
        if self._tools and (calls := self._tools.calls(reply)):
            return [{"role": "tool"} | await self._use(self._tools, call) for call in calls]
        if self._instance:
            observation, done = await self._instance.step(reply)
            return [] if done else [{"role": "user", "content": observation}]
        return []

    async def _use(self, tools: Tools, call: str) -> dict[str, str]:
        self.metrics["tool_calls"] += 1
        try:
            name, bound = tools.bind(call)
        except ValueError as error:
            self.metrics["malformed"] += 1
            return {"content": f"Error: {error}"}
        with contextlib.closing(self._new_lane()) as executor:
            try:
                content = as_text(await executor.call(bound))
            except UserCodeError as raised:
                self.metrics["tool_errors"] += 1
                content = f"Error: {type(raised.error).__name__}: {scrubbed(str(raised.error))}"
            except TimeoutError:
                self.metrics["timeouts"] += 1
                content = f"Error: {name} did not finish within {self._config.timeout:g} seconds"
        return {"name": name, "content": content}

    def _go_on(self, ids: list[int], observations: Messages) -> list[int] | None:
        """Returns the next context, if the limits allow another turn."""
        if self.metrics["turns"] >= self._config.max_turns:
            return None
        escaper = self._context.escaper
        limit = self._config.max_observation_tokens
        place = self._context.place
        shown = [
            message | {"content": escaper.observation(message["content"], limit, place)} for message in observations
        ]
        context = self._context.after(ids, shown)
        if len(following := context.ids()) > self._longest_context:
            return None
        self._context = context
        self.messages += [message | {"content": plain(message["content"])} for message in shown]
        return following
