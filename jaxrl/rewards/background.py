"""Runs waits on servers or on processes in the background, while the main thread drives the devices."""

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
_CLEANUP_SECONDS = 10


@contextlib.contextmanager
def in_background(
    work: Callable[[], Awaitable[Result]], *, is_user_code: bool = False
) -> Iterator[Callable[[], Result]]:
    """Starts `work`, and gives a function that waits for its result. Leaving the block cancels what is unfinished."""
    outcome = concurrent.futures.Future[Result]()

    async def run() -> None:
        try:
            outcome.set_result(await work())
        except BaseException as error:  # noqa: BLE001  It is raised again in the thread that waits.
            outcome.set_exception(error)

    # Users' functions have a loop of their own, because one that blocks would make our time limits run out.
    task = submit(run(), "user-rewards" if is_user_code else "rewards")
    try:
        yield outcome.result
    finally:
        if not outcome.done():
            task.cancel()
            concurrent.futures.wait([outcome], _CLEANUP_SECONDS)


async def map_limited(function: Callable[[Item], Awaitable[Result]], items: Sequence[Item], limit: int) -> list[Result]:
    """Works on up to `limit` items at once. The first error cancels the others."""
    waiting = iter(enumerate(items))
    results = {}

    async def work() -> None:
        for index, item in waiting:
            results[index] = await function(item)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(limit, len(items))):
                group.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [results[index] for index in range(len(items))]


async def map_distinct(function: Callable[[Key], Awaitable[Result]], items: Sequence[Key], limit: int) -> list[Result]:
    """Works as `map_limited` does, but only once on equal items, which are common in a group."""
    distinct = list(dict.fromkeys(items))
    results = await map_limited(function, distinct, limit)
    result_by_item = dict(zip(distinct, results, strict=True))
    return [result_by_item[item] for item in items]
