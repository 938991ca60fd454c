"""Sends replies, streams and errors in OpenAI's form, and gives a request up when its client hangs up."""

import asyncio
import contextlib
import json
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jaxrl.errors import JaxrlError
from jaxrl.serving.backend import RequestError
from jaxrl.serving.replies import Json, Reply

_logger = logging.getLogger(__name__)
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
# A message may quote a client's input, of any length.
_MAX_MESSAGE = 1000


def json_response(content: Json, status: int = 200) -> Response:
    return Response(_encoded(content), status, media_type="application/json")


def error_response(error: Exception) -> Response:
    status, content = _described(error)
    return json_response(content, status)


def _described(error: Exception) -> tuple[int, Json]:
    """Returns an error's HTTP status and body. A fault of the server's own is logged, and the client told no more."""
    if not isinstance(error, RequestError):
        _logger.error("A request failed: %s: %s", type(error).__name__, error, exc_info=error)
        message = str(error) if isinstance(error, JaxrlError) else "The server failed. Its log has the cause."
        error = RequestError(message, status=500)
    kind = "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    fields = {"message": str(error)[:_MAX_MESSAGE], "type": kind, "param": error.param, "code": error.code}
    return error.status, {"error": fields}


def _encoded(content: Json) -> bytes:
    # Plain ASCII: some clients would end an event's line at U+2028 or U+0085.
    return json.dumps(content, separators=(",", ":"), allow_nan=False).encode()


class ReplyResponse(Response):
    """Works a reply out and sends it, for as long as the client stays connected."""

    def __init__(self, make_reply: Callable[[], Awaitable[Reply]]):
        super().__init__()
        self._make_reply = make_reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._send(scope, receive, send))
        # The body has been read, so the next message says that the connection has closed.
        hang_up = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([sending, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            sending.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await sending

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            reply = await self._make_reply()
            if isinstance(reply, dict):
                response = json_response(reply)
            else:
                async with contextlib.aclosing(reply):
                    # The status waits for the first event, since the backend may yet refuse the request.
                    await _stream(await anext(reply), reply, send)
                return
        except Exception as error:  # noqa: BLE001 (it goes to the client or to the log)
            response = error_response(error)
        await response(scope, receive, send)


async def _stream(first: Json, rest: AsyncGenerator[Json, None], send: Send) -> None:
    async def send_event(data: bytes, *, is_last: bool = False) -> None:
        await send({"type": "http.response.body", "body": b"data: " + data + b"\n\n", "more_body": not is_last})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        await send_event(_encoded(first))
        async for event in rest:
            await send_event(_encoded(event))
    except Exception as error:  # noqa: BLE001 (the status has been sent, so it becomes an event)
        _, content = _described(error)
        await send_event(_encoded(content))
    await send_event(b"[DONE]", is_last=True)
