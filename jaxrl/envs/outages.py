"""Tells a connection that failed from a fault in the user's code, and one failure from a server that is down."""

import errno
import socket
import ssl
from collections.abc import Iterator

MOST_IN_A_ROW = 16
# The bases of such errors in requests, urllib, httpx, aiohttp, websockets and the clients of model APIs.
_LIBRARY_ERRORS = {
    *("ConnectionError", "Timeout", "ChunkedEncodingError", "IncompleteRead", "NetworkError", "TimeoutException"),
    "IncompleteReadError",
    *("RemoteProtocolError", "ClientConnectionError", "ClientPayloadError", "ConnectionClosed", "APIConnectionError"),
}
_RETRYABLE_STATUSES = (429, 502, 503, 504)
# Python has no class for these.
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)


class FailureStreak:
    """Counts failures since the last batch with a success in it. The order within a batch depends on the clock."""

    def __init__(self) -> None:
        self.length = 0

    def add(self, failures: int, of: int) -> None:
        self.length = self.length + failures if failures == of else 0

    @property
    def is_too_long(self) -> bool:
        return self.length >= MOST_IN_A_ROW


def is_failed_connection(error: BaseException) -> bool:
    return any(map(_is_network_error, _causes(error)))


def _is_network_error(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | TimeoutError | socket.gaierror | ssl.SSLEOFError):
        return True
    if isinstance(error, OSError) and error.errno in _NO_ROUTE:
        return True
    if isinstance(error, ExceptionGroup):  # As a task group raises, in the clients of MCP for example.
        return all(map(is_failed_connection, error.exceptions))
    kinds = {kind.__name__ for kind in type(error).__mro__}
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status", None)
    return bool(kinds & _LIBRARY_ERRORS) or status in _RETRYABLE_STATUSES or ("URLError" in kinds and status is None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__
