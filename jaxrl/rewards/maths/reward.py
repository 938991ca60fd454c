"""Scores maths answers. Plain numbers are compared here, and anything that needs algebra in worker processes."""

import signal
from typing import NamedTuple, NoReturn

from jaxrl.data.replies.readers import after_thought
from jaxrl.data.rows import Row
from jaxrl.rewards.answers import final_answer, find_parts, is_prose
from jaxrl.rewards.background import PROCESSES, map_distinct
from jaxrl.rewards.config import AnswerForm, RewardConfig
from jaxrl.rewards.maths.equivalence import is_right
from jaxrl.rewards.maths.lenient import guess_parts
from jaxrl.rewards.reward import RewardBatch, RewardInput
from jaxrl.rewards.rules import SECONDS, Rule
from jaxrl.rewards.workers import WorkerPool

# The first is the time limit. The others are how C code takes a lack of memory or of stack.
_LIMIT_SIGNALS = (signal.SIGPROF, signal.SIGABRT, signal.SIGSEGV)


class _Attempt(NamedTuple):
    parts: tuple[str, ...]
    references: tuple[str, ...]


class _NeedsAlgebra(Exception):
    pass


class MathReward(Rule):
    """Scores 1 if a response's answer is mathematically the same as one of its row's references."""

    is_async = True

    def __init__(self, config: RewardConfig, key: str, answer_column: str):
        super().__init__(config, key, answer_column)
        self._workers = WorkerPool("jaxrl.rewards.maths.algebra", self.title, _LIMIT_SIGNALS)

    @property
    def form(self) -> AnswerForm:
        return self.config.answer_form or "box"

    def check(self, row: Row) -> bool:
        return bool(self.references(row))

    def ideal_response(self, row: Row) -> str | None:
        # A worked solution whose answer is not marked would equal itself in a box, but never what a model writes.
        unmarked = [reference for reference in self.references(row)[:1] if is_prose(final_answer(reference))]
        return unmarked[0] if unmarked else super().ideal_response(row)

    async def score_async(self, batch: RewardBatch) -> list[float | None]:
        attempts = list(map(self._attempt, batch.episodes))
        verdicts = await map_distinct(self._grade, attempts, self.config.concurrency or PROCESSES)
        unanswered = sum(not attempt.parts for attempt in attempts)
        batch.log_metric(f"reward/{self.config.label}/no_answer", unanswered / len(attempts))
        batch.log_metric(f"reward/{self.config.label}/timed_out", verdicts.count(None) / len(verdicts))
        return [
            float(bool(verdict)) if attempt.references else None
            for verdict, attempt in zip(verdicts, attempts, strict=True)
        ]

    def _attempt(self, episode: RewardInput) -> _Attempt:
        find = guess_parts if self.config.lenient else find_parts
        parts = find(after_thought(episode.response) or "", self.form)
        return _Attempt(tuple(parts), tuple(map(final_answer, self.references(episode.row))))

    async def _grade(self, attempt: _Attempt) -> bool | None:
        """Returns whether the attempt is right, or None if the time ran out."""
        try:
            return any(is_right(attempt.parts, reference, _no_algebra) for reference in attempt.references)
        except _NeedsAlgebra:
            return await self._workers.call(*attempt, self.config.timeout or SECONDS)


def _no_algebra(*_: object) -> NoReturn:
    raise _NeedsAlgebra
