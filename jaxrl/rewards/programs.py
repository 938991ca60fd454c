"""The code reward: each test runs the response's program in a process of its own, and is judged in this one."""

import ast
import asyncio
import contextlib
import json
import os
import re
import reprlib
import signal
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl.data.rows import Row
from jaxrl.errors import DataError, RewardError
from jaxrl.rewards.answers import after_thought
from jaxrl.rewards.background import PROCESSES, map_distinct
from jaxrl.rewards.config import RewardConfig
from jaxrl.rewards.reward import Batch, Reward
from jaxrl.rewards.rules import is_blank

SECONDS = 6.0
_RUNNER = Path(__file__).with_name("runner.py")
# It asks for fresh memory, since a process that is already past its limit runs on until it does.
_TRIVIAL = "bytearray(2**21)\nprint(input())"
_FENCE = re.compile(r"([ \t]*)`{3,}[ \t]*([^`\s]*)[^`]*")


class Test(NamedTuple):
    function: str
    """Empty for a program that reads and prints."""
    given: str
    wanted: str
    """For a function, both are JSON."""

    def accepts(self, output: bytes) -> bool:
        if not self.function:
            return _lines(output.decode(errors="replace")) == _lines(self.wanted)
        try:
            return json.loads(output) == json.loads(self.wanted)
        except (ValueError, RecursionError):
            return False


class Programs(Reward):
    is_async = True

    def __init__(self, config: RewardConfig, key: str, answer_column: str):
        super().__init__(config, key)
        self._column, self._has_run = answer_column, False
        warnings.filterwarnings("ignore", module="<response>")

    def check(self, row: Row) -> bool:
        return bool(self._tests(row))

    async def score_async(self, batch: Batch) -> list[float | None]:
        # Otherwise a limit that no program can meet would look like a model that cannot write one.
        if not self._has_run and not await self._passes((_TRIVIAL, (Test("", "1", "1"),))):
            raise RewardError(
                f"{self.title} cannot run even a trivial program. It needs Linux, and may need a larger "
                f"{self.key}.memory_mib or {self.key}.timeout."
            )
        self._has_run = True
        rows = {id(episode.row): episode.row for episode in batch.episodes}
        tests = {identity: self._tests(row) for identity, row in rows.items()}
        trials = [(find_program(after_thought(it.response) or ""), tests[id(it.row)]) for it in batch.episodes]
        verdicts = await map_distinct(self._passes, trials, self.config.concurrency or PROCESSES)
        batch.log_metric(f"reward/{self.config.label}/no_answer", sum(not it for it, _ in trials) / len(trials))
        return [float(verdict) if tests else None for verdict, (_, tests) in zip(verdicts, trials, strict=True)]

    async def _passes(self, trial: tuple[str | None, tuple[Test, ...]]) -> bool:
        program, tests = trial
        for test in tests:
            output = None if program is None else await self._run(program, test)
            if output is None or not test.accepts(output):
                return False
        return True

    async def _run(self, program: str, test: Test) -> bytes | None:
        """Returns what the program wrote, or None if it failed. Files, unlike pipes, fall under its size limit."""
        seconds = self.config.timeout or SECONDS
        command = sys.executable, "-I", "-X", "utf8", _RUNNER, seconds, self.config.memory_mib * 2**20, test.function
        with (
            tempfile.TemporaryDirectory(prefix="jaxrl-", ignore_cleanup_errors=True) as folder,
            tempfile.TemporaryFile() as given,
            tempfile.TemporaryFile() as output,
        ):
            Path(folder, "program.py").write_bytes(program.encode())
            given.write(test.given.encode())
            given.seek(0)
            process = await asyncio.create_subprocess_exec(
                *map(str, command),
                stdin=given,
                stdout=output,
                stderr=asyncio.subprocess.DEVNULL,
                cwd=folder,
                env={},
                start_new_session=True,
            )
            try:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), seconds)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
            output.seek(0)
            return output.read() if process.returncode == 0 else None

    def _tests(self, row: Row) -> tuple[Test, ...]:
        given = row.columns.get(self._column)
        try:
            return () if is_blank(given) else read_tests(given)
        except (ValueError, TypeError, RecursionError) as error:
            raise DataError(
                f"{row.place}, column {self._column!r}, is {reprlib.repr(given)}: {error}. {self.title} needs "
                '{"inputs": [...], "outputs": [...]}, and "fn_name" if a function is to be called.'
            ) from None


def find_program(text: str) -> str | None:
    """Returns the last fenced block that parses, of those tagged `python` or `py` or not at all."""
    blocks, opening, lines = [], None, list[str]()
    for line in text.split("\n"):
        fence = _FENCE.fullmatch(line)
        if opening is None:
            opening, lines = fence, []
        elif fence and not fence[2]:
            blocks += ["\n".join(lines)] if opening[2].lower() in ("python", "py", "") else []
            opening = None
        else:
            lines.append(line.removeprefix(opening[1]))
    return next(filter(_parses, reversed(blocks)), None)


def read_tests(given: Any) -> tuple[Test, ...]:
    tests = json.loads(given) if isinstance(given, str) else given
    if not (isinstance(tests, dict) and all(isinstance(tests.get(side), list) for side in ("inputs", "outputs"))):
        raise ValueError("it lacks a list of inputs or of outputs")
    inputs, outputs, name = tests["inputs"], tests["outputs"], tests.get("fn_name") or ""
    if not inputs or len(inputs) != len(outputs):
        raise ValueError(f"it has {len(inputs)} inputs and {len(outputs)} outputs")
    if name and not (isinstance(name, str) and name.isidentifier()):
        raise ValueError("fn_name is no name of a function")
    return tuple(
        _call_test(name, *pair) if name else Test("", *map(_text, pair)) for pair in zip(inputs, outputs, strict=True)
    )


def _call_test(name: str, given: Any, wanted: Any) -> Test:
    """LiveCodeBench writes an argument a line, and the result, as JSON text."""
    if isinstance(given, str):
        given, wanted = [json.loads(line) for line in given.splitlines()], json.loads(wanted)
    if not isinstance(given, list):
        raise ValueError("each input should be a list of arguments")
    return Test(name, json.dumps(given), json.dumps(wanted))


def _text(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise ValueError("without fn_name, each input and output should be text or a list of lines")
    return "\n".join(map(str, lines))


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().split("\n")]


def _parses(source: str) -> bool:
    try:
        return bool(ast.parse(source, "<response>").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
