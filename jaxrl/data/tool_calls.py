"""Converts tools and their calls from the forms that data sets keep them in to the one that chat templates take."""

import json
import reprlib
from typing import Any

from jaxrl.errors import DataError


class Struct(dict[str, Any]):
    """An object from Parquet or Arrow, which gives each the keys of all the others in its column, set to None."""


def unpadded(value: Any) -> Any:
    """Drops the keys that structs were padded with. A null in JSON was written on purpose, and stays."""
    if isinstance(value, dict):
        is_padded = isinstance(value, Struct)
        return {key: unpadded(item) for key, item in value.items() if not (is_padded and item is None)}
    return list(map(unpadded, value)) if isinstance(value, list) else value


def tools_in(column: Any, place: str) -> list[dict[str, Any]]:
    """Returns the schemas in a column. One that holds no object, such as a list of names, describes no tool."""
    items = _listed(_parsed(column, place) if _holds_json(column) else column)
    tools = [_parsed(item, place) if _holds_json(item) else unpadded(item) for item in items]
    if not any(isinstance(tool, dict) for tool in tools):
        return []
    for tool in tools:
        if not name_of(tool):
            raise DataError(
                f"{place} has {reprlib.repr(tool)}; a tool is such as "
                "{'type': 'function', 'function': {'name': 'add', 'parameters': {}}}."
            )
    return tools


def calls_in(message: dict[str, Any], place: str) -> list[dict[str, Any]]:
    """Returns a message's calls, each with its name and an object of arguments under `function`."""
    calls = message.get("tool_calls") or message.get("function_call")
    return [_call(call, place) for call in _listed(_parsed(calls, place))] if calls else []


def name_of(tool: Any) -> str:
    """Returns the function name of a tool's schema or of a call; empty if it is neither."""
    if not isinstance(tool, dict):
        return ""
    function = tool.get("function") or tool
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else ""


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return call | {"function": call["function"] | changes}


def object_in(column: Any, place: str) -> dict[str, Any]:
    """Returns the object in a column, which may hold it as JSON text. An empty column gives an empty object."""
    value = _parsed(column, place) if column else {}
    if not isinstance(value, dict):
        raise DataError(f"{place} has {reprlib.repr(column)} where it should have an object, or its JSON text.")
    return unpadded(value)


def _call(raw: Any, place: str) -> dict[str, Any]:
    call = unpadded(_parsed(raw, place))
    if not name_of(call):
        raise DataError(
            f"{place} has the tool call {reprlib.repr(raw)}; a call is such as "
            "{'type': 'function', 'function': {'name': 'add', 'arguments': {}}}."
        )
    if not call.get("function"):
        function = {key: call.pop(key) for key in ("name", "arguments") if key in call}
        call = call | {"type": "function", "function": function}
    arguments = object_in(call["function"].get("arguments"), f"{place}: a call's arguments")
    return with_function(call, arguments=arguments)


def _holds_json(value: Any) -> bool:
    return isinstance(value, str) and "{" in value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parsed(value: Any, place: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise DataError(f"{place} has {reprlib.repr(value)}, which is not valid JSON ({error}).") from None
