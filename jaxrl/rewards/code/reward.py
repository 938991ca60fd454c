"""Checks rows for the code reward, and hands responses to the grading workers. This is the trainer's side."""

import json
import logging
import reprlib
from typing import Any, NamedTuple

from jaxrl.data.replies.readers import after_thought
from jaxrl.data.rows import Row, as_messages, text_of
from jaxrl.errors import ConfigError, DataError, RewardError
from jaxrl.rewards.background import PROCESSES, map_distinct
from jaxrl.rewards.code.sandbox import Sandbox
from jaxrl.rewards.code.suites import FaultyTests, read_suite, suite_columns
from jaxrl.rewards.config import RewardConfig
from jaxrl.rewards.reward import Reward, RewardBatch
from jaxrl.rewards.rules import is_blank
from jaxrl.rewards.workers import WorkerPool

logger = logging.getLogger(__name__)
SECONDS = 6.0
_NO_SANDBOX = (
    "no sandbox works on this machine. On Linux 6.12 or later, run pip install sandlock. On an older one, install "
    "bubblewrap, as with apt install bubblewrap, and allow it user namespaces"
)


class _ProgramAttempt(NamedTuple):
    response: str
    tests: str
    """The columns that hold the tests, as JSON; empty if the row has none."""
    place: str


# It asks for fresh memory, since a process that is already past its limit runs on until it does.
_TRIVIAL = _ProgramAttempt(
    "```\nbytearray(2**21)\nprint(input())\n```", '{"answer": {"inputs": [1], "outputs": [1]}}', ""
)


def open_sandbox(reward: Reward, workers: WorkerPool, what: str) -> Sandbox:
    """Returns the sandbox in which a reward's workers run `what`. Having none is an error, unless that is allowed."""
    config = reward.config
    sandbox = Sandbox(workers.call_now(), config.timeout or SECONDS, config.memory_mib * 2**20)
    if sandbox.tool == "none" and not config.allow_execution:
        raise ConfigError(
            f"{reward.title} runs {what}, but {_NO_SANDBOX}. To run them with your own rights to "
            f"files and network, on a machine that you can spare, set {reward.key}.allow_execution: true."
        )
    if sandbox.tool == "none":
        logger.warning("%s runs %s with your own rights, since %s.", reward.title, what, _NO_SANDBOX)
    return sandbox


class CodeReward(Reward):
    """Scores 1 if the program in a response passes all of its row's tests."""

    is_async = True

    def __init__(self, config: RewardConfig, key: str, answer_column: str):
        super().__init__(config, key)
        self._answer_column = answer_column
        self._has_run = False
        self._has_warned = False
        self._workers = WorkerPool("jaxrl.rewards.code.grader", self.title)
        self._sandbox = open_sandbox(self, self._workers, "the model's programs")

    def check(self, row: Row) -> bool:
        columns = self._test_columns(row)
        if not columns:
            return False
        try:
            names = read_suite(columns).tested_names
        except FaultyTests as error:
            raise self._faulty_tests(row.place, columns, str(error)) from None
        unnamed = [name for name in names if name not in "\n".join(map(text_of, row.messages))]
        if unnamed and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s: the tests of %s call %s, which its prompt does not name, so the model can only guess. "
                "See docs/rewards.md#published-data-sets.",
                self.title,
                row.place,
                unnamed[0],
            )
        return True

    async def score_async(self, batch: RewardBatch) -> list[float | None]:
        # Otherwise a limit that no program can meet would look like a model that cannot write one.
        if not self._has_run and await self._grade(_TRIVIAL) != "passed":
            raise RewardError(
                f"{self.title} cannot run even a trivial program. It needs Linux, and may need a larger "
                f"{self.key}.memory_mib or {self.key}.timeout."
            )
        self._has_run = True
        rows = {id(episode.row): episode.row for episode in batch.episodes}
        tests_by_row = {}
        for identity, row in rows.items():
            columns = self._test_columns(row)
            tests_by_row[identity] = json.dumps(columns, default=str) if columns else ""
        attempts = [
            _ProgramAttempt(after_thought(episode.response) or "", tests_by_row[id(episode.row)], episode.row.place)
            for episode in batch.episodes
        ]
        verdicts = await map_distinct(self._grade, attempts, self.config.concurrency or PROCESSES)
        batch.log_metric(f"reward/{self.config.label}/no_answer", verdicts.count("no program") / len(verdicts))
        return [None if verdict is None else float(verdict == "passed") for verdict in verdicts]

    async def _grade(self, attempt: _ProgramAttempt) -> str | None:
        if not attempt.tests:
            return None
        verdict = await self._workers.call(self._sandbox, attempt.response, attempt.tests)
        if verdict not in ("passed", "failed", "no program"):
            raise self._faulty_tests(attempt.place, json.loads(attempt.tests), verdict)
        return verdict

    def _test_columns(self, row: Row) -> dict[str, Any]:
        filled = {
            name: value
            for name, value in row.own_columns.items()
            if isinstance(value, list | dict) or not is_blank(value)
        }
        prompt = row.bare_prompt or text_of(as_messages(row.prompt)[-1])
        return suite_columns({"prompt": prompt} | filled, self._answer_column)

    def _faulty_tests(self, place: str, columns: dict[str, Any], reason: str) -> DataError:
        name, value = next(iter(columns.items()))
        column = self._answer_column if name == "answer" else name
        return DataError(
            f"{place}, column {column!r}, is {reprlib.repr(value)}, which are no "
            f'tests: {reason}. {self.title} needs {{"inputs": [...], "outputs": [...]}}, and "fn_name" if a function '
            "is to be called, or a row of HumanEval, MBPP, APPS or LiveCodeBench."
        )
