"""Runs a program against its tests, as a worker process. Expected values never enter the program's sandbox."""

import contextlib
import functools
import json
import tempfile
import time
from collections.abc import Iterator
from typing import Any, Literal

from jaxrl.rewards.code.calls import OUTPUT_BYTES, ProgramFailure, ask, exchange, require, serve_with_limits, time_limit
from jaxrl.rewards.code.comparison import same_output, same_result
from jaxrl.rewards.code.extraction import find_program, parsed, used_names, usual_imports
from jaxrl.rewards.code.sandbox import Process, Sandbox, Tool, started
from jaxrl.rewards.code.suites import AssertSuite, CaseSuite, FaultyTests, ProgramTest, Suite, read_suite

Verdict = Literal["passed", "failed", "no program"]
_PROBE = "try:\n    open(input())\nexcept OSError:\n    print('confined')"


def grade(sandbox: Sandbox, response: str, suite: Suite) -> Verdict:
    program = find_program(response, suite.tested_names)
    if program is None:
        return "no program"
    try:
        if isinstance(suite, AssertSuite):
            _run_asserts(sandbox, program, suite)
        else:
            _run_cases(sandbox, program, suite, suite.cases)
            _run_cases(sandbox, program, suite, suite.private_cases)
    except ProgramFailure:
        return "failed"
    return "passed"


def working_tool() -> Tool:
    """Returns the first sandbox tool that runs a program here and keeps a file from it. Bubblewrap hides more."""
    tool: Tool
    for tool in ("bubblewrap", "sandlock"):
        # Each has its own ways to be missing, or to be refused by the kernel.
        with tempfile.NamedTemporaryFile() as outside, contextlib.suppress(Exception):
            _run_script(Sandbox(tool, 60, 2**30), _PROBE, ProgramTest(outside.name, "confined"))
            return tool
    return "none"


def _run_cases(sandbox: Sandbox, program: str, suite: CaseSuite, cases: list[ProgramTest]) -> None:
    if not (suite.function and cases):
        for case in cases:
            _run_script(sandbox, program, case)
        return
    tree = parsed(program)
    assert tree
    with _library(sandbox, [usual_imports(used_names(tree)), program], len(cases)) as library:
        for arguments, expected in cases:
            with time_limit(sandbox.seconds):
                is_right = same_result(ask(library, "solve", suite.function, arguments), expected)
            require(is_right)


def _run_script(sandbox: Sandbox, program: str, case: ProgramTest) -> None:
    with started(sandbox, "script", {"program.py": program, "input.txt": case.given}) as process:
        deadline = time.monotonic() + sandbox.seconds
        with time_limit(sandbox.seconds):
            printed = process.stdout.read(OUTPUT_BYTES + 1)
        require(len(printed) <= OUTPUT_BYTES)
        require(process.succeeds_within(max(deadline - time.monotonic(), 0)))
    require(same_output(printed.decode(errors="replace"), case.expected))


def _run_asserts(sandbox: Sandbox, program: str, suite: AssertSuite) -> None:
    """Passes messages between the asserts and the program. Only the asserts' process can say that they passed."""
    with (
        started(sandbox, "checker", {}, len(suite.tests) + 2) as checker,
        _library(sandbox, [suite.preamble, program], len(suite.tests) + 1) as library,
    ):
        first = json.dumps([suite.preamble, suite.tested_names, suite.tests]).encode() + b"\n"
        with time_limit(sandbox.seconds):
            message = _relay(checker, library, exchange(checker, first))
        while message == "next test":
            with time_limit(sandbox.seconds):
                message = _relay(checker, library, exchange(checker, b""))


def _relay(checker: Process, library: Process, line: bytes) -> str:
    """Serves the checker's requests until it reports progress, and returns that report."""
    while line not in (b'["next test"]\n', b'["passed"]\n'):
        reply = exchange(library, line)
        line = exchange(checker, reply)
    return json.loads(line)[0]


@contextlib.contextmanager
def _library(sandbox: Sandbox, sources: list[str], tests: int) -> Iterator[Process]:
    with started(sandbox, "library", {}, tests + 1) as library:
        with time_limit(sandbox.seconds):
            ask(library, "load", sources)
        yield library


# A row's completions come one after another.
@functools.lru_cache(maxsize=1)
def _suite_from(columns: str) -> Suite:
    return read_suite(json.loads(columns))


def _handle_request(sandbox: list[Any] | None = None, response: str = "", columns: str = "") -> str:
    """Returns a verdict, or else what is wrong with the tests. Without arguments, it returns the tool to use."""
    if sandbox is None:
        return working_tool()
    try:
        return grade(Sandbox(*sandbox), response, _suite_from(columns))
    except FaultyTests as error:
        return str(error)


if __name__ == "__main__":
    serve_with_limits(_handle_request)
