"""Defines the base class of all rewards, and the inputs that they are given."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxrl.data.rows import Messages, Row, as_messages
from jaxrl.envs.agent_loop import EpisodeResult
from jaxrl.rewards.config import RewardConfig


@dataclasses.dataclass(frozen=True)
class TrainerState:
    """The part of transformers' `TrainerState` that rewards read."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0


class RewardInput(NamedTuple):
    """One episode to score: a completion, with the row that it answers."""

    row: Row
    label: str
    """The row's label, which picks its recipe."""
    text: str
    """The completion, as `PromptEncoder.decode` gives it."""
    ids: Sequence[int]
    response: str
    """The text with the tags of its thought, also where the template wrote one or the tokenizer hides them."""
    episode_result: EpisodeResult | None = None
    """Set if there is an environment. The text and ids are then those of the last turn."""

    @property
    def messages(self) -> Messages:
        """All messages that followed the prompt."""
        return self.episode_result.messages if self.episode_result else [{"role": "assistant", "content": self.text}]

    @property
    def parsed_messages(self) -> Messages:
        """The messages as TRL has them. It takes replies apart only where there are tools or an environment."""
        return self.episode_result.parsed_messages if self.episode_result else self.messages

    def with_history(self) -> "RewardInput":
        """Returns the episode as one reply to a prompt that holds the turns before it."""
        earlier = self.messages[:-1]
        if not earlier:
            return self
        prompt = [*as_messages(self.row.prompt), *earlier]
        return self._replace(row=dataclasses.replace(self.row, prompt=prompt))


class RewardBatch(NamedTuple):
    episodes: Sequence[RewardInput]
    state: TrainerState
    log_metric: Callable[[str, float], None]
    log_extra: Callable[[str, Sequence[Any]], None]


class Reward:
    """The base class of rewards.

    A subclass has `score`, which runs on the caller's thread, or sets `is_async` and has `score_async`, which runs in
    the background.
    """

    is_async = False

    def __init__(self, config: RewardConfig, key: str):
        self.config = config
        self.key = key
        self.title = f"{key} ({config.name})"

    def check(self, row: Row) -> bool:
        """Refuses a row that would stop the run. Returns whether this reward has all it needs to score it."""
        return True

    def load(self, reserved: int) -> None:
        """Reads any weights. `reserved` is the memory that stays in use on each device, those weights included."""

    def score(self, batch: RewardBatch) -> Any:
        """Returns an entry for each episode: a number, None, or a number for the prompt and for each token."""
        raise NotImplementedError

    async def score_async(self, batch: RewardBatch) -> Any:
        raise NotImplementedError


class EnvironmentScore(Reward):
    """The score that an episode's environment gave it."""

    def score(self, batch: RewardBatch) -> list[float | None]:
        return [episode.episode_result.score if episode.episode_result else None for episode in batch.episodes]
