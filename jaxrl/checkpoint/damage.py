"""Tells a checkpoint that is damaged from one that only could not be read just now."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from jaxrl.errors import FormatError, JaxrlError, UnavailableError
from jaxrl.sharding import multihost

Value = TypeVar("Value")
# TensorStore gives the system's and the network's refusals as text. Error 2 is a file that is not there.
_REFUSAL = re.compile(
    r"os_error_code='(?!2')|\b(UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|ABORTED):"
)


def read_twice(checkpoint: Path, read: Callable[[], Value], *, is_collective: bool = False) -> Value:
    """Calls `read`, and once more if it fails.

    What this raises means that the checkpoint is damaged, unless it is a `FormatError` or an `UnavailableError`.
    A read that `is_collective` can be repeated only if it failed on all hosts.
    """
    try:
        return read()
    except FormatError:
        raise
    except (JaxrlError, OSError) as error:
        if is_collective and not multihost.raised_on_all_hosts(error):
            raise
    try:
        return read()
    except (JaxrlError, OSError) as error:
        if isinstance(error, JaxrlError) and not any(map(_is_refusal, _with_causes(error))):
            raise
        raise UnavailableError(
            f"The checkpoint {checkpoint} cannot be read just now, and may well be sound: {str(error).rstrip('.')}. "
            "Nothing was changed. Start again once it can be read or, to go on from the one before, rename it."
        ) from error


def _is_refusal(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return not isinstance(error, FileNotFoundError)
    return bool(_REFUSAL.search(str(error)))


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
