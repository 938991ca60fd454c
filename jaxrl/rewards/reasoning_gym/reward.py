"""Finds each response's answer, and hands it to the workers that run reasoning-gym's scorers."""

from typing import NamedTuple

from jaxrl.data.readers.reasoning_gym import ITEM_COLUMN
from jaxrl.data.replies.readers import after_thought
from jaxrl.data.rows import Row
from jaxrl.errors import DataError, RewardError
from jaxrl.rewards.answers import find_answer
from jaxrl.rewards.background import PROCESSES, map_distinct
from jaxrl.rewards.code.reward import open_sandbox
from jaxrl.rewards.config import RewardConfig
from jaxrl.rewards.reward import RewardBatch, RewardInput
from jaxrl.rewards.rules import Rule
from jaxrl.rewards.workers import WorkerPool
from jaxrl.user_code import require_package


class _ItemAttempt(NamedTuple):
    answer: str
    item: str


class ReasoningGymReward(Rule):
    """Scores 1 for an answer to which the scorer of its row's task gives full marks."""

    is_async = True

    def __init__(self, config: RewardConfig, key: str, answer_column: str):
        super().__init__(config, key, answer_column)
        require_package("reasoning_gym", "reasoning-gym", self.title)
        self._workers = WorkerPool("jaxrl.rewards.reasoning_gym.grader", self.title)
        self._sandbox = open_sandbox(self, self._workers, "the model's answers")

    def check(self, row: Row) -> bool:
        if not row.columns.get(ITEM_COLUMN):
            raise DataError(
                f"{row.place} is no item of reasoning-gym, which {self.title} needs. Use a source such as "
                "reasoning_gym:chain_sum, and give other rows their own rewards in scoring.recipes."
            )
        return True

    async def score_async(self, batch: RewardBatch) -> list[float | None]:
        attempts = list(map(self._attempt, batch.episodes))
        scores = await map_distinct(self._grade, attempts, self.config.concurrency or PROCESSES)
        unanswered = sum(not attempt.answer for attempt in attempts)
        batch.log_metric(f"reward/{self.config.label}/no_answer", unanswered / len(attempts))
        batch.log_metric(f"reward/{self.config.label}/failed", scores.count(None) / len(scores))
        if self.config.partial_credit:
            return [score or 0.0 for score in scores]
        return [float((score or 0.0) >= 1) for score in scores]

    def _attempt(self, episode: RewardInput) -> _ItemAttempt:
        text = after_thought(episode.response) or ""
        answer = find_answer(text, self.form) if self.form else text.strip()
        return _ItemAttempt(answer or "", episode.row.columns[ITEM_COLUMN])

    async def _grade(self, attempt: _ItemAttempt) -> float | None:
        """Returns the scorer's score, or None if it raised or met a limit."""
        if not attempt.answer:
            return 0.0
        score = await self._workers.call(self._sandbox, *attempt)
        if isinstance(score, str):
            raise RewardError(
                f"{self.title} cannot load the scorer of {score} in the sandbox. It needs Linux, reasoning-gym among "
                f"this Python's own packages, and perhaps a larger {self.key}.memory_mib."
            )
        return score
