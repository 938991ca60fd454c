"""Exchanges values and errors between hosts. All must make these calls, in one order, on the main thread.

One host is the usual case, and then nothing is sent.
"""

import json
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxrl import errors
from jaxrl.errors import HostError, JaxrlError
from jaxrl.sharding.rules import BATCH

Value = TypeVar("Value")
_SMALLEST_MESSAGE = 256


def count() -> int:
    # Asked any other way, JAX would start its backend, after which no host can join.
    return jax.process_count() if jax.distributed.is_initialized() else 1


def index() -> int:
    return jax.process_index() if jax.distributed.is_initialized() else 0


def is_first() -> bool:
    return index() == 0


def share(items: int) -> range:
    """Returns this host's part of so many items. The parts follow each other in the order of the hosts."""
    start = -(-items * index() // count())
    stop = -(-items * (index() + 1) // count())
    return range(start, stop)


def local_packs(packs: int, mesh: Any) -> set[int]:
    """Returns which of a micro-batch's packs lie on this host's devices."""
    if count() == 1:
        return set(range(packs))
    parts = jax.NamedSharding(mesh, BATCH).addressable_devices_indices_map((packs,)).values()
    return {pack for part in parts for pack in range(packs)[part[0]]}  # type: ignore[index]


def fetch(array: Any) -> np.ndarray:
    """Returns a copy of a whole array, on whichever hosts its shards lie."""
    is_split = isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated)
    return np.array(multihost_utils.process_allgather(array, tiled=True) if is_split else array)


def place(array: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    """Shards an array that all hosts hold. `jax.device_put` would send it round, to check that they do."""
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def place_key(key: jax.Array, mesh: Any) -> jax.Array:
    """Puts a random key that all hosts hold on every device."""
    key_data = np.asarray(jax.random.key_data(key))
    return jax.random.wrap_key_data(place(key_data, jax.NamedSharding(mesh, jax.P())))


def gather(work: Callable[[], Value]) -> list[Value]:
    """Runs `work` on each host, and returns all their results, as JSON carries them. An error is raised on all."""
    if count() == 1:
        return [work()]
    local_error: JaxrlError | None = None
    try:
        message: dict[str, Any] = {"value": work()}
    except JaxrlError as error:
        local_error = error
        message = {"kind": _error_class_name(error), "text": str(error)}
    encoded = json.dumps(message, default=_to_json).encode()
    messages = [json.loads(text) for text in _exchange(encoded)]
    for host, message in enumerate(messages):
        if "kind" in message:
            shared = getattr(errors, message["kind"])(f"On host {host}: {message['text']}")
            shared.is_on_all_hosts = True
            raise shared from local_error
    return [message["value"] for message in messages]


def _error_class_name(error: JaxrlError) -> str:
    """Returns the name of the error's nearest class in `jaxrl.errors`, where every host can look it up."""
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__)


def together(work: Callable[[], Value]) -> Value:
    """Runs `work` on each host, and returns this host's result. An error is raised on all."""
    results: list[Value] = []
    gather(lambda: results.append(work()))
    return results[0]


def on_first(work: Callable[[], Value]) -> Value:
    """Runs `work` on the first host. The others wait for it, and get its result."""
    return gather(lambda: work() if is_first() else None)[0]  # type: ignore[return-value]


def raised_on_all_hosts(error: BaseException) -> bool:
    """Whether the hosts are still in step after this error, and can go on to save."""
    return count() == 1 or getattr(error, "is_on_all_hosts", False)


def require_same(value: Any, fault: str) -> None:
    """Raises on all hosts unless `value` is the same on each.

    Hosts that differ in what they run would wait for each other for ever.
    """
    if count() > 1:
        digests = gather(lambda: zlib.crc32(json.dumps(value, default=_to_json).encode()))
        differing = [host for host, digest in enumerate(digests) if digest != digests[0]]
        if differing:
            error = HostError(f"Hosts 0 and {differing[0]} {fault}")
            error.is_on_all_hosts = True
            raise error


def _exchange(message: bytes) -> list[bytes]:
    """Returns every host's message.

    Most messages fit the first round. Sizes are powers of two, since each is a program to compile.
    """

    def all_gather(size: int) -> np.ndarray:
        framed = (len(message).to_bytes(8, "little") + message)[:size].ljust(size)
        return multihost_utils.process_allgather(np.frombuffer(framed, np.uint8))

    rows = all_gather(_SMALLEST_MESSAGE)
    ends = [8 + int.from_bytes(row[:8].tobytes(), "little") for row in rows]
    if max(ends) > _SMALLEST_MESSAGE:
        rows = all_gather(1 << max(ends).bit_length())
    return [row[8:end].tobytes() for row, end in zip(rows, ends, strict=True)]


def _to_json(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
