"""Lets the model call plain functions, in the format that its own chat template has for tool calls."""

import contextlib
import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import pydantic

from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.replies.readers import after_thought
from jaxrl.data.rows import Messages
from jaxrl.envs.calculator import calculator
from jaxrl.envs.context import assistant_message
from jaxrl.envs.escaping import STAND_IN
from jaxrl.envs.tool_parsers import PROBE, ToolParser, detect_parser, name_in, typed_value
from jaxrl.errors import ConfigError, DataError, EpisodeError, suggest
from jaxrl.settings import first_problem
from jaxrl.user_code import import_function

_LENIENT = pydantic.ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)


class Tools:
    """A job's tools: describes them to the model, finds its calls in a reply, and checks their arguments."""

    def __init__(
        self,
        specs: Sequence[str],
        encoder: PromptEncoder,
        modules: dict[str, ModuleType],
        methods: Mapping[str, Callable[..., Any]],
    ):
        """`methods` are those of an environment that are tools too. Each episode calls them on its own instance."""
        self._functions: dict[str, Callable[..., Any]] = {}
        self._schemas: dict[str, dict[str, Any]] = {}
        self._attributes: dict[str, str] = {}
        for index, spec in enumerate(specs):
            key = f"environment.tools.{index}"
            self._add(calculator if spec == "calculator" else import_function(spec, key, modules, EpisodeError), key)
        for attribute, method in methods.items():
            name = self._add(method, f"environment.factory: the public method {attribute}")
            self._attributes[name] = attribute
        self._checkers = {name: _checker(function) for name, function in self._functions.items()}
        self.encoder = encoder.with_tools(list(self._schemas.values()))
        key = "environment.tools" if specs else "environment.factory"
        self._parser = _parser_for_template(self.encoder, encoder, key)

    def is_method(self, name: str) -> bool:
        return name in self._attributes

    def calls(self, reply: str) -> list[str]:
        return self._parser.calls.findall(after_thought(reply) or "")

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

        return self._parser.calls.sub(take, text), calls

    def as_function(self, call: str) -> dict[str, Any]:
        """Returns a call's name and arguments, as templates take them. One that cannot be read has no arguments."""
        try:
            name, arguments = self._read(call)
        except ValueError:
            return {"name": name_in(call), "arguments": {}}
        return {"name": name, "arguments": arguments}

    def bind(self, call: str, environment: Any = None) -> tuple[str, Callable[[], Any]]:
        """Returns the tool's name and the call, ready to make. Raises `ValueError` with a message for the model."""
        name, arguments = self._read(call)
        if name not in self._functions:
            raise ValueError(f"there is no tool {name}. {suggest(name, self._functions)}")
        parameters = self._parameters(name)
        for key in arguments:
            if key not in parameters:
                raise ValueError(f"{name} has no argument {key}. It takes {', '.join(parameters) or 'none'}")
        try:
            positional, named = self._checkers[name](**arguments)
        except pydantic.ValidationError as error:
            key, problem = first_problem(error)
            is_missing = error.errors()[0]["type"].startswith("missing")
            raise ValueError(f"the argument {key} of {name} {'is missing' if is_missing else problem}") from None
        function = getattr(environment, self._attributes[name]) if self.is_method(name) else self._functions[name]
        return name, functools.partial(function, *positional, **named)

    def _add(self, tool: Callable[..., Any], key: str) -> str:
        schema = _schema(tool, key)
        name = schema["function"]["name"]
        if name in self._functions:
            raise ConfigError(f"{key}: there are two tools called {name}. Rename one.")
        self._functions[name] = tool
        self._schemas[name] = schema
        return name

    def _read(self, call: str) -> tuple[str, dict[str, Any]]:
        name, arguments = self._parser.read(call)
        for key, schema in self._parameters(name).items():
            if key in arguments and not self._parser.has_types and schema.get("type") != "string":
                arguments[key] = typed_value(arguments[key])
        return name, arguments

    def _parameters(self, name: str) -> dict[str, Any]:
        return self._schemas[name]["function"]["parameters"]["properties"] if name in self._schemas else {}


def as_text(result: Any) -> str:
    """Returns a tool's result as text. Content parts are joined; other lists and dicts become JSON if they can."""
    if isinstance(result, list) and result and all(map(_is_content_part, result)):
        if any(part["type"] != "text" for part in result):
            raise EpisodeError("A tool returned an image, but observations are text only. Return a description of it.")
        return "".join(str(part["text"]) for part in result)
    with contextlib.suppress(TypeError, ValueError):
        if isinstance(result, dict | list | tuple):
            return json.dumps(result, ensure_ascii=False, default=str)
    return str(result)


def _is_content_part(value: Any) -> bool:
    """Returns whether a value is a part of a message, as TRL's tools may return them."""
    kind = value.get("type") if isinstance(value, dict) else None
    return kind in ("text", "image") and value.keys() == {"type", kind}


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
    """Returns a function that converts arguments to a tool's types without calling it.

    That tells the model's faults from the tool's own.
    """

    @functools.wraps(function)
    def echo(*positional: Any, **named: Any) -> Any:
        return positional, named

    return pydantic.validate_call(config=_LENIENT)(echo)


def _parser_for_template(with_tools: PromptEncoder, without_tools: PromptEncoder, key: str) -> ToolParser:
    def render(encoder: PromptEncoder, messages: Messages) -> str:
        try:
            return encoder.render([{"role": "user", "content": "Hello"}, *messages], key)
        except DataError as error:
            raise ConfigError(str(error)) from None

    advice = "Use a model that was trained to call tools, or an environment that reads commands in its step."
    if render(with_tools, []) == render(without_tools, []):
        raise ConfigError(f"{key} cannot apply: the model's chat template ignores tools. {advice}")
    probe_call = assistant_message("") | {"tool_calls": [{"type": "function", "function": PROBE}]}
    caller = probe_call if with_tools.replies.format.is_structured else assistant_message("Hi")
    probe_result = [caller, {"role": "tool", "content": STAND_IN}]
    parser = detect_parser(render(with_tools, [probe_call]))
    if not parser or STAND_IN not in render(with_tools, probe_result):
        raise ConfigError(
            f"{key} cannot apply: the model's chat template does not write calls and their results as "
            f"those of Hermes, Qwen, GLM, Llama, Mistral, OLMo, Gemma 4 or gpt-oss do. {advice}"
        )
    return parser
