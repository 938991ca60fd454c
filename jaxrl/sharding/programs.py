"""Compiling a set of programs ahead of their use, so that no later step waits for one."""

import functools
import logging
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
from jax.stages import Compiled, Traced

logger = logging.getLogger(__name__)
Key = TypeVar("Key")

# By default XLA also hands reductions to YNNPACK, with the arithmetic that feeds them, which is several times slower.
_CPU_OPTIONS: jax.stages.CompilerOptions = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
}


def compile_all(programs: Mapping[Key, Traced]) -> dict[Key, Compiled]:
    options = _compiler_options()
    # One compilation keeps a few cores busy and takes much memory, so small machines do one at a time.
    pool = ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 4))
    try:
        futures = {key: pool.submit(program.lower().compile, options) for key, program in programs.items()}
        return {key: future.result() for key, future in futures.items()}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@functools.cache
def _compiler_options() -> jax.stages.CompilerOptions | None:
    if jax.default_backend() != "cpu":
        return None
    try:
        jax.jit(lambda: 0).lower().compile(_CPU_OPTIONS)
    except jax.errors.JaxRuntimeError:
        logger.warning("This JAX does not know the option %s, so steps on the CPU may be slower.", *_CPU_OPTIONS)
        return None
    return _CPU_OPTIONS
