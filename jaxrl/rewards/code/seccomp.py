"""Builds a system-call filter for bubblewrap, which by itself would let a program start processes without limit."""

import errno
import platform
import struct
from typing import NamedTuple


class _Architecture(NamedTuple):
    audit_id: int
    clone: int
    refused: tuple[int, ...]
    """`unshare` and, where they exist, `fork` and `vfork`."""


_ARCHITECTURES = {
    "x86_64": _Architecture(0xC000003E, clone=56, refused=(272, 57, 58)),
    "aarch64": _Architecture(0xC00000B7, clone=220, refused=(97,)),
}
_CLONE3 = 435
_CLONE_THREAD = 0x10000
_X32_CALL = 0x40000000
# Classic BPF's operations, and the offsets in the kernel's `seccomp_data`.
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_ANY_BIT = 0x45
_RETURN = 0x06
_NUMBER = 0
_ARCHITECTURE = 4
_FIRST_ARGUMENT = 16
_ALLOW = 0x7FFF0000
_FAIL_WITH = 0x00050000


def no_new_processes() -> bytes:
    """Returns a compiled filter that allows threads."""
    architecture = _ARCHITECTURES[platform.machine()]
    refusal = _FAIL_WITH | errno.EPERM
    return b"".join(
        (
            _instruction(_LOAD, _ARCHITECTURE),
            _instruction(_IF_EQUAL, architecture.audit_id, skip_if_true=1),
            _instruction(_RETURN, refusal),
            _instruction(_LOAD, _NUMBER),
            _return_if(_IF_ANY_BIT, _X32_CALL, refusal),
            # A filter cannot read its flags. Told that there is no such call, glibc falls back on `clone`.
            _return_if(_IF_EQUAL, _CLONE3, _FAIL_WITH | errno.ENOSYS),
            *(_return_if(_IF_EQUAL, call, refusal) for call in architecture.refused),
            _instruction(_IF_EQUAL, architecture.clone, skip_if_true=1),
            _instruction(_RETURN, _ALLOW),
            _instruction(_LOAD, _FIRST_ARGUMENT),
            _return_if(_IF_ANY_BIT, _CLONE_THREAD, _ALLOW),
            _instruction(_RETURN, refusal),
        )
    )


def _return_if(test: int, operand: int, verdict: int) -> bytes:
    return _instruction(test, operand, skip_if_false=1) + _instruction(_RETURN, verdict)


def _instruction(operation: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("=HBBI", operation, skip_if_true, skip_if_false, operand)
