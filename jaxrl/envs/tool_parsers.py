"""Parses tool calls in the formats that chat templates write."""

import ast
import dataclasses
import functools
import json
import re
from collections.abc import Callable
from typing import Any

# A call that is never closed runs to the end of the reply.
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
# A reply that is just some JSON, without these keys, is an answer.
_BARE = re.compile(r'\A\s*(\{(?=.*"name")(?=.*"(?:parameters|arguments)").*)', re.DOTALL)
# One pair of tags holds all of a reply's calls, each on a new line.
_IN_LIST = r"(?=(?:(?!<function_calls>).)*?</function_calls>)"
_LISTED = re.compile(
    rf"(?:<function_calls>|(?<=\))\s*\n{_IN_LIST})"
    r"""((?:"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|.)*?)"""
    rf"(?:\s*</function_calls>|(?<=\))(?=\s*\n\s*[\w.-]+\({_IN_LIST})|\Z)",
    re.DOTALL,
)
# A call has no closing marker.
_MARKED = re.compile(r"\[TOOL_CALLS\](.*?)(?=\[TOOL_CALLS\]|\Z)", re.DOTALL)
_GEMMA_CALLS = re.compile(r"<\|tool_call>(.*?)(?:<tool_call\|>|\Z)", re.DOTALL)
# As `HarmonyReader` writes them: a call's own header has its parts in any order.
_HARMONY_CALLS = re.compile(r"<\|start\|>to=([\w.-]+<\|message\|>.*?)(?:<\|call\|>|\Z)", re.DOTALL)
_NAME = re.compile(r"\s*(?:call:|functions\.)?([\w.-]+)")
# Gemma's dialect of JSON, as transformers' response parser takes it.
_GEMMA_ARGUMENTS = {
    "start_anchor": "<|tool_call>",
    "fields": {
        "arguments": {"content": "json", "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]}}
    },
}
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
PROBE = {"name": "probe", "arguments": {"key": "value"}}


@dataclasses.dataclass(frozen=True)
class ToolParser:
    """One format of tool calls: how to recognise a template that uses it, and how to read its calls."""

    probe_pattern: str
    """A pattern for `PROBE`, as a template of this format writes it."""
    calls: re.Pattern[str]
    """Finds the text of each call in a reply."""
    read: Callable[[str], tuple[str, dict[str, Any]]]
    """Parses that text into a name and arguments. Raises `ValueError` with a message for the model."""
    has_types: bool = True
    """Whether the format keeps the arguments' types. If not, every argument is read as text."""
    opening: str | None = "<tool_call>"
    """The text that opens a call. None means that a call is a whole reply of JSON."""
    is_written: bool = True
    """Whether the template writes a message's `tool_calls`. If not, calls have to be in the message's text."""


def typed_value(text: str) -> Any:
    """Reads an argument that a format has as text but that is none. Qwen3.5 spells constants as Python does."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return _PYTHON_CONSTANTS.get(text.strip(), text)


def name_in(call: str) -> str:
    """Returns the name that a call of Gemma's or gpt-oss's starts with, even if the rest cannot be read."""
    named = _NAME.match(call)
    return named[1] if named else "unknown"


def _read_json(text: str, key: str) -> tuple[str, dict[str, Any]]:
    try:
        call = json.loads(text, strict=False)
        arguments = call.get("arguments", call.get("parameters", {})) if isinstance(call, dict) else None
        # Models that learnt from OpenAI's API write the arguments as JSON within a string.
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the call is not valid JSON: {error}") from None
    if not (isinstance(arguments, dict) and isinstance(call.get("name"), str)):
        raise ValueError(f'a call should be {{"name": "...", "{key}": {{...}}}}')
    return call["name"], arguments


def _read_pairs(text: str, name: str, pair: str) -> tuple[str, dict[str, Any]]:
    named = re.fullmatch(name, re.sub(pair, "", text, flags=re.DOTALL).strip())
    if not named:
        raise ValueError("a call should be the tool's name and then its arguments, each in its tags")
    return named[1], {key.strip(): value for key, value in re.findall(pair, text, re.DOTALL)}


def _read_name_and_json(text: str, separator: str = "[ARGS]") -> tuple[str, dict[str, Any]]:
    name, _, arguments_text = text.partition(separator)
    try:
        arguments = json.loads(arguments_text, strict=False)
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise ValueError("a call should be the tool's name and then its arguments, as one JSON object")
    return name.strip(), arguments


def _read_harmony(text: str) -> tuple[str, dict[str, Any]]:
    name, arguments = _read_name_and_json(text, "<|message|>")
    return name_in(name), arguments


def _read_gemma(text: str) -> tuple[str, dict[str, Any]]:
    from transformers.utils.chat_parsing import parse_response

    problem = 'a call should be call:name{argument:value,...}, with each text between two <|"|>'
    call = re.fullmatch(r"\s*call:([\w.-]+)\s*(\{.*)", text, re.DOTALL)
    if not call:
        raise ValueError(problem)
    try:
        return call[1], parse_response(call[2], _GEMMA_ARGUMENTS, prefix="").get("arguments", {})
    except (ValueError, RecursionError):
        raise ValueError(problem) from None


def _read_python(text: str) -> tuple[str, dict[str, Any]]:
    """Reads `name(key=value, ...)`, whose values are JSON or Python literals. Nothing is evaluated."""
    problem = "a call should be name(argument=value, ...), with named arguments and literal values"
    source = text.strip()
    try:
        call = ast.parse(source, mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
            raise ValueError(problem)
        arguments = {word.arg: _literal(source, word.value) for word in call.keywords if word.arg}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise ValueError(problem) from None
    if len(arguments) != len(call.keywords):
        raise ValueError(problem)
    return call.func.id, arguments


def _literal(source: str, node: ast.expr) -> Any:
    # JSON comes first, since the template writes it, and Python reads some of its escapes differently.
    try:
        return json.loads(ast.get_source_segment(source, node) or "")
    except ValueError:
        # Through JSON, so that no set or bytes reach a tool's message or a log.
        return json.loads(json.dumps(ast.literal_eval(node)))


HERMES = ToolParser(r'<tool_call>\s*\{\s*"name":\s*"probe"', _TAGGED, functools.partial(_read_json, key="arguments"))
_LLAMA = ToolParser(
    r'\{"name": "probe", "parameters":', _BARE, functools.partial(_read_json, key="parameters"), opening=None
)
_GLM = ToolParser(
    r"<tool_call>probe\s*<arg_key>",
    _TAGGED,
    functools.partial(_read_pairs, name=r"([\w.-]+)", pair=r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
    has_types=False,
)
_QWEN_CODER = ToolParser(
    r"<tool_call>\s*<function=probe>",
    _TAGGED,
    functools.partial(
        _read_pairs, name=r"<function=([\w.-]+)>\s*</function>", pair=r"<parameter=(.*?)>\n?(.*?)\n?</parameter>"
    ),
    has_types=False,
)
_OLMO = ToolParser(r"<function_calls>probe\(", _LISTED, _read_python, opening="<function_calls>")
_MISTRAL = ToolParser(r"\[TOOL_CALLS\]probe\[ARGS\]", _MARKED, _read_name_and_json, opening="[TOOL_CALLS]")
_GEMMA = ToolParser(r"<\|tool_call>call:probe\{", _GEMMA_CALLS, _read_gemma, opening="<|tool_call>")
_HARMONY = ToolParser(r"to=functions\.probe\b", _HARMONY_CALLS, _read_harmony, opening="<|start|>to=")
# SmolLM3's template leaves calls out, but tells the model how to write them.
_DESCRIBED_HERMES = dataclasses.replace(
    HERMES, probe_pattern=r'<tool_call>\s*\{"name": <function-name>, "arguments":', is_written=False
)


def detect_parser(rendered_probe: str) -> ToolParser | None:
    """Returns the parser for a template, given how that template renders the call `PROBE`."""
    for parser in (HERMES, _LLAMA, _GLM, _QWEN_CODER, _OLMO, _MISTRAL, _GEMMA, _HARMONY, _DESCRIBED_HERMES):
        if re.search(parser.probe_pattern, rendered_probe):
            return parser
    return None
