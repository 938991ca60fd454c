"""Calls the user's agent with the arguments that it takes, and checks what it returns."""

import asyncio
import contextlib
import copy
import functools
import inspect
import math
import numbers
import reprlib
import ssl
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import openai

from jaxrl.credentials import redact, secrets_in
from jaxrl.data.rows import Row
from jaxrl.data.vision.lazy import copied
from jaxrl.envs.outages import is_failed_connection
from jaxrl.envs.threads import SerialExecutor, UserCodeError
from jaxrl.errors import ConfigError, EpisodeError
from jaxrl.user_code import accepted_arguments, describe_exception

# The secret is in the URL, but clients insist on a key.
_API_KEY = "unused"
_ENDPOINT_ARGUMENTS = "base_url", "api_key", "model", "client"


class AgentOutcome(NamedTuple):
    score: float | None
    metrics: dict[str, float]


class AgentRaised(EpisodeError):
    """An agent ended with an exception."""

    def __init__(self, message: str, problem: str = "", *, is_failed_connection: bool = False):
        super().__init__(message)
        self.problem = problem
        self.is_failed_connection = is_failed_connection


class AgentFunction:
    """An agent, plain or async, with its `environment.options`."""

    def __init__(self, function: Callable[..., Any], name: str, options: dict[str, Any], model: str):
        self.title = f"The agent {name}"
        self._function = function
        self._options = options
        self._model = model
        self._secrets = secrets_in(options)
        self._is_async = any(map(inspect.iscoroutinefunction, (inspect.unwrap(function), type(function).__call__)))
        self._takes_client = bool(accepted_arguments(function, {"client": None}))
        for option in options:
            if option in (*_ENDPOINT_ARGUMENTS, "prompt", "messages", "seed"):
                raise ConfigError(f"environment.options.{option} cannot apply: the run gives an agent its {option}.")
        try:
            inspect.signature(function).bind_partial(**options)
        except TypeError as error:
            raise ConfigError(f"environment.options do not suit the agent {name}: {error}.") from None

    def check(self, row: Row) -> None:
        """Refuses a row that lacks an argument of the agent, or that has a column in the place of another."""
        given = {**dict.fromkeys(_ENDPOINT_ARGUMENTS), **self._options}
        offered = {**row.columns, "prompt": None, "messages": None, "seed": None, **given}
        arguments = accepted_arguments(self._function, offered)
        reads_system_prompt = "messages" in arguments or arguments.get("system") or arguments.get("system_prompt")
        if row.system_prompt and not reads_system_prompt:
            raise EpisodeError(
                f"{row.place} has a system prompt, which the agent would not see. Leave it out, or give the agent the "
                "argument messages."
            )
        for column in row.columns:
            if column in given and column in arguments:
                raise EpisodeError(
                    f"{row.place} has a column {column}, but the agent gets its {column} from the run or from "
                    "environment.options. Rename the column, as with data.transform."
                )
        try:
            inspect.signature(self._function).bind(**arguments)
        except TypeError as error:
            raise EpisodeError(
                f"{self.title} cannot be called on {row.place}: {error}. It is given {', '.join(offered)}, by name."
            ) from None

    async def run(self, row: Row, seed: int, base_url: str) -> AgentOutcome:
        """Plays an episode. Raises `AgentRaised`, or `EpisodeError` for a result that is no reward."""
        row_seed = row.columns.get("seed")
        offered = {**row.columns, "prompt": row.prompt, "messages": row.messages}
        offered |= {"seed": seed if row_seed is None else row_seed}
        offered |= {"base_url": base_url, "api_key": _API_KEY, "model": self._model}
        arguments = copied(accepted_arguments(self._function, offered)) | copy.deepcopy(self._options)
        call = self._call_async if self._is_async else self._call_plain
        # The episode keeps the time, since the wait for the model does not count.
        with contextlib.closing(SerialExecutor(asyncio.Semaphore(), math.inf)) as executor:
            try:
                result = await executor.call(lambda: call(arguments, base_url))
            except UserCodeError as raised:
                problem = f"it raised {redact(describe_exception(raised.error), self._secrets)}."
                message = f"{self.title}, on {row.place}: {problem}"
                is_outage = is_failed_connection(raised.error)
                raise AgentRaised(message, problem, is_failed_connection=is_outage) from raised.error
        return self._outcome(result, row)

    async def _call_async(self, arguments: dict[str, Any], base_url: str) -> Any:
        if not self._takes_client:
            return await self._function(**arguments)
        async with async_client(base_url) as client:
            return await self._function(client=client, **arguments)

    def _call_plain(self, arguments: dict[str, Any], base_url: str) -> Any:
        if not self._takes_client:
            return self._function(**arguments)
        http_client = openai.DefaultHttpxClient(verify=_tls_context(), trust_env=False)
        with openai.OpenAI(**_client_options(base_url, _API_KEY), http_client=http_client) as client:
            return self._function(client=client, **arguments)

    def _outcome(self, result: Any, row: Row) -> AgentOutcome:
        metrics = dict(result) if isinstance(result, Mapping) else {"reward": result}
        reward = metrics.pop("reward", "missing")
        is_reward = reward is None or (_is_number(reward) and not math.isinf(reward))
        if not (is_reward and all(map(_is_number, metrics.values()))):
            raise EpisodeError(
                f"{self.title}, on {row.place}: it returned {reprlib.repr(result)}; it should return a finite number, "
                "None, or a dict of numbers with the key reward."
            )
        score = None if reward is None or math.isnan(reward) else float(reward)
        return AgentOutcome(score, {str(name): float(value) for name, value in metrics.items()})


def async_client(base_url: str, api_key: str = _API_KEY) -> openai.AsyncOpenAI:
    """Returns a client for a server on this machine."""
    http_client = openai.DefaultAsyncHttpxClient(verify=_tls_context(), trust_env=False)
    return openai.AsyncOpenAI(**_client_options(base_url, api_key), http_client=http_client)


def _client_options(base_url: str, api_key: str) -> dict[str, Any]:
    # A call may wait through compilation and whole updates.
    return {"base_url": base_url, "api_key": api_key, "timeout": None, "max_retries": 0}


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """Returns a context without certificates. The endpoint needs none, and each client would load them anew."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_)
