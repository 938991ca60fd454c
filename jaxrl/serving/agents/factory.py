"""Checks a job's agent once, and then starts its episodes for each batch of rows."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from types import ModuleType

from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.readers.verifiers import prepare_verifiers
from jaxrl.data.rows import Row
from jaxrl.data.vision.media_tokens import media_items_of
from jaxrl.envs.config import EnvironmentConfig
from jaxrl.envs.escaping import MarkerEscaper
from jaxrl.envs.outages import FailureStreak
from jaxrl.envs.threads import submit
from jaxrl.errors import EpisodeError
from jaxrl.rollout.config import RolloutConfig
from jaxrl.serving.agents.endpoint import EpisodeServer
from jaxrl.serving.agents.episode import AgentEpisode
from jaxrl.serving.agents.function import AgentFunction
from jaxrl.serving.agents.history import CallHistory
from jaxrl.serving.backend import GenerationRequest, RequestError
from jaxrl.serving.tool_format import ToolFormat
from jaxrl.user_code import import_function

logger = logging.getLogger(__name__)


class AgentFactory:
    """Starts an `AgentEpisode` for each row, as `EnvFactory` does for an environment."""

    has_score = True

    def __init__(
        self,
        config: EnvironmentConfig,
        encoder: PromptEncoder,
        modules: dict[str, ModuleType],
        rollout: RolloutConfig,
        model_name: str,
    ):
        config.check_room_for(rollout.max_new_tokens)
        self._config = config
        self._max_new_tokens = rollout.max_new_tokens
        self._model_name = model_name
        self._agent = _load_agent(config, modules, model_name)
        self._check_request = RequestChecker(rollout)
        self._new_history = functools.partial(CallHistory, encoder, MarkerEscaper(encoder), ToolFormat(encoder))
        self._failures = FailureStreak()
        self.encoder = encoder

    def encoder_for(self, row: Row) -> PromptEncoder:
        return self.encoder

    def encode(self, row: Row) -> list[int]:
        """Returns the ids of the row's own prompt, to be measured. The agent is not run for that."""
        self._agent.check(row)
        return self.encoder.within(self._config.max_context_tokens + (self.encoder.limit or 0)).encode(row)

    @contextlib.contextmanager
    def started(
        self, rows: Sequence[Row], seeds: Sequence[int], max_new_tokens: int | None = None
    ) -> Iterator[list[AgentEpisode]]:
        """Gives an episode for each row, once all have made their first call, and ends them all afterwards."""
        limit = max_new_tokens or self._max_new_tokens
        episodes = [AgentEpisode(self._new_history(), self._check_request, self._config, limit) for _ in rows]
        with contextlib.ExitStack() as stack:
            urls = [stack.enter_context(self._server.serving(episode)) for episode in episodes]
            stack.callback(lambda: submit(_close(episodes)).result())
            submit(self._start(episodes, rows, seeds, urls)).result()
            self._fill_openings(episodes, rows)
            yield episodes
        self._report_failures(episodes, rows)

    @functools.cached_property
    def _server(self) -> EpisodeServer:
        return EpisodeServer(self.encoder, self._model_name)

    async def _start(
        self, episodes: list[AgentEpisode], rows: Sequence[Row], seeds: Sequence[int], urls: list[str]
    ) -> None:
        agents = map(self._agent.run, map(self.encoder.with_decoded_images, rows), seeds, urls)
        await asyncio.gather(*map(AgentEpisode.start, episodes, agents))

    def _fill_openings(self, episodes: list[AgentEpisode], rows: Sequence[Row]) -> None:
        """Gives each void episode something to be sampled after: its group's prompt, or else any token."""
        openings = {id(row): episode.opening for row, episode in zip(rows, episodes, strict=True) if episode.opening}
        for row, episode in zip(rows, episodes, strict=True):
            episode.opening = episode.opening or openings.get(id(row), [0, 0])

    def _report_failures(self, episodes: list[AgentEpisode], rows: Sequence[Row]) -> None:
        """Warns of lost and void episodes, and stops a run in which the agent gets nowhere whatever the model says."""
        failed = [(episode, row) for episode, row in zip(episodes, rows, strict=True) if episode.failure]
        blameless = [episode for episode, _ in failed if episode.is_void or episode.metrics["failed_connections"]]
        self._failures.add(len(blameless), of=len(episodes))
        if not failed:
            return
        episode, row = failed[0]
        failure = f"{self._agent.title}, on {row.place}: {episode.failure}"
        if self._failures.is_too_long:
            raise EpisodeError(f"{failure} That makes {self._failures.length} failed episodes in a row.")
        logger.warning("%s This cost %d of %d episodes.", failure, len(failed), len(episodes))


class RequestChecker:
    """Refuses what a turn cannot give, and warns once of each sampling option that the run overrides."""

    def __init__(self, rollout: RolloutConfig):
        self._rollout = rollout
        self._warned: set[str] = set()

    def __call__(self, request: GenerationRequest) -> None:
        if request.top_log_probs:
            raise RequestError("A run gives only the sampled tokens' log-probs. Set top_logprobs to 0.")
        if media_items_of([request.prompt_ids]):
            raise RequestError("An agent's calls cannot have images.", param="messages")
        # The trainer's log-probs, and the loss's corrections, assume the run's settings.
        options = request.sampling | ({"ignore_eos": True} if request.ignore_eos else {})
        for name, value in options.items():
            ours = getattr(self._rollout, name)
            if value != ours:
                self._warn(name, f"{name}={value}, but the run samples with rollout.{name}={ours} in training")
        if request.seed is not None:
            self._warn("seed", "a seed, but every draw follows from run.seed")

    def _warn(self, name: str, difference: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            logger.warning("The agent asks for %s. The run's settings apply, to evaluations too.", difference)


async def _close(episodes: list[AgentEpisode]) -> None:
    await asyncio.gather(*map(AgentEpisode.close, episodes))


def _load_agent(config: EnvironmentConfig, modules: dict[str, ModuleType], model_name: str) -> AgentFunction:
    assert config.agent
    if config.agent == "verifiers":
        prepare_verifiers("environment.agent: verifiers")
        from jaxrl.serving.agents.verifiers.agent import VerifiersAgent

        return VerifiersAgent(config, model_name)
    function = import_function(config.agent, "environment.agent", modules, EpisodeError)
    return AgentFunction(function, config.agent, config.options, model_name)
