"""Runs a function in a new process, so that its imports, caches and peak memory are its own."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

# What jaxrl sets for its own process on a CPU (jaxrl/sharding/heap.py), in the form that any process takes.
_ALLOCATOR_SETTINGS = {
    "GLIBC_TUNABLES": f"glibc.malloc.arena_max=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**62}"
}


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def in_peer_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Like `in_own_process`, with the allocator that jaxrl gives itself, so that a peer is at no disadvantage."""
    with mock.patch.dict(os.environ, _ALLOCATOR_SETTINGS):
        return in_own_process(function, *arguments)
