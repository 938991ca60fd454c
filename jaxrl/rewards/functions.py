"""Calls a user's reward function as TRL calls it."""

import contextlib
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Row
from jaxrl.data.vision.lazy import copied
from jaxrl.errors import DataError, RewardError
from jaxrl.rewards.background import in_background
from jaxrl.rewards.config import RewardConfig
from jaxrl.rewards.reward import Reward, RewardBatch, RewardInput
from jaxrl.rewards.watchdog import Watchdog
from jaxrl.user_code import accepted_arguments, describe_exception, import_function

ARGUMENTS = ("prompts", "completions", "completion_ids", "episode_messages", "trainer_state", "log_metric", "log_extra")
_RAW = "raw_completions"


class FunctionReward(Reward):
    def __init__(
        self,
        config: RewardConfig,
        key: str,
        modules: dict[str, ModuleType],
        encoder: PromptEncoder | None,
        *,
        gets_environments: bool,
    ):
        super().__init__(config, key)
        self._encoder = encoder
        self._gets_environments = gets_environments
        self._arguments: tuple[str, ...] = (*ARGUMENTS, "environments") if gets_environments else ARGUMENTS
        self._function = import_function(config.name, f"{key}.name", modules, RewardError)
        # It costs a second decoding, so it goes only to a function that names it.
        if encoder and _RAW in inspect.signature(self._function).parameters:
            self._arguments += (_RAW,)
        self.is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))
        self.watchdog = Watchdog(self.title, key, config.timeout)
        self._checked_columns: set[tuple[str, ...]] = set()

    def check(self, row: Row) -> bool:
        columns = tuple(row.columns)
        if columns in self._checked_columns:
            return True
        if taken := [name for name in columns if name in self._arguments]:
            raise DataError(f"{row.place} has a column {taken[0]!r}, the name of a reward's argument. Rename it.")
        offered = dict.fromkeys([*self._arguments, *columns])
        try:
            inspect.signature(self._function).bind(**accepted_arguments(self._function, offered))
        except TypeError as error:
            raise RewardError(
                f"{self.title} cannot be called on {row.place}: {error}. "
                f"A reward is given {', '.join([*self._arguments, *columns])}, by name."
            ) from None
        self._checked_columns.add(columns)
        return True

    def score(self, batch: RewardBatch) -> Any:
        with self._as_reward_error():
            result = self._call(batch)
            if not inspect.isawaitable(result):
                return result
            # A plain wrapper around an async function.
            with in_background(lambda: result, is_user_code=True) as wait:
                return wait()

    async def score_async(self, batch: RewardBatch) -> Any:
        with self._as_reward_error():
            return await self._call(batch)

    def _call(self, batch: RewardBatch) -> Any:
        episodes = batch.episodes
        per_episode = {
            **{name: [episode.row.columns.get(name) for episode in episodes] for name in episodes[0].row.columns},
            "prompts": [episode.row.prompt for episode in episodes],
            "completions": [
                episode.text if isinstance(episode.row.prompt, str) else episode.parsed_messages for episode in episodes
            ],
        }
        # TRL has no such argument, so on single turns it goes only to a function that names it.
        if episodes[0].episode_result or "episode_messages" in inspect.signature(self._function).parameters:
            per_episode["episode_messages"] = [episode.parsed_messages for episode in episodes]
        # A reward that edits its arguments must not change the data, or what another reward sees.
        copies = copied(accepted_arguments(self._function, per_episode))
        other_arguments: dict[str, Any] = {
            "completion_ids": [list(episode.ids) for episode in episodes],
            "trainer_state": batch.state,
            "log_metric": batch.log_metric,
            "log_extra": batch.log_extra,
        }
        if self._encoder and _RAW in self._arguments:
            other_arguments[_RAW] = [self._encoder.decode_raw(episode.ids) for episode in episodes]
        if self._gets_environments:
            other_arguments["environments"] = list(map(_environment_of, episodes))
        return self._function(**copies | accepted_arguments(self._function, other_arguments))

    @contextlib.contextmanager
    def _as_reward_error(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise RewardError(f"{self.title} raised {describe_exception(error)}") from error


def _environment_of(episode: RewardInput) -> Any:
    """Returns the episode's object from `environment.factory`, as the episode left it; None if none could be made."""
    lease = episode.episode_result and episode.episode_result.lease
    return lease.environment if lease else None
