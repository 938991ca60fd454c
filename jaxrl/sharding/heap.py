"""Tunes glibc's heap, which is the device's memory when there is no accelerator."""

import ctypes
from typing import Any

import jax


class _Heap:
    def __init__(self) -> None:
        self._libc: ctypes.CDLL | None = None
        self._highest = 0

    def keep_freed_memory(self) -> None:
        """Makes glibc reuse freed memory rather than give it back.

        XLA allocates its large buffers anew for each call. glibc would map each afresh, at a fault every 4 KiB.
        """
        self._libc = ctypes.CDLL(None)
        self._libc.sbrk.restype = ctypes.c_size_t
        self._libc.sbrk.argtypes = [ctypes.c_ssize_t]
        trim_threshold = -1
        mmap_max = -4
        arena_max = -8
        # Only the main arena can hold a large buffer without mapping it.
        for parameter, value in ((arena_max, 1), (mmap_max, 0), (trim_threshold, -1)):
            self._libc.mallopt(parameter, value)

    def trim_after(self, result: Any) -> None:
        """Waits for `result`, and gives free pages back if the heap has grown.

        A heap that has grown has often left a hole just too small to use again.
        """
        if self._libc is not None:
            jax.block_until_ready(result)
            top = self._libc.sbrk(0)
            if top > self._highest + 2**26:
                self._highest = top
                self._libc.malloc_trim(0)


HEAP = _Heap()
