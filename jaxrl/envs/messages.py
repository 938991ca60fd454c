"""Parses an episode's replies into the form that TRL gives to reward functions."""

from typing import Any

from jaxrl.data.replies.readers import END_THINK, THINK, after_thought
from jaxrl.envs.tools import Tools


def parsed_message(message: dict[str, Any], tools: Tools | None) -> dict[str, Any]:
    """Moves a reply's thought, closed or not, to `reasoning_content`, and its well-formed calls to `tool_calls`."""
    if message["role"] != "assistant":
        return message
    content = after_thought(message["content"]) or ""
    thought = message["content"].removesuffix(content)
    calls: list[dict[str, Any]] = []
    if tools:
        content, calls = tools.split_calls(content)
    parsed: dict[str, Any] = {"role": "assistant", "content": content.strip() if thought or calls else content}
    if thought:
        parsed["reasoning_content"] = thought.strip().removeprefix(THINK).removesuffix(END_THINK).strip()
    if calls:
        parsed["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return parsed
