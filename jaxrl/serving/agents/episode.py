"""Runs one episode of an agent: a backend to the endpoint, and an interaction to the engine."""

import asyncio
import concurrent.futures
import dataclasses
from collections.abc import AsyncGenerator, Awaitable, Callable

from jaxrl.data.turns import Turn, TurnLimits
from jaxrl.envs.agent_loop import EpisodeResult
from jaxrl.envs.config import EnvironmentConfig
from jaxrl.envs.threads import submit
from jaxrl.serving.agents.function import AgentOutcome, AgentRaised
from jaxrl.serving.agents.history import CallHistory
from jaxrl.serving.backend import GenerationChunk, GenerationRequest, RequestError

_COUNTS = "turns", "cut_turns", "timeouts", "failed_connections", "refused_calls", "abandoned_calls", "no_turn"
# The endpoint refuses a huge prompt before it has ids. Libraries may wrap that error, but keep these words.
_TOO_LONG = "maximum context length"


@dataclasses.dataclass(frozen=True)
class PendingCall:
    request: GenerationRequest
    answer: asyncio.Future[GenerationChunk]
    """It is cancelled if the client hangs up."""


class AgentEpisode(EpisodeResult):
    """Turns each call of an agent into a turn, one at a time, and fills in its own `EpisodeResult` fields.

    The endpoint, the engine and the agent each have a thread. The episode's state changes only on the loop of `submit`.
    """

    def __init__(
        self,
        history: CallHistory,
        check: Callable[[GenerationRequest], None],
        config: EnvironmentConfig,
        max_new_tokens: int,
    ):
        """`check` raises `RequestError` for a request that no episode can serve."""
        super().__init__(dict.fromkeys(_COUNTS, 0.0))
        self._history = history
        self._check = check
        self._config = config
        self._max_new_tokens = max_new_tokens
        self._waiting = asyncio.Queue[PendingCall | None]()
        """The calls that wait for a turn. None says that the agent has ended."""
        self._current: PendingCall | None = None
        self._unread: list[tuple[GenerationRequest, GenerationChunk]] = []
        """The answers that came after their clients had hung up."""
        self._agent: asyncio.Future[AgentOutcome] | None = None
        self._is_over = False
        self.max_model_len = config.max_context_tokens
        self.opening: list[int] = []
        self.limits = TurnLimits(max_new_tokens=1)
        self.failure = ""
        """Why it is lost or void, if it is."""

    async def start(self, agent: Awaitable[AgentOutcome]) -> None:
        """Runs the agent up to its first call, which gives `opening`. Without a call, the episode is void."""
        self._agent = asyncio.ensure_future(agent)
        self._agent.add_done_callback(lambda _: self._waiting.put_nowait(None))
        self.opening = await self._next_context() or []
        if not self.opening:
            self.is_void = True
            self.is_lost = False
            self.score = None
            self.metrics["no_turn"] = 1.0
            self.failure = self.failure or "it returned before any call to base_url was served."

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[GenerationChunk, None]:
        """Waits for the request's turn, and yields it whole."""
        self._check(request)
        yield await asyncio.wrap_future(submit(self._call(request)))

    def reply(self, turn: Turn) -> concurrent.futures.Future[list[int] | None]:
        """Answers the current call. Gives the context of the next one, or None once the agent has ended."""
        return submit(self._take_turn(turn))

    async def close(self) -> None:
        """Cancels the agent if it is still running, and refuses its calls from now on."""
        self._is_over = True
        calls = [self._current, *(self._waiting.get_nowait() for _ in range(self._waiting.qsize()))]
        for call in filter(None, calls):
            if not call.answer.done():
                call.answer.set_exception(_episode_is_over())
        self._waiting.put_nowait(None)
        if self._agent:
            self._agent.cancel()
            await asyncio.gather(self._agent, return_exceptions=True)

    async def _call(self, request: GenerationRequest) -> GenerationChunk:
        if self._is_over:
            raise _episode_is_over()
        call = PendingCall(request, asyncio.get_running_loop().create_future())
        self._waiting.put_nowait(call)
        return await call.answer

    async def _take_turn(self, turn: Turn) -> list[int] | None:
        call = self._current
        if call is None:  # The engine samples a token even for a void episode, and rewards expect a reply.
            self._history.add(GenerationRequest(prompt_ids=turn.context), turn)
            self._read_history()
            return None
        self._history.add(call.request, turn)
        self.metrics["turns"] += 1
        self.metrics["cut_turns"] += turn.is_cut
        chunk = GenerationChunk(
            token_ids=list(turn.ids),
            log_probs=list(map(float, turn.log_probs)),
            top_log_probs=[],
            finish_reason="length" if turn.is_cut else "stop",
            prompt_ids=list(turn.context) if call.request.chat else None,
        )
        if call.answer.done():
            self.metrics["abandoned_calls"] += 1
            self._unread.append((call.request, chunk))
        else:
            call.answer.set_result(chunk)
        return await self._next_context()

    async def _next_context(self) -> list[int] | None:
        """Waits for a call that can be served, and returns its context. If none comes, it ends the episode."""
        assert self._agent
        self._current = None
        try:
            # Refused calls do not restart the clock, so an agent that retries them for ever is stopped too.
            async with asyncio.timeout(self._config.timeout):
                while not self._agent.done() and (call := await self._waiting.get()):
                    if context := self._admit(call):
                        return context
        except TimeoutError:
            self.metrics["timeouts"] += 1
            self._lose("it neither called the model nor returned within environment.timeout.")
        else:
            if not self._is_over:
                self._read_outcome(self._agent)
        await self.close()
        self._read_history()
        return None

    def _read_history(self) -> None:
        self.messages = self._history.messages
        self.parsed_messages = self._history.parsed_messages()
        self.transcript = self._history.transcript()
        self.last_reply = self._history.last_reply()
        self.last_prompt_opens_thought = self._history.last_prompt_opens_thought

    def _admit(self, call: PendingCall) -> list[int] | None:
        """Makes a call the current one and returns its context, unless it needs no turn or may not have one."""
        request = call.request
        if call.answer.done():
            return None
        for index, (abandoned, chunk) in enumerate(self._unread):
            # A retry gets the turn that was sampled for it, so a client's timeout does not change the episode.
            if abandoned == request:
                call.answer.set_result(chunk)
                del self._unread[index]
                return None
        context = self._history.context(request)
        refusal = self._refusal(len(context))
        self.truncated = refusal is not None
        if refusal:
            self.metrics["refused_calls"] += 1
            call.answer.set_exception(refusal)
            return None
        self._current = call
        self.limits = TurnLimits(
            max_new_tokens=min(request.max_new_tokens or self._max_new_tokens, self._max_new_tokens),
            stop_ids=request.stop_ids,
            stop_strings=request.stop_strings,
        )
        return context

    def _refusal(self, context_length: int) -> RequestError | None:
        max_turns = self._config.max_turns
        if self.metrics["turns"] >= max_turns:
            message = f"This episode has had its {max_turns} turns (environment.max_turns)."
            return RequestError(message, code="max_turns_exceeded")
        if context_length + self._max_new_tokens > self.max_model_len:
            message = (
                f"This model's {_TOO_LONG} is {self.max_model_len} tokens (environment.max_context_tokens), but the "
                f"prompt has {context_length}, and {self._max_new_tokens} are kept for the reply."
            )
            return RequestError(message, param="messages", code="context_length_exceeded")
        return None

    def _read_outcome(self, agent: asyncio.Future[AgentOutcome]) -> None:
        try:
            self.score, metrics = agent.result()
        except AgentRaised as error:
            # After a refusal, the exception is most likely the client's for it.
            if not (error.is_failed_connection or self.truncated or _TOO_LONG in error.problem):
                raise
            self.metrics["failed_connections"] += error.is_failed_connection
            self._lose(error.problem)
        else:
            for name, value in metrics.items():
                self.metrics[name] = self.metrics.get(name, 0.0) + value

    def _lose(self, failure: str) -> None:
        self.is_lost = True
        self.truncated = True
        self.failure = failure


def _episode_is_over() -> RequestError:
    return RequestError("This episode has ended.", status=404, code="episode_not_found")
