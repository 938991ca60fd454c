"""Runs reasoning-gym's scorers in a sandbox, as a worker process.

One sandbox serves many answers, since importing reasoning-gym takes a thousand times as long as most scorers.
"""

import ast
import contextlib
import math
import time
from typing import Any

from jaxrl.rewards.code.calls import ProgramFailure, ask, serve_with_limits, time_limit
from jaxrl.rewards.code.grader import working_tool
from jaxrl.rewards.code.sandbox import Process, Sandbox, started

_LOAD_SECONDS = 120
# A sandbox has a time limit of its own, in case this process dies. It is replaced before that runs out.
_REUSE_SECONDS = 600


class _Scorers:
    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._process: Process | None = None
        self._expiry = 0.0

    def __call__(self, sandbox: list[Any] | None = None, answer: str = "", item: str = "") -> float | str | None:
        """Returns the score, None if the scorer failed on this answer, or the task if it cannot be loaded.

        Without arguments, it returns the sandbox tool to use.
        """
        if sandbox is None:
            return working_tool()
        limits = Sandbox(*sandbox)
        task, options, entry = ast.literal_eval(item)
        try:
            with time_limit(_LOAD_SECONDS):
                process = self._running(limits)
                ask(process, "solve", "load", [task, options])
        except ProgramFailure:
            self.close()
            return task
        try:
            with time_limit(limits.seconds):
                score = ask(process, "solve", "score", [task, options, entry, answer])
        except ProgramFailure:
            self.close()
            return None
        return score if isinstance(score, float) and math.isfinite(score) else None

    def close(self) -> None:
        self._process = None
        self._stack.close()

    def _running(self, limits: Sandbox) -> Process:
        if self._process is None or time.monotonic() > self._expiry:
            self.close()
            self._expiry = time.monotonic() + _REUSE_SECONDS
            lifetime = _REUSE_SECONDS + _LOAD_SECONDS + limits.seconds
            self._process = self._stack.enter_context(started(limits._replace(seconds=lifetime), "library", {}))
            ask(self._process, "load", ["from scorers import load, score"])
        return self._process


if __name__ == "__main__":
    with contextlib.closing(_Scorers()) as scorers:
        serve_with_limits(scorers)
