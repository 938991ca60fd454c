"""Compiles programs ahead of their use, in the background, while the devices run those that are ready."""

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.stages import Compiled, CompilerOptions, Lowered, Traced

from jaxrl.sharding.rules import shardings_of

logger = logging.getLogger(__name__)
Item = TypeVar("Item")

COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {
        # By default XLA also hands reductions to YNNPACK, with the arithmetic that feeds them: several times slower.
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
        # This pass removes barriers before XLA fuses, which undoes rematerialisation and `materialised`.
        "xla_disable_hlo_passes": "cse_barrier_expander",
    },
    "gpu": {
        # XLA would join the matrices that share an input, which copies them at every token.
        "xla_gpu_dot_merger_threshold_mb": 0,
        # Hosts would share out the tuning, and wait for each other's compilations, whose order is not the same.
        "xla_gpu_shard_autotuning": False,
    },
}
# One compilation keeps a few cores busy and takes much memory, so small machines do few at a time.
_BACKGROUND_TURNS = threading.Semaphore(max(2, (os.cpu_count() or 1) // 4))
_SILENT_SECONDS = 2
_THREAD = "jaxrl-compile"
_wait_listeners: list[Callable[[str], None]] = []


class Program:
    """A traced function that compiles in the background as soon as it is made, after those made before it.

    A call waits for it, and lets it go ahead of the others. So what is computed never depends on what is ready.
    """

    def __init__(self, title: str, traced: Traced, *, ahead: bool = True):
        """Lowers `traced`. Unless `ahead` is set, compiling waits for `start` or for a call.

        `title` completes "Compiling ...".
        """
        self._title = title
        self._lowered: Lowered | None = traced.lower()
        self._options = _compiler_options()
        self._compiled: Compiled | None = None
        self._lock = threading.Lock()
        self._background = threading.Thread(target=self._compile_in_turn, name=_THREAD)
        if ahead:
            self.start()

    def start(self) -> None:
        if self._background.ident is None:
            self._background.start()

    def __call__(self, *arguments: Any) -> Any:
        return self.compiled()(*arguments)

    def compiled(self) -> Compiled:
        if self._compiled:
            return self._compiled
        # On another thread, so that this one still notices Ctrl-C.
        helper = futures.ThreadPoolExecutor(1, _THREAD)
        result = helper.submit(self._compile)
        helper.shutdown(wait=False)
        is_slow = bool(futures.wait([result], _SILENT_SECONDS).not_done)
        if is_slow and _wait_listeners:
            _wait_listeners[-1](self._title)
        return result.result()

    def _compile_in_turn(self) -> None:
        # A failure may come from a device that is full just now. The first call tries again, and raises.
        with _BACKGROUND_TURNS, contextlib.suppress(Exception):
            if threading.main_thread().is_alive():  # Python waits for this thread before it exits.
                self._compile()

    def _compile(self) -> Compiled:
        with self._lock:
            if self._lowered:
                self._compiled = self._lowered.compile(self._options)
                self._lowered = None
        assert self._compiled
        return self._compiled


@contextlib.contextmanager
def on_long_wait(listener: Callable[[str], None]) -> Iterator[None]:
    """Calls `listener` with a program's title whenever the caller is kept waiting for it."""
    _wait_listeners.append(listener)
    try:
        yield
    finally:
        _wait_listeners.pop()


def trace_zeros(shapes: Any) -> Traced:
    """Returns a program that makes zeros with the shapes, types and shardings of a tree."""

    def zeros() -> Any:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)

    return jax.jit(zeros, out_shardings=shardings_of(shapes)).trace()


def pipelined(calls: Iterable[Item]) -> Iterator[Item]:
    """Yields each result once the next call is made, so that devices stay busy while few large inputs wait on them."""
    held: list[Item] = []
    for result in calls:
        yield from held
        held = [result]
    yield from held


@functools.cache
def _compiler_options() -> CompilerOptions | None:
    options = COMPILER_OPTIONS.get(jax.default_backend())
    try:
        jax.jit(lambda: 0).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        logger.warning("This JAX does not know the options %s, so steps may be slower.", list(options or ()))
        return None
    return options
