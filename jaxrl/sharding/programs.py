"""Compiling a set of programs ahead of their use, so that no later step waits for one."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from jax.stages import Compiled, Traced

Key = TypeVar("Key")


def compile_all(programs: Mapping[Key, Traced]) -> dict[Key, Compiled]:
    # One compilation keeps a few cores busy and takes much memory, so small machines do one at a time.
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 4)) as pool:
        futures = {key: pool.submit(program.lower().compile) for key, program in programs.items()}
        return {key: future.result() for key, future in futures.items()}
