"""Waits for a user's function: warns when it takes long, and stops it at its time limit."""

import asyncio
import contextlib
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from jaxrl.envs.threads import SerialExecutor, UserCodeError, submit
from jaxrl.errors import RewardError

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
PATIENCE_SECONDS = 30.0
_TICK_SECONDS = 0.1


class _Overdue(BaseException):
    """Raised in a function that has run out of time. It passes through that function's `except Exception`."""


class Watchdog:
    def __init__(self, title: str, key: str, timeout: float | None):
        self._title = title
        self._key = key
        self._timeout = timeout or math.inf
        # It doubles with each warning, so a function that is always slow soon gets none.
        self._patience = PATIENCE_SECONDS

    def __call__(self, work: Callable[[], Result]) -> Result:
        is_main = threading.current_thread() is threading.main_thread()
        try:
            return self._on_main_thread(work) if is_main else self._on_other_thread(work)
        except _Overdue as stop:
            raise RewardError(
                f"{self._title} did not return within {self._timeout:g} seconds. Mend it, or raise {self._key}.timeout."
            ) from stop

    def _on_main_thread(self, work: Callable[[], Result]) -> Result:
        """Runs `work` here, since it may use signals itself (SIGALRM, as a rule), and stops it with SIGVTALRM."""
        deadline = time.monotonic() + self._timeout
        is_running = False
        was_stopped = False

        def stop_if_overdue(*_: object) -> None:
            nonlocal was_stopped
            if is_running and time.monotonic() >= deadline:
                was_stopped = True
                raise _Overdue

        with _ticking(stop_if_overdue, after=min(self._patience, self._timeout)), self._watching(_signal_main_thread):
            try:
                is_running = True
                result = work()
            finally:
                is_running = False
        if was_stopped:  # A bare `except` caught it, and has made up a score.
            raise _Overdue
        return result

    def _on_other_thread(self, work: Callable[[], Result]) -> Result:
        """Runs `work` where no signal comes. With a time limit, it gets a thread that can be left behind."""
        with (
            self._watching(lambda: None),
            contextlib.closing(SerialExecutor(asyncio.Semaphore(), self._timeout)) as executor,
        ):
            if self._timeout == math.inf:
                return work()
            try:
                return submit(executor.call(work)).result()
            except TimeoutError:
                raise _Overdue from None
            except UserCodeError as raised:
                raise raised.error from raised.error.__cause__

    @contextlib.contextmanager
    def _watching(self, while_overdue: Callable[[], None]) -> Iterator[None]:
        done = threading.Event()
        start = time.monotonic()

        def watch() -> None:
            while not done.wait(_TICK_SECONDS):
                waited = time.monotonic() - start
                if waited >= self._patience:
                    self._warn()
                if waited >= self._timeout:
                    while_overdue()

        thread = threading.Thread(target=watch, name="jaxrl-watchdog", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _warn(self) -> None:
        advice = f" {self._key}.timeout sets a limit." if self._timeout == math.inf else ""
        logger.warning("Still waiting for %s after %g seconds.%s", self._title, self._patience, advice)
        self._patience *= 2


def _signal_main_thread() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)


@contextlib.contextmanager
def _ticking(handler: Callable[..., None], after: float) -> Iterator[None]:
    """Calls `handler` on a timer signal, first after `after` seconds of processor time.

    A runaway regular expression lets no other thread run, except while it is in a signal's handler.
    """
    previous_handler = signal.signal(signal.SIGVTALRM, handler)
    previous_timer = signal.setitimer(signal.ITIMER_VIRTUAL, after, _TICK_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *previous_timer)
        # By default, a tick that is still on its way would end the process.
        signal.signal(signal.SIGVTALRM, previous_handler or signal.SIG_IGN)
