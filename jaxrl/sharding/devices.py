"""Finds what the devices can do and how much memory they have, and sets JAX's defaults for them."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from jax.typing import DTypeLike

from jaxrl.errors import ConfigError
from jaxrl.sharding.heap import HEAP

GIB = 2**30
# JAX takes only 75% of a GPU unless told otherwise.
MEMORY_FRACTION = 0.9
COMPILATION_CACHE_BYTES = 2 * GIB


@dataclasses.dataclass(frozen=True)
class Device:
    """The facts about a device from which automatic sizes are chosen.

    `memory` is its capacity, never what is free, so that sizes repeat.
    """

    memory: int
    is_cpu: bool
    has_bfloat16: bool = True

    @classmethod
    def local(cls) -> "Device":
        """Describes this process's first device."""
        device = jax.local_devices()[0]
        if device.platform == "cpu":
            share = int(0.8 * _host_memory()) // jax.local_device_count()
            return cls(share, is_cpu=True, has_bfloat16=_processor_has_bfloat16())
        # NVIDIA cards before Ampere only emulate bfloat16.
        old_card = "cuda" in device.client.platform_version.lower() and float(device.compute_capability) < 8
        memory = (device.memory_stats() or {}).get("bytes_limit")
        if not memory:
            raise ConfigError("JAX does not report the device's memory. Unset XLA_PYTHON_CLIENT_ALLOCATOR.")
        return cls(memory, is_cpu=False, has_bfloat16=not old_card)

    def compute_type(self, wanted: DTypeLike) -> str:
        name = wanted if isinstance(wanted, str) else np.dtype(wanted).name
        if name not in ("auto", "float32", "bfloat16"):
            raise ConfigError(f"dtype is {name!r}; it should be 'float32', 'bfloat16' or 'auto'.")
        if name != "auto":
            return name
        return "bfloat16" if self.has_bfloat16 else "float32"

    def loading_type(self, wanted: DTypeLike) -> str:
        """Returns the type of weights that are handed to the caller. On any CPU, `auto` is float32."""
        return dataclasses.replace(self, has_bfloat16=self.has_bfloat16 and not self.is_cpu).compute_type(wanted)


@functools.cache
def _processor_has_bfloat16() -> bool:
    description = Path("/proc/cpuinfo")
    return description.exists() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(description.read_text().split())


def _host_memory() -> int:
    container_limit = Path("/sys/fs/cgroup/memory.max")
    limit = container_limit.read_text().strip() if container_limit.exists() else "max"
    total = psutil.virtual_memory().total
    return min(total, int(limit)) if limit.isdecimal() else total


def prepare_runtime(*, deterministic: bool = False) -> None:
    """Sets jaxrl's defaults for JAX where the user has set none. It has to come before the first use of a device."""
    flags = os.environ.get("XLA_FLAGS", "")
    if deterministic and "xla_gpu_deterministic_ops" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_deterministic_ops=true".strip()
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(MEMORY_FRACTION))
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "xla"))
        prune_cache(cache_folder() / "xla", COMPILATION_CACHE_BYTES)
    if platform.libc_ver()[0] == "glibc" and "GLIBC_TUNABLES" not in os.environ and is_cpu_only():
        HEAP.keep_freed_memory()


def prune_cache(folder: Path, limit: int) -> None:
    """Deletes the programs that were used longest ago, until the rest fit in `limit` bytes.

    JAX has a limit of its own, but under it stops writing to a folder with any entry that was written without it.
    """
    entries = []
    for file in folder.glob("*-cache"):
        with contextlib.suppress(OSError):  # Another run may be pruning too.
            status = file.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, file))
    kept = 0
    for _, size, file in sorted(entries, reverse=True):
        kept += size
        if kept > limit:
            with contextlib.suppress(OSError):
                file.unlink()


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrl"


def is_cpu_only() -> bool:
    """Whether JAX will use only the CPU.

    It does not start JAX's backend, whose threads would each claim a heap.
    """
    has_plugin = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    return jax.config.values["jax_platforms"] == "cpu" or not has_plugin


def on_host(tree: Any) -> Any:
    """Moves arrays to the host's memory. Each keeps its sharding."""
    return _in_memory(tree, "pinned_host")


def on_device(tree: Any) -> Any:
    return _in_memory(tree, "device")


def _in_memory(tree: Any, kind: str) -> Any:
    return jax.device_put(tree, jax.tree.map(lambda leaf: leaf.sharding.with_memory_kind(kind), tree))


@contextlib.contextmanager
def oom_hint(activity: str, advice: str) -> Iterator[None]:
    """Turns XLA's report of running out of memory into one that says what to change."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not is_out_of_memory(error):
            raise
        raise ConfigError(f"A device ran out of memory while {activity}: {advice}.") from error


def is_out_of_memory(error: BaseException) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
