"""Shows a request's tools to the model, and reads the model's calls."""

import contextlib
import json
import re
import uuid
from collections.abc import Sequence
from typing import Any

from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Messages, as_messages, text_of
from jaxrl.data.tool_calls import calls_in, name_of
from jaxrl.envs.tool_parsers import HERMES, PROBE, ToolParser, detect_parser, typed_value
from jaxrl.errors import DataError

_CALL_TAG = "<tool_call>"
_INSTRUCTIONS = (
    "You can call these tools:\n<tools>\n{schemas}\n</tools>\n"
    'To call one, write:\n<tool_call>\n{{"name": "the tool\'s name", "arguments": {{...}}}}\n</tool_call>'
)


class ToolFormat:
    """The chat template's own format for tools or, if jaxrl cannot read one there, Hermes' in plain messages."""

    def __init__(self, encoder: PromptEncoder):
        parser = _parser_of(encoder)
        self.is_native = parser is not None
        self._parser = parser or HERMES
        self.opening = self._parser.opening
        """The text that opens a call. None means that a call is a whole reply of JSON."""

    def split_calls(self, text: str, tools: Sequence[dict[str, Any]]) -> tuple[str, list[dict[str, Any]]]:
        """Returns the text without the calls that can be read, and those calls in OpenAI's form."""
        calls = []

        def take(call: re.Match[str]) -> str:
            try:
                name, arguments = self._parser.read(call[1])
                if not self._parser.has_types:
                    arguments = _with_types(arguments, next((tool for tool in tools if name_of(tool) == name), {}))
                function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}
                # A client could not send half a surrogate pair back.
                "".join(function.values()).encode()
            except (ValueError, RecursionError):
                return call[0]
            calls.append({"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function})
            return ""

        return self._parser.calls.sub(take, text), calls


def with_tools_as_text(messages: Messages, tools: Sequence[dict[str, Any]]) -> Messages:
    """Writes tools, calls and results into the text of the messages, for a template that knows none of them."""
    written: Messages = []
    previous_role = None
    for message in messages:
        if message["role"] == "tool":
            parts = [_text("<tool_response>\n"), *message["content"], _text("\n</tool_response>")]
            # Some templates insist that the user and the assistant take turns.
            earlier = [*written.pop()["content"], _text("\n")] if previous_role == "tool" else []
            written.append({"role": "user", "content": earlier + parts})
        elif calls := calls_in(message, "messages"):
            functions = [json.dumps(call["function"], ensure_ascii=False) for call in calls]
            lines = [text_of(message), *(f"{_CALL_TAG}\n{function}\n</tool_call>" for function in functions)]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            written.append(rest | {"content": [_text("\n".join(filter(None, lines)))]})
        else:
            written.append(message)
        previous_role = message["role"]
    if tools:
        schemas = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        instructions = _text(_INSTRUCTIONS.format(schemas=schemas) + "\n\n")
        written[0] = written[0] | {"content": [instructions, *written[0]["content"]]}
    return written


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _parser_of(encoder: PromptEncoder) -> ToolParser | None:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
    function = {"name": "described", "description": "A tool.", "parameters": parameters}
    with_tools = encoder.with_tools([{"type": "function", "function": function}])
    call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": PROBE}]}
    try:
        text = with_tools.render([*as_messages("Hello"), call], "tools")
    except DataError:
        return None
    parser = detect_parser(text)
    return parser if parser and parser.is_written and name_of(function) in text else None


def _with_types(arguments: dict[str, Any], tool: dict[str, Any]) -> dict[str, Any]:
    """Reads each argument as JSON, unless the tool's schema says that it is text."""
    typed = dict(arguments)
    for key, text in arguments.items():
        # A client's schema may have any shape.
        with contextlib.suppress(LookupError, TypeError, AttributeError):
            schema = tool["function"]["parameters"]["properties"][key]
            if not any("string" in option.get("type", "") for option in schema.get("anyOf", [schema])):
                typed[key] = typed_value(text)
    return typed
