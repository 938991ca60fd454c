"""What every kind of reward is given, and what it has to offer."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxrl.data.rows import Row
from jaxrl.rewards.config import RewardConfig


@dataclasses.dataclass(frozen=True)
class TrainerState:
    """The part of transformers' `TrainerState` that rewards read."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0


class Episode(NamedTuple):
    row: Row
    label: str
    """The row's, which picks its recipe."""
    text: str
    """Without special tokens."""
    ids: Sequence[int]
    response: str
    """The text with the tags of its thought, also where the template wrote one or the tokenizer hides them."""


class Batch(NamedTuple):
    episodes: Sequence[Episode]
    state: TrainerState
    log_metric: Callable[[str, float], None]
    log_extra: Callable[[str, Sequence[Any]], None]


class Reward:
    """It has `score`, which runs on the caller's thread, or `score_async`, which runs in the background."""

    is_async = False

    def __init__(self, config: RewardConfig, key: str):
        self.config, self.key, self.title = config, key, f"{key} ({config.name})"

    def check(self, row: Row) -> bool:
        """Refuses a row that would stop the run. Returns whether this reward has all it needs to score it."""
        return True

    def load(self, reserved: int) -> None:
        """Reads any weights. `reserved` is the memory that stays in use on each device, those weights included."""

    def score(self, batch: Batch) -> Any:
        """Returns an entry for each episode: a number, None, or a number for the prompt and for each token."""
        raise NotImplementedError

    async def score_async(self, batch: Batch) -> Any:
        raise NotImplementedError
