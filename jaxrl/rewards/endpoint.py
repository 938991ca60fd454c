"""Posts JSON to a server that the user named, with time limits, retries, and a bound on requests in flight."""

import asyncio
import datetime
import email.utils
import functools
import json
import logging
import os
import random
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from jaxrl.credentials import without_known
from jaxrl.envs.outages import FailureStreak
from jaxrl.errors import ConfigError, RewardError
from jaxrl.rewards.background import map_limited
from jaxrl.rewards.config import EndpointConfig

# Both are imported where they are used, so that a run without servers needs neither.
if TYPE_CHECKING:
    import httpx2
    import tenacity

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
SECONDS = 120.0
REQUESTS = 8
# Its own generator, so that waiting never changes what a user's code draws.
_JITTER = random.Random()
LONGEST_PAUSE = 60.0
LONGEST_ASKED_PAUSE = 3600.0
# A request that is malformed, too large, impossible to process, or forbidden by law.
_REFUSED_FOR_CONTENT = (400, 413, 422, 451)


class MalformedReply(Exception):
    """A reply that cannot be used. The message says what it should have been."""


class Refusal(NamedTuple):
    """The outcome of a request that the server will not take, though it may take others."""

    reason: str


class _RetryableError(Exception):
    def __init__(self, cause: str, asked_pause: float = 0.0):
        super().__init__(cause)
        self.asked_pause = asked_pause


def _pause(state: "tenacity.RetryCallState") -> float:
    """Returns the seconds before the next attempt, which double from one.

    The jitter keeps requests that failed together from returning together.
    """
    fault = state.outcome and state.outcome.exception()
    assert isinstance(fault, _RetryableError)
    backoff = min(2.0 ** min(state.attempt_number - 1, 16), LONGEST_PAUSE)
    return max(backoff, fault.asked_pause) + _JITTER.uniform(0, backoff / 4)


def asked_pause(headers: Mapping[str, str]) -> float:
    """Reads `Retry-After`, as seconds or as a date, and the `retry-after-ms` of OpenAI and Azure."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        value = headers.get(name, "").strip()
        if re.fullmatch(r"[0-9]+(\.[0-9]*)?", value):
            return float(value) * unit
    # A date is on the server's clock, which need not agree with ours.
    now = _timestamp(headers.get("date", "")) or time.time()
    until = _timestamp(headers.get("retry-after", "")) or now
    return max(until - now, 0.0)


def _timestamp(date: str) -> float | None:
    try:
        moment = email.utils.parsedate_to_datetime(date)
    except (ValueError, OverflowError):
        return None
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()


class Endpoint:
    """An HTTP address that takes JSON requests."""

    def __init__(self, config: EndpointConfig, key: str, path: str = "", secrets: Sequence[str] = ()):
        """`path` is added to the URL, unless that ends with it. `secrets` are those that requests hold."""
        import httpx2

        self._config = config
        self._key = key
        self._secrets = secrets
        self._refusals = FailureStreak()
        self._has_warned = False
        self._quiet_until = 0.0
        try:
            url = httpx2.URL(str(config.url))
        except httpx2.InvalidURL as error:
            raise ConfigError(f"{key}.url is no HTTP address: {error}") from None
        self._url = url.copy_with(path=url.path.rstrip("/").removesuffix(path) + path) if path else url
        self._secret = os.environ.get(config.api_key_env, "").strip() if config.api_key_env else ""
        if config.api_key_env and not (self._secret and self._secret.isascii() and self._secret.isprintable()):
            raise ConfigError(f"{key}.api_key_env: the environment variable {config.api_key_env} holds no key. Set it.")

    async def post_all(self, requests: Sequence[Any], read: Callable[[Any, Any], Result]) -> list[Result | Refusal]:
        """Posts all requests, and returns `read(request, reply)` or a `Refusal` for each.

        `read` raises `MalformedReply` for a reply that it cannot use.
        """
        import httpx2

        headers = {"Content-Type": "application/json"}
        if self._secret:
            headers["Authorization"] = f"Bearer {self._secret}"
        concurrency = self._config.concurrency or REQUESTS
        limits = httpx2.Limits(max_connections=concurrency)
        async with httpx2.AsyncClient(headers=headers, timeout=None, limits=limits) as client:
            return await map_limited(functools.partial(self._post, client, read), requests, concurrency)

    def count_refusals(self, outcomes: Sequence[Any]) -> int:
        """Returns how many of a batch's outcomes are refusals, and warns the first time that there are any.

        Raises after too many in a row: a server that refuses everything is at fault, or its settings are.
        """
        refusals = [outcome for outcome in outcomes if isinstance(outcome, Refusal)]
        self._refusals.add(len(refusals), of=len(outcomes))
        if refusals and self._refusals.is_too_long:
            raise self._error(f"refused {self._refusals.length} requests in a row; it {refusals[-1].reason}")
        if refusals and not self._has_warned:
            self._has_warned = True
            what = f"refused {len(refusals)} of {len(outcomes)} completions, which are left out; it"
            logger.warning("%s", self._error(f"{what} {refusals[0].reason}"))
        return len(refusals)

    def redacted(self, text: str) -> str:
        """Removes secrets from a server's text, which may repeat a key as it is or as JSON spells it."""
        secrets = self._secret, *self._secrets
        spellings = []
        for secret in secrets:
            spellings += [secret, json.dumps(secret)[1:-1], secret.replace("/", "\\/")]
        return without_known(text, spellings)

    def _described(self, response: "httpx2.Response") -> str:
        return f"answered with status {response.status_code}, {self._quoted(response.text)}"

    def _announce_wait(self, state: "tenacity.RetryCallState") -> None:
        """Warns of a long wait between attempts, which would look like a run that hangs."""
        if state.idle_for > 10 and time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + LONGEST_PAUSE
            fault = state.outcome and state.outcome.exception()
            logger.warning("%s", self._error(f"will be tried again, since {fault}"))

    def _quoted(self, text: str) -> str:
        ellipsis = "..." if len(text) > 200 else ""
        return repr(self.redacted(text)[:200].strip()) + ellipsis

    async def _post(
        self, client: "httpx2.AsyncClient", read: Callable[[Any, Any], Result], request: Any
    ) -> Result | Refusal:
        import tenacity

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_RetryableError),
            stop=tenacity.stop_after_attempt(self._config.attempts),
            wait=_pause,
            before_sleep=self._announce_wait,
            reraise=True,
        )
        body = json.dumps(request, default=str).encode()
        try:
            response: httpx2.Response = await retrying(self._post_once, client, body)
        except _RetryableError as fault:
            raise self._error(f"failed {self._config.attempts} time(s); at the last, {fault}") from None
        if response.status_code in _REFUSED_FOR_CONTENT:
            return Refusal(self._described(response))
        try:
            return read(request, response.json())
        except MalformedReply as fault:
            raise self._error(f"should reply with {fault}, but sent {self._quoted(response.text)}") from None
        except (ValueError, RecursionError):
            raise self._error(f"should reply with JSON, but sent {self._quoted(response.text)}") from None

    async def _post_once(self, client: "httpx2.AsyncClient", body: bytes) -> "httpx2.Response":
        import httpx2

        seconds = self._config.timeout or SECONDS
        try:
            # The client's own limits are for each read, so a reply that trickles in would never reach them.
            async with asyncio.timeout(seconds):
                response = await client.post(self._url, content=body)
        except TimeoutError:
            raise _RetryableError(f"it did not reply within {self._key}.timeout ({seconds:g} s)") from None
        except httpx2.RequestError as error:
            raise _RetryableError(
                f"the connection failed with {type(error).__name__} {self._quoted(str(error))}"
            ) from None
        if response.is_success or response.status_code in _REFUSED_FOR_CONTENT:
            return response
        if response.status_code in (408, 429) or response.is_server_error:
            pause = asked_pause(response.headers)
            if pause > LONGEST_ASKED_PAUSE:
                raise self._error(f"{self._described(response)}, and asks for a wait of {pause / 3600:,.1f} hours")
            raise _RetryableError(f"it {self._described(response)}", pause)
        hint = f". Check {self._key}.api_key_env" if response.status_code in (401, 403) else ""
        raise self._error(self._described(response) + hint)

    def _error(self, what: str) -> RewardError:
        return RewardError(f"{self._key}.url ({self._url.copy_with(query=None)}) {what}.")
