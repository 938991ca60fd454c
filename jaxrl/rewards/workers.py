"""Runs long-lived processes that grade for a reward: a JSON request a line, and a JSON reply for each."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Collection
from typing import Any

from jaxrl.errors import RewardError

_CLEANUP_SECONDS = 5


class WorkerPool:
    """A pool of grading processes, which grows to the most calls that have been under way at once."""

    def __init__(self, module: str, title: str, limit_signals: Collection[int] = ()):
        """`module` calls `serve`. If one of `limit_signals` ends a worker, its request met a limit."""
        self._module = module
        self._title = title
        self._limit_signals = limit_signals
        self._idle: list[_Worker] = []

    async def call(self, *arguments: Any) -> Any:
        """Returns the worker's reply, or None if the request met a limit."""
        worker = self._take()
        try:
            return await asyncio.to_thread(self._ask, worker, arguments)
        except BaseException:
            worker.close()
            raise

    def call_now(self, *arguments: Any) -> Any:
        return self._ask(self._take(), arguments)

    def _take(self) -> "_Worker":
        return self._idle.pop() if self._idle else _Worker(self._module)

    def _ask(self, worker: "_Worker", arguments: tuple[Any, ...]) -> Any:
        reply = worker.ask(json.dumps(arguments).encode() + b"\n")
        if reply:
            self._idle.append(worker)
            return json.loads(reply)
        status = worker.process.wait()
        if -status in self._limit_signals:
            return None
        raise RewardError(f"{self._title}: its grading process ended with status {status}. {worker.last_error_line()}")


class _Worker:
    """One grading process. It ends with this object, or with this process, whose pipe it reads."""

    def __init__(self, module: str):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for the trainer to handle.
        )
        self.close = weakref.finalize(self, _end, self.process)

    def ask(self, request: bytes) -> bytes:
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(request)
            self.process.stdin.flush()
        return self.process.stdout.readline()

    def last_error_line(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace").strip().rpartition("\n")[2]


def _end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_CLEANUP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def serve(function: Callable[..., Any]) -> None:
    """Answers requests with `function`, inside a worker. Returns when the trainer has gone."""
    replies = sys.stdout
    sys.stdout = sys.stderr
    for line in sys.stdin:
        result = function(*json.loads(line))
        print(json.dumps(result), file=replies, flush=True)
