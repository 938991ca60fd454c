"""Runs users' code, plain or async, so that a call that hangs holds up neither other episodes nor the exit."""

import asyncio
import concurrent.futures
import contextlib
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")
_loops: dict[str, asyncio.AbstractEventLoop] = {}
_starting = threading.Lock()


class UserCodeError(Exception):
    """Carries what a user's code raised, which could otherwise pass for our own timeout, or stop an event loop."""

    def __init__(self, error: BaseException):
        self.error = error


def submit(work: Coroutine[Any, Any, Result], loop: str = "episodes") -> concurrent.futures.Future[Result]:
    """Runs `work` on the background event loop of that name.

    A loop lasts as long as the process, since an async client is tied to the loop that first used it.
    """
    with _starting:
        if loop not in _loops:
            _loops[loop] = asyncio.new_event_loop()
            threading.Thread(target=_loops[loop].run_forever, name=f"jaxrl-{loop}", daemon=True).start()
    return asyncio.run_coroutine_threadsafe(work, _loops[loop])


class SerialExecutor:
    """Makes calls one after another on one thread, as an SQLite connection or a browser needs.

    The thread is a daemon: Python would wait at exit for those of a `ThreadPoolExecutor`.
    """

    def __init__(self, slots: asyncio.Semaphore, timeout: float):
        self._slots = slots
        self._timeout = timeout
        self._jobs: queue.SimpleQueue[Any] | None = None

    async def call(self, function: Callable[[], Any], lock: asyncio.Lock | None = None) -> Any:
        """Calls `function`, holding any `lock`, and then awaits its result if that is awaitable.

        Raises `UserCodeError` or `TimeoutError`. The wait for a free slot or for the lock does not count as time taken.
        """
        async with self._slots:
            async with lock or contextlib.nullcontext(), asyncio.timeout(self._timeout) as limit:
                result = await self._on_thread(function)
            if not inspect.isawaitable(result):
                return result
            async with asyncio.timeout_at(limit.when()):
                # Users' coroutines have a loop of their own, because one that blocks would stop our clocks.
                return await asyncio.wrap_future(submit(_awaited(result), "environments"))

    async def _on_thread(self, function: Callable[[], Any]) -> Any:
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            threading.Thread(target=_work, args=[self._jobs], name="jaxrl-episode", daemon=True).start()
        outcome = concurrent.futures.Future[Any]()
        self._jobs.put((function, outcome))
        try:
            return await asyncio.wrap_future(outcome)
        except asyncio.CancelledError:
            self.close()  # A thread cannot be stopped, so the next call gets a new one.
            raise

    def close(self) -> None:
        if self._jobs:
            self._jobs.put(None)
        self._jobs = None


def _work(jobs: queue.SimpleQueue[Any]) -> None:
    for function, outcome in iter(jobs.get, None):
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # Nobody is waiting any more.
            try:
                result = function()
            except BaseException as error:  # noqa: BLE001  It is raised again for whoever waits.
                outcome.set_exception(UserCodeError(error))
            else:
                outcome.set_result(result)


async def _awaited(pending: Awaitable[Any]) -> Any:
    try:
        return await pending
    except BaseException as error:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise UserCodeError(error) from error
