"""Decides who may use the endpoint: whoever has the API key or, without one, programs on this machine."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxrl.serving.backend import RequestError
from jaxrl.serving.responses import error_response

_HOST = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:]+))(?::\d+)?")


class AccessMiddleware:
    def __init__(self, app: ASGIApp, api_key: str | None):
        self._app = app
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            if not self._api_key:
                _refuse_web_pages(headers)
            elif scope["path"] != "/health":
                _check_key(headers, self._api_key)
        except RequestError as error:
            await error_response(error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def _check_key(headers: Headers, api_key: str) -> None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    is_right = hmac.compare_digest(given.strip().encode("latin-1"), api_key.encode())
    if not (is_right and scheme.lower() == "bearer"):
        message = "The API key is missing or wrong. Send it as the header Authorization: Bearer KEY."
        raise RequestError(message, status=401, code="invalid_api_key")


def _refuse_web_pages(headers: Headers) -> None:
    """Refuses a page in a browser on this machine. By DNS rebinding it can reach loopback, but under its own name."""
    host = _HOST.fullmatch(headers.get("host", ""))
    if not (host and is_loopback(host["ipv6"] or host["name"])):
        raise RequestError("Without an API key, this server answers only as localhost or 127.0.0.1.", status=403)
    if "origin" in headers:
        raise RequestError("Without an API key, this server does not answer web pages.", status=403)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
