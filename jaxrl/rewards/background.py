"""Work that waits, on servers or on processes, and can do so while the main thread drives the devices."""

import asyncio
import concurrent.futures
import contextlib
import os
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from typing import TypeVar

from jaxrl.envs.threads import submit

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")
PROCESSES = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 16)
_SECONDS_TO_TIDY = 10


@contextlib.contextmanager
def in_background(work: Callable[[], Awaitable[Result]], *, is_users: bool = False) -> Iterator[Callable[[], Result]]:
    """Starts `work`, and gives a function that waits for its result. Leaving the block cancels what is unfinished."""
    outcome = concurrent.futures.Future[Result]()

    async def run() -> None:
        try:
            outcome.set_result(await work())
        except BaseException as error:  # noqa: BLE001  It is raised again in the thread that waits.
            outcome.set_exception(error)

    # Users' functions have a loop of their own, because one that blocks would make our time limits run out.
    task = submit(run(), "user-rewards" if is_users else "rewards")
    try:
        yield outcome.result
    finally:
        if not outcome.done():
            task.cancel()
            concurrent.futures.wait([outcome], _SECONDS_TO_TIDY)


async def map_limited(function: Callable[[Item], Awaitable[Result]], items: Sequence[Item], most: int) -> list[Result]:
    """Works on up to `most` items at once. The first error cancels the others."""
    waiting = iter(enumerate(items))
    results = {}

    async def work() -> None:
        for index, item in waiting:
            results[index] = await function(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(most, len(items))):
                group.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [results[index] for index in range(len(items))]


async def map_distinct(function: Callable[[Key], Awaitable[Result]], items: Sequence[Key], most: int) -> list[Result]:
    """The same, but equal items, which are common in a group, are worked on once."""
    distinct = list(dict.fromkeys(items))
    results = dict(zip(distinct, await map_limited(function, distinct, most), strict=True))
    return [results[item] for item in items]
