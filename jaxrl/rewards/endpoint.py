"""JSON over HTTP, to a server that the user named: with time limits, retries, and a bound on requests in flight."""

import asyncio
import functools
import json
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from jaxrl.errors import ConfigError, RewardError
from jaxrl.rewards.background import map_limited
from jaxrl.rewards.config import EndpointConfig

# Both are imported where they are used, so that a run without servers needs neither.
if TYPE_CHECKING:
    import httpx2
    import tenacity

Result = TypeVar("Result")
SECONDS, REQUESTS = 120.0, 8
PAUSE, LONGEST_PAUSE = 1.0, 60.0


class MalformedReply(Exception):
    """Says what a reply should have been."""


class _Passing(Exception):
    """A fault that another try may not have."""

    def __init__(self, cause: str, pause: float = PAUSE):
        super().__init__(cause)
        self.pause = pause


def _pause(state: "tenacity.RetryCallState") -> float:
    fault = state.outcome and state.outcome.exception()
    return fault.pause if isinstance(fault, _Passing) else PAUSE


class Endpoint:
    def __init__(self, config: EndpointConfig, key: str, path: str = ""):
        """`path` is added to the URL, unless that ends with it."""
        import httpx2

        self._config, self._key = config, key
        try:
            url = httpx2.URL(str(config.url))
        except httpx2.InvalidURL as error:
            raise ConfigError(f"{key}.url is no HTTP address: {error}") from None
        self._url = url.copy_with(path=url.path.rstrip("/").removesuffix(path) + path) if path else url
        self._secret = os.environ.get(config.api_key_env, "").strip() if config.api_key_env else ""
        if config.api_key_env and not (self._secret and self._secret.isascii() and self._secret.isprintable()):
            raise ConfigError(f"{key}.api_key_env: the environment variable {config.api_key_env} holds no key. Set it.")

    async def post_all(self, requests: Sequence[Any], read: Callable[[Any, Any], Result]) -> list[Result]:
        """Returns `read(request, reply)` for each. It raises `MalformedReply` for a reply that it cannot use."""
        import httpx2

        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self._secret}"} if self._secret else {}
        most = self._config.concurrency or REQUESTS
        async with httpx2.AsyncClient(
            headers=headers, timeout=None, limits=httpx2.Limits(max_connections=most)
        ) as client:
            return await map_limited(functools.partial(self._post, client, read), requests, most)

    def redacted(self, text: str) -> str:
        """What a server says may repeat the key, as it is or as JSON spells it."""
        for spelling in (self._secret, json.dumps(self._secret)[1:-1], self._secret.replace("/", "\\/")):
            text = text.replace(spelling, "[key]") if spelling else text
        return text

    def _quoted(self, text: str) -> str:
        return repr(self.redacted(text)[:200].strip()) + "..." * (len(text) > 200)

    async def _post(self, client: "httpx2.AsyncClient", read: Callable[[Any, Any], Result], request: Any) -> Result:
        import tenacity

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_Passing),
            stop=tenacity.stop_after_attempt(self._config.attempts),
            wait=_pause,
            reraise=True,
        )
        try:
            response: httpx2.Response = await retrying(self._try, client, json.dumps(request, default=str).encode())
        except _Passing as fault:
            raise self._error(f"failed {self._config.attempts} time(s); at the last, {fault}") from None
        try:
            return read(request, response.json())
        except MalformedReply as fault:
            raise self._error(f"should reply with {fault}, but sent {self._quoted(response.text)}") from None
        except (ValueError, RecursionError):
            raise self._error(f"should reply with JSON, but sent {self._quoted(response.text)}") from None

    async def _try(self, client: "httpx2.AsyncClient", body: bytes) -> "httpx2.Response":
        import httpx2

        seconds = self._config.timeout or SECONDS
        try:
            # The client's own limits are for each read, so a reply that trickles in would never reach them.
            async with asyncio.timeout(seconds):
                response = await client.post(self._url, content=body)
        except TimeoutError:
            raise _Passing(f"it did not reply within {self._key}.timeout ({seconds:g} s)") from None
        except httpx2.RequestError as error:
            raise _Passing(f"the connection failed with {type(error).__name__} {self._quoted(str(error))}") from None
        if response.is_success:
            return response
        refusal = f"answered with status {response.status_code}, {self._quoted(response.text)}"
        if response.status_code in (408, 429) or response.is_server_error:
            asked = response.headers.get("Retry-After", "")
            raise _Passing(f"it {refusal}", min(float(asked), LONGEST_PAUSE) if asked.isdecimal() else PAUSE)
        hint = f". Check {self._key}.api_key_env" if response.status_code in (401, 403) else ""
        raise self._error(refusal + hint)

    def _error(self, what: str) -> RewardError:
        return RewardError(f"{self._key}.url ({self._url.copy_with(query=None)}) {what}.")
