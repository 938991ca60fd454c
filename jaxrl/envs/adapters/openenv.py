"""Runs environments of OpenEnv: a class in this process, or a server."""

import functools
import inspect
import json
import typing
from collections.abc import Callable
from types import ModuleType
from typing import Any

import pydantic

from jaxrl.envs.adapters.openenv_client import OpenEnvSession, action_schema
from jaxrl.envs.adapters.stepwise import InvalidAction, StepwiseInstance, TextInterface, Transition, root_logger_kept
from jaxrl.envs.config import EnvironmentConfig
from jaxrl.envs.instance import EnvRuntime, EnvSpec, constructor_of
from jaxrl.errors import ConfigError, EpisodeError
from jaxrl.user_code import accepted_arguments, import_function, require_package


class OpenEnvInstance(StepwiseInstance):
    """An episode in a session, which answers in the messages of OpenEnv's server."""

    async def _first(self, arguments: dict[str, Any]) -> Transition:
        return _transition(await self._reset_with(arguments))

    async def _next(self, action: Any) -> Transition:
        fields = action.model_dump(mode="json") if isinstance(action, pydantic.BaseModel) else action
        if not isinstance(fields, dict):
            raise self._fault("parse_action", f"returned {type(action).__name__}; it should return a dict of fields")
        result = await self._call("step", lambda: self.environment.step(fields))
        if "errors" in result:
            problems = (f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in result["errors"])
            raise InvalidAction("; ".join(problems))
        return _transition(result)


class _LocalSession:
    """Treats an environment in this process as OpenEnv's server does."""

    def __init__(self, make: Callable[[], Any], action_class: Any):
        self._environment = make()
        self._action_class = action_class
        self.close = self._environment.close

    def reset(self, **arguments: Any) -> Any:
        reset = self._method("reset")
        return _serialised(reset(**accepted_arguments(reset, arguments)))

    def step(self, fields: dict[str, Any]) -> Any:
        from openenv.core.env_server.serialization import deserialize_action

        try:
            action = deserialize_action(fields, self._action_class)
        except pydantic.ValidationError as error:
            return {"errors": error.errors()}
        return _serialised(self._method("step")(action))

    def _method(self, name: str) -> Callable[..., Any]:
        """Returns the async form of a method if the class has its own, and else the plain one."""
        from openenv.core.env_server.interfaces import Environment

        async_name = f"{name}_async"
        is_async = getattr(type(self._environment), async_name) is not getattr(Environment, async_name)
        return getattr(self._environment, async_name if is_async else name)


def load_openenv(config: EnvironmentConfig, runtime: EnvRuntime, modules: dict[str, ModuleType]) -> EnvSpec:
    make: Callable[[], Any]
    if config.url:
        require_package("websockets", "openenv", "environment.url")
        schema = action_schema(config.url, config.timeout)
        make = functools.partial(OpenEnvSession, config.url)
    else:
        assert config.name
        env_class = _environment_class(config.name, modules)
        action_class = _action_class(env_class)
        schema = action_class.model_json_schema()
        make = functools.partial(_LocalSession, constructor_of(env_class, config.name, config.options), action_class)
    fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
    if not config.parse_action and (not fields or "tool_name" in fields):
        raise ConfigError(
            f"{runtime.title} takes MCP tool calls, or does not say what its actions are. "
            "Set environment.parse_action, or wrap its tools as the methods of an environment.factory."
        )
    text = TextInterface(_action_parser(fields, schema.get("required", [])), _as_text).overridden_by(config, modules)
    seeds_globals = config.seed_globals and not config.url
    return EnvSpec(functools.partial(OpenEnvInstance, make, text, seeds_globals, runtime), has_score=True)


def _environment_class(name: str, modules: dict[str, ModuleType]) -> type:
    require_package("openenv", "openenv", "environment.api")
    with root_logger_kept():
        env_class = import_function(name, "environment.name", modules, EpisodeError)
    if not (inspect.isclass(env_class) and hasattr(env_class, "step_async")):
        raise EpisodeError(f"environment.name is {name}; it should be a subclass of OpenEnv's Environment.")
    return env_class


def _action_class(env_class: Any) -> Any:
    """Returns the class that `step` is annotated with, or else that in `Environment[...]`, or else the base class."""
    from openenv.core.env_server.types import Action

    try:
        hints = list(typing.get_type_hints(env_class.step).values())
    except NameError:
        hints = []
    hints += [hint for base in getattr(env_class, "__orig_bases__", ()) for hint in typing.get_args(base)]
    actions = (hint for hint in hints if inspect.isclass(hint) and issubclass(hint, Action) and hint is not Action)
    return next(actions, Action)


def _action_parser(fields: dict[str, Any], required: list[str]) -> Callable[[str], Any]:
    """Returns a parser that puts the reply in the action's one plain field, or else reads it as a JSON object."""
    main = required or list(fields)
    if len(main) == 1 and fields.get(main[0], {}).get("type") not in ("array", "object"):
        return lambda reply: {main[0]: reply}

    def parse(reply: str) -> Any:
        try:
            return json.loads(reply[reply.index("{") : reply.rindex("}") + 1])
        except (ValueError, RecursionError):
            raise ValueError(f"reply with one JSON object, with the keys {', '.join(main)}") from None

    return parse


def _as_text(observation: dict[str, Any], _: dict[str, Any]) -> str:
    match list(observation.values()):
        case [str() as only]:
            return only
    return json.dumps(observation, ensure_ascii=False)


def _serialised(observation: Any) -> Any:
    """Returns an observation as the server would send it. For a coroutine, it returns a coroutine."""

    async def awaited() -> Any:
        return _serialised(await observation)

    if inspect.isawaitable(observation):
        return awaited()
    fields = observation.model_dump(mode="json", exclude={"reward", "done"})
    return {"observation": fields, "reward": observation.reward, "done": observation.done}


def _transition(result: dict[str, Any]) -> Transition:
    fields = dict(result["observation"])
    # It is not meant for the model, and may hold the answer.
    metadata = fields.pop("metadata", None) or {}
    return Transition(fields, metadata, result.get("reward"), bool(result.get("done")))
