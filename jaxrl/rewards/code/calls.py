"""Calls into a sandboxed process within a time limit, from a grading worker."""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from jaxrl.rewards.code.guest.values import decode, encode
from jaxrl.rewards.code.sandbox import Process
from jaxrl.rewards.workers import serve

OUTPUT_BYTES = 2**24


class ProgramFailure(Exception):
    """The program crashed, met a limit, or gave a wrong answer."""


def ask(library: Process, operation: str, *arguments: Any) -> Any:
    request = json.dumps([operation, encode(arguments, id)]).encode() + b"\n"
    reply = exchange(library, request)
    try:
        outcome, content = json.loads(reply)
        require(outcome == "returned")
        return decode(content, lambda _: object())
    except (ValueError, TypeError, ArithmeticError, RecursionError):
        raise ProgramFailure from None


def exchange(process: Process, request: bytes) -> bytes:
    """Sends a line, and returns the next one."""
    unsent = memoryview(request)
    try:
        while unsent:
            written = os.write(process.stdin, unsent)
            unsent = unsent[written:]
    except BrokenPipeError:
        raise ProgramFailure from None
    reply = process.stdout.readline(OUTPUT_BYTES)
    require(reply.endswith(b"\n"))
    return reply


def require(condition: bool) -> None:
    if not condition:
        raise ProgramFailure


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _fail(*_: object) -> NoReturn:
    raise ProgramFailure


def serve_with_limits(handle_request: Callable[..., Any]) -> None:
    """Serves the trainer's requests, with the signal handlers that `time_limit` and a clean end need."""
    signal.signal(signal.SIGALRM, _fail)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # Which ends the sandboxes, and removes their folders.
    serve(handle_request)
