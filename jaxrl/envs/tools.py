"""Plain functions that the model calls, in the form that its own chat template has for that."""

import contextlib
import functools
import inspect
import json
import re
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import pydantic

from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Messages
from jaxrl.envs.calculator import calculator
from jaxrl.envs.context import assistant_message
from jaxrl.envs.escaping import STAND_IN, after_thinking
from jaxrl.envs.tool_parsers import PROBE, ToolParser, form_of
from jaxrl.errors import ConfigError, DataError, EpisodeError, suggest
from jaxrl.settings import first_problem
from jaxrl.user_code import import_function

_LENIENT = pydantic.ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)


class Tools:
    def __init__(self, given: Sequence[str], encoder: PromptEncoder, modules: dict[str, ModuleType]):
        self._functions: dict[str, Callable[..., Any]] = {}
        self._schemas: dict[str, dict[str, Any]] = {}
        for index, named in enumerate(given):
            key = f"environment.tools.{index}"
            tool = calculator if named == "calculator" else import_function(named, key, modules, EpisodeError)
            schema = _schema(tool, key)
            if (name := schema["function"]["name"]) in self._functions:
                raise ConfigError(f"{key}: there are two tools called {name}. Rename one.")
            self._functions[name] = tool
            self._schemas[name] = schema
        self._checkers = {name: _checker(function) for name, function in self._functions.items()}
        self.encoder = encoder.with_tools(list(self._schemas.values()))
        self._form = _form(self.encoder, encoder)

    def calls(self, reply: str) -> list[str]:
        return self._form.calls.findall(after_thinking(reply))

    def split_calls(self, text: str) -> tuple[str, list[dict[str, Any]]]:
        """Returns the text without the calls that can be read, and the name and arguments of each."""
        calls = []

        def take(call: re.Match[str]) -> str:
            try:
                name, arguments = self._read(call[1])
            except ValueError:
                return call[0]
            calls.append({"name": name, "arguments": arguments})
            return ""

        return self._form.calls.sub(take, text), calls

    def bind(self, call: str) -> tuple[str, Callable[[], Any]]:
        """Returns the tool's name and the call, ready to make. Raises `ValueError` with words for the model."""
        name, arguments = self._read(call)
        if name not in self._functions:
            raise ValueError(f"there is no tool {name}. {suggest(name, self._functions)}")
        described = self._parameters(name)
        for key in (key for key in arguments if key not in described):
            raise ValueError(f"{name} has no argument {key}. It takes {', '.join(described) or 'none'}")
        try:
            positional, named = self._checkers[name](**arguments)
        except pydantic.ValidationError as error:
            key, problem = first_problem(error)
            is_missing = error.errors()[0]["type"].startswith("missing")
            raise ValueError(f"the argument {key} of {name} {'is missing' if is_missing else problem}") from None
        return name, functools.partial(self._functions[name], *positional, **named)

    def _read(self, call: str) -> tuple[str, dict[str, Any]]:
        name, arguments = self._form.read(call)
        for key, described in self._parameters(name).items():
            if key in arguments and not self._form.has_types and described.get("type") != "string":
                with contextlib.suppress(ValueError, RecursionError):
                    arguments[key] = json.loads(arguments[key])
        return name, arguments

    def _parameters(self, name: str) -> dict[str, Any]:
        return self._schemas[name]["function"]["parameters"]["properties"] if name in self._schemas else {}


def as_text(result: Any) -> str:
    """Lists and dicts are shown as JSON, where they can be."""
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(result, dict | list | tuple):
            return json.dumps(result, ensure_ascii=False, default=str)
    return str(result)


def _schema(function: Callable[..., Any], key: str) -> dict[str, Any]:
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    if not inspect.isroutine(function):
        raise EpisodeError(f"{key} is {function!r}; it should be a function or a method.")
    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException, NameError) as error:
        raise EpisodeError(
            f"{key} cannot be described to the model: {error}. "
            "A tool needs type hints, and a docstring whose Args: section has a line for each argument."
        ) from None


def _checker(function: Callable[..., Any]) -> Callable[..., Any]:
    """Converts arguments to the function's types without calling it, so that the model's faults are told from its."""

    @functools.wraps(function)
    def echo(*positional: Any, **named: Any) -> Any:
        return positional, named

    return pydantic.validate_call(config=_LENIENT)(echo)


def _form(with_tools: PromptEncoder, without: PromptEncoder) -> ToolParser:
    def render(encoder: PromptEncoder, messages: Messages) -> str:
        try:
            return encoder.render([{"role": "user", "content": "Hello"}, *messages], "environment.tools")
        except DataError as error:
            raise ConfigError(str(error)) from None

    advice = "Use a model that was trained to call tools, or an environment that reads commands in its step."
    if render(with_tools, []) == render(without, []):
        raise ConfigError(f"environment.tools cannot apply: the model's chat template ignores tools. {advice}")
    form = form_of(
        render(with_tools, [assistant_message("") | {"tool_calls": [{"type": "function", "function": PROBE}]}])
    )
    if not form or STAND_IN not in render(with_tools, [assistant_message("Hi"), {"role": "tool", "content": STAND_IN}]):
        raise ConfigError(
            "environment.tools cannot apply: the model's chat template does not write calls and their results as "
            f"those of Hermes, Qwen, GLM or Llama do. {advice}"
        )
    return form
