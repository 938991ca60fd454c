"""Compiling a set of programs ahead of their use, so that no later step waits for one."""

import functools
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.stages import Compiled, CompilerOptions, Traced

logger = logging.getLogger(__name__)
Key = TypeVar("Key")
Item = TypeVar("Item")

_CPU_OPTIONS: CompilerOptions = {
    # By default XLA also hands reductions to YNNPACK, with the arithmetic that feeds them: several times slower.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # This pass removes barriers before XLA fuses, which undoes rematerialisation and `materialised`.
    "xla_disable_hlo_passes": "cse_barrier_expander",
}


def trace_zeros(shapes: Any) -> Traced:
    """Returns a program that makes zeros with the shapes, types and shardings of a tree."""
    shardings = jax.tree.map(lambda leaf: leaf.sharding, shapes)

    def zeros() -> Any:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)

    return jax.jit(zeros, out_shardings=shardings).trace()


def compile_all(programs: Mapping[Key, Traced]) -> dict[Key, Compiled]:
    options = _compiler_options()
    # One compilation keeps a few cores busy and takes much memory, so small machines do one at a time.
    pool = ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 4))
    try:
        futures = {key: pool.submit(program.lower().compile, options) for key, program in programs.items()}
        return {key: future.result() for key, future in futures.items()}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def one_behind(calls: Iterable[Item]) -> Iterator[Item]:
    """Yields each result once the next call is made, so that devices stay busy while few large inputs wait on them."""
    held: list[Item] = []
    for result in calls:
        yield from held
        held = [result]
    yield from held


@functools.cache
def _compiler_options() -> CompilerOptions | None:
    if jax.default_backend() != "cpu":
        return None
    try:
        jax.jit(lambda: 0).lower().compile(_CPU_OPTIONS)
    except jax.errors.JaxRuntimeError:
        logger.warning("This JAX does not know the options %s, so steps on the CPU may be slower.", list(_CPU_OPTIONS))
        return None
    return _CPU_OPTIONS
