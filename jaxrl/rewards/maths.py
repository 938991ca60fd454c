"""The maths reward. Plain numbers are compared here, and anything that needs algebra in worker processes."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import weakref

from jaxrl.data.rows import Row
from jaxrl.errors import RewardError
from jaxrl.rewards.answers import after_thought, final_answer, find_answer, guess_answer, is_prose
from jaxrl.rewards.background import PROCESSES, map_distinct
from jaxrl.rewards.config import AnswerForm, RewardConfig
from jaxrl.rewards.equivalence import are_equivalent
from jaxrl.rewards.reward import Batch, Episode
from jaxrl.rewards.rules import SECONDS, Rule

Question = tuple[str, tuple[str, ...]]


class Maths(Rule):
    is_async = True

    def __init__(self, config: RewardConfig, key: str, answer_column: str):
        super().__init__(config, key, answer_column)
        self._idle: list[_Worker] = []

    @property
    def form(self) -> AnswerForm:
        return self.config.answer_form or "box"

    def check(self, row: Row) -> bool:
        return bool(self.references(row))

    def ideal_response(self, row: Row) -> str | None:
        # A worked solution whose answer is not marked would equal itself in a box, but never what a model writes.
        unmarked = [reference for reference in self.references(row)[:1] if is_prose(final_answer(reference))]
        return unmarked[0] if unmarked else super().ideal_response(row)

    async def score_async(self, batch: Batch) -> list[float | None]:
        questions = list(map(self._question, batch.episodes))
        verdicts = await map_distinct(self._is_right, questions, self.config.concurrency or PROCESSES)
        batch.log_metric(f"reward/{self.config.label}/no_answer", sum(not it for it, _ in questions) / len(questions))
        batch.log_metric(f"reward/{self.config.label}/timed_out", verdicts.count(None) / len(verdicts))
        return [
            float(bool(it)) if references else None for it, (_, references) in zip(verdicts, questions, strict=True)
        ]

    def _question(self, episode: Episode) -> Question:
        find = guess_answer if self.config.lenient else find_answer
        answer = find(after_thought(episode.response) or "", self.form)
        return answer or "", tuple(map(final_answer, self.references(episode.row)))

    async def _is_right(self, question: Question) -> bool | None:
        """Returns None if the time ran out."""
        answer, references = question
        # Algebra is needed only if its verdict would change the result.
        if any(are_equivalent(answer, one, lambda *_: False) for one in references):
            return True
        if not any(are_equivalent(answer, one, lambda *_: True) for one in references):
            return False
        worker = self._idle.pop() if self._idle else _Worker(self.title)
        try:
            verdict = await asyncio.to_thread(worker.ask, question, self.config.timeout or SECONDS)
        except BaseException:
            worker.close()
            raise
        if verdict is not None:
            self._idle.append(worker)
        return verdict


class _Worker:
    """Ends with this object, or with this process, whose pipe it reads."""

    def __init__(self, title: str):
        self._title, self._log = title, tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "jaxrl.rewards.algebra"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for the trainer to handle.
        )
        self.close = weakref.finalize(self, _end, self._process)

    def ask(self, question: Question, seconds: float) -> bool | None:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        with contextlib.suppress(BrokenPipeError):
            requests.write(json.dumps([*question, seconds]).encode() + b"\n")
            requests.flush()
        if reply := replies.readline():
            return json.loads(reply)
        # The first is its time limit. The others are how C code takes a lack of memory or of stack.
        if -self._process.wait() in (signal.SIGPROF, signal.SIGABRT, signal.SIGSEGV):
            return None
        self._log.seek(0)
        cause = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise RewardError(
            f"{self._title}: the math-verify process ended with status {self._process.returncode}. {cause}"
        )


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
