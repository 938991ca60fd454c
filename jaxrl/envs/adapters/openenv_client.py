"""Talks to a server of OpenEnv. An episode needs a WebSocket, since each HTTP request gets a fresh environment.

OpenEnv's own client would reconnect when a connection drops, and so go on in an environment that was never reset.
"""

import asyncio
import contextlib
import ipaddress
import json
import urllib.parse
from typing import Any

from jaxrl.errors import EpisodeError

_MESSAGE_BYTES = 100 * 2**20
# A server frees a session a moment after its socket closes.
_PAUSES_WHEN_FULL = (0.05, 0.2, 0.5, 1.0, 2.0)


class OpenEnvServerError(Exception):
    """The server answered with an error."""


class OpenEnvSession:
    """One environment on the server, which lasts as long as its connection."""

    def __init__(self, url: str):
        self._url = url
        self._socket: Any = None

    async def reset(self, **arguments: Any) -> dict[str, Any]:
        for pause in _PAUSES_WHEN_FULL:
            await self._connect()
            reply = await self._ask("reset", arguments)
            if reply.get("code") != "CAPACITY_REACHED":
                return _checked(reply)
            await self.close()
            await asyncio.sleep(pause)
        raise OpenEnvServerError(
            f"the server allows {reply.get('max_sessions')} sessions, and each episode of a step needs one. "
            "Raise its max_concurrent_envs, or lower rollout.prompts"
        )

    async def step(self, action: dict[str, Any]) -> dict[str, Any]:
        """Returns the observation, or the `errors` of an action that is not valid."""
        reply = await self._ask("step", action)
        return reply if reply.get("code") == "VALIDATION_ERROR" and "errors" in reply else _checked(reply)

    async def close(self) -> None:
        if self._socket:
            await self._socket.close()

    async def _connect(self) -> None:
        from websockets.asyncio.client import connect
        from websockets.exceptions import InvalidMessage

        try:
            # environment.timeout limits each call, and a busy server may be late to answer pings.
            self._socket = await connect(
                f"ws{self._url.removeprefix('http').rstrip('/')}/ws",
                proxy=None if _is_loopback(self._url) else True,
                open_timeout=None,
                ping_timeout=None,
                max_size=_MESSAGE_BYTES,
            )
        except InvalidMessage as error:
            raise ConnectionError(str(error)) from error

    async def _ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        from websockets.exceptions import ConnectionClosed

        # A server that refuses a session says why, and closes it at once.
        with contextlib.suppress(ConnectionClosed):
            await self._socket.send(json.dumps({"type": kind, "data": data}))
        return json.loads(await self._socket.recv())["data"]


def action_schema(url: str, timeout: float) -> dict[str, Any]:
    """Returns the JSON schema of the server's actions."""
    import httpx2

    try:
        response = httpx2.get(f"{url.rstrip('/')}/schema", timeout=timeout, trust_env=not _is_loopback(url))
        return response.raise_for_status().json()["action"]
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, LookupError, TypeError) as error:
        reason = str(error).partition("\n")[0]
        raise EpisodeError(
            f"environment.url: {url} does not answer as a server of OpenEnv ({type(error).__name__}: {reason}). "
            "Start the server, or correct the address."
        ) from None


def _checked(reply: dict[str, Any]) -> dict[str, Any]:
    if "observation" not in reply:
        raise OpenEnvServerError(f"{reply.get('message')} ({reply.get('code')})")
    return reply


def _is_loopback(url: str) -> bool:
    """Returns whether an address is this machine's, which is not to be reached through a proxy."""
    host = urllib.parse.urlsplit(url).hostname or ""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
