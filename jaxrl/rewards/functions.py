"""A user's reward function, called as TRL calls it."""

import contextlib
import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from jaxrl.data.rows import Row
from jaxrl.data.vision.lazy import copied
from jaxrl.errors import DataError, RewardError
from jaxrl.rewards.background import in_background
from jaxrl.rewards.config import RewardConfig
from jaxrl.rewards.reward import Reward, RewardBatch
from jaxrl.rewards.watchdog import Watchdog
from jaxrl.user_code import accepted, describe_exception, import_function

ARGUMENTS = ("prompts", "completions", "completion_ids", "episode_messages", "trainer_state", "log_metric", "log_extra")


class FunctionReward(Reward):
    def __init__(self, config: RewardConfig, key: str, modules: dict[str, ModuleType]):
        super().__init__(config, key)
        self._function = import_function(config.name, f"{key}.name", modules, RewardError)
        self.is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))
        self.watchdog = Watchdog(self.title, key, config.timeout)
        self._checked: set[tuple[str, ...]] = set()

    def check(self, row: Row) -> bool:
        if (columns := tuple(row.columns)) in self._checked:
            return True
        if taken := [name for name in columns if name in ARGUMENTS]:
            raise DataError(f"{row.place} has a column {taken[0]!r}, the name of a reward's argument. Rename it.")
        try:
            inspect.signature(self._function).bind(**accepted(self._function, dict.fromkeys([*ARGUMENTS, *columns])))
        except TypeError as error:
            raise RewardError(
                f"{self.title} cannot be called on {row.place}: {error}. "
                f"A reward is given {', '.join([*ARGUMENTS, *columns])}, by name."
            ) from None
        self._checked.add(columns)
        return True

    def score(self, batch: RewardBatch) -> Any:
        with self._blamed():
            result = self._call(batch)
            if not inspect.isawaitable(result):
                return result
            # A plain wrapper around an async function.
            with in_background(lambda: result, is_users=True) as wait:
                return wait()

    async def score_async(self, batch: RewardBatch) -> Any:
        with self._blamed():
            return await self._call(batch)

    def _call(self, batch: RewardBatch) -> Any:
        episodes = batch.episodes
        lists = {
            **{name: [it.row.columns.get(name) for it in episodes] for name in episodes[0].row.columns},
            "prompts": [it.row.prompt for it in episodes],
            "completions": [it.text if isinstance(it.row.prompt, str) else it.parsed_messages for it in episodes],
        }
        # TRL has no such argument, so on single turns it goes only to a function that names it.
        if episodes[0].episode_result or "episode_messages" in inspect.signature(self._function).parameters:
            lists["episode_messages"] = [it.parsed_messages for it in episodes]
        # A reward that edits its arguments must not change the data, or what another reward sees.
        copies = copied(accepted(self._function, lists))
        others = {
            "completion_ids": [list(it.ids) for it in episodes],
            "trainer_state": batch.state,
            "log_metric": batch.log_metric,
            "log_extra": batch.log_extra,
        }
        return self._function(**copies | accepted(self._function, others))

    @contextlib.contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise RewardError(f"{self.title} raised {describe_exception(error)}") from error
