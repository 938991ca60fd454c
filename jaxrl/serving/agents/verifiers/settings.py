"""Builds the config of a verifiers environment in which nothing leaves the machine unless the user has said so."""

import json
import os
import sys
import typing
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlparse

import pydantic
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import PRIME_INFERENCE_HOST, BaseClientConfig
from verifiers.v1.runtimes import RuntimeConfig, runtime_is_local
from verifiers.v1.utils.loaders import harness_class, resolve_env_config

from jaxrl.data.readers.verifiers import NO_URL
from jaxrl.errors import ConfigError
from jaxrl.serving.agents.verifiers import harness

_IN_PROCESS = "jaxrl_null"
_RUNTIME_CLASSES = typing.get_args(RuntimeConfig)[0]
_REFUSED_OPTIONS = {
    "taskset": "the data names the taskset, as verifiers:NAME with its own options",
    "interception": "each episode has an interception server of its own",
}


def env_config(taskset: dict[str, Any], options: dict[str, Any], max_turns: int) -> Any:
    """Returns verifiers' config for a taskset and `environment.options`, with our defaults in place of its own."""
    for name, reason in _REFUSED_OPTIONS.items():
        if name in options:
            raise ConfigError(f"environment.options.{name} cannot apply: {reason}.")
    # verifiers finds a harness by the name of a top-level module.
    sys.modules[_IN_PROCESS] = harness
    given = json.dumps(options | {"taskset": taskset})
    declared = resolve_env_config(json.loads(given))
    settings = json.loads(given)
    for name, role in agent_config_fields(declared).items():
        settings[name] = _local_role(name, role, declared.agent_harnesses()[name], settings.get(name, {}))
        if role.client is None:
            # verifiers then ends the episode, and still scores it.
            settings[name]["max_turns"] = min(role.max_turns or max_turns, max_turns)
    config = resolve_env_config(settings)
    _check_roles(config)
    _check_destinations(config, given)
    return config


def _local_role(name: str, role: Any, declared_harness: Any, chosen: dict[str, Any]) -> dict[str, Any]:
    """Returns a role's settings, with a local runtime and a harness without a shell unless others were chosen."""
    runtime = chosen.get("runtime") or {}
    if runtime and "type" not in runtime:
        raise ConfigError(f"environment.options.{name}.runtime needs a type, such as docker or subprocess.")
    settings = dict(chosen)
    if not (runtime or runtime_is_local(role.runtime)):
        settings["runtime"] = {"type": "subprocess"}
    is_default = role.harness is None and declared_harness.id == "bash"
    if is_default or (declared_harness.id == "null" and "id" not in chosen.get("harness", {})):
        # A container's addresses, for the model and for tools, hold only within it.
        has_container = settings.get("runtime", {"type": role.runtime.type})["type"] != "subprocess"
        settings["harness"] = chosen.get("harness", {}) | {"id": "null" if has_container else _IN_PROCESS}
    elif harness_class(declared_harness.id).EXECUTES_CODE and not runtime:
        raise ConfigError(
            f"The harness {declared_harness.id} of verifiers runs commands that the model writes. Say where, as with "
            f"environment.options.{name}.runtime: {{type: docker}}."
        )
    return settings


def _check_roles(config: Any) -> None:
    trained = [name for name, role in agent_config_fields(config).items() if role.client is None]
    if len(trained) != 1:
        raise ConfigError(
            f"The model in training plays one role of {config.env_id}, but {len(trained)} are left to it "
            f"({', '.join(trained) or 'all have a client'}). Give each other role a model and a client with a "
            "base_url, in environment.options."
        )


def _check_destinations(config: Any, given: str) -> None:
    """Refuses a judge, a role or a tool server that only a default puts elsewhere. `given` is the user's JSON."""
    for key, part in _parts(config, config.env_id):
        if isinstance(part, BaseClientConfig):
            host = urlparse(part.base_url).hostname or ""
            is_chosen = json.dumps(part.base_url) in given or part.base_url == os.environ["PRIME_INFERENCE_URL"]
            is_local = host in ("localhost", "127.0.0.1", "::1")
            if part.base_url == NO_URL or not (is_chosen or is_local):
                default = PRIME_INFERENCE_HOST if part.base_url == NO_URL else host
                raise ConfigError(f"{key} would send the model's replies to {default}. Set its base_url in options.")
        is_remote = isinstance(part, _RUNTIME_CLASSES) and not runtime_is_local(part)
        if is_remote and f'"type": "{part.type}"' not in given:
            raise ConfigError(f"{key} would run on another machine ({part.type}). Set its type in options.")


def _parts(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yields a config and everything within it, each with its dotted key."""
    yield key, value
    if isinstance(value, pydantic.BaseModel | dict):
        items: Any = dict(value).items()
    else:
        items = enumerate(value) if isinstance(value, list | tuple) else ()
    for name, inner in items:
        yield from _parts(inner, f"{key}.{name}")
