"""Parses an episode's replies into the form that TRL gives to reward functions."""

from typing import Any

from jaxrl.envs.tools import Tools


def parsed_message(message: dict[str, Any], tools: Tools | None) -> dict[str, Any]:
    """Moves a reply's closed thought to `reasoning_content`, and its well-formed calls to `tool_calls`."""
    if message["role"] != "assistant":
        return message
    thought, has_thought, content = message["content"].rpartition("</think>")
    calls: list[dict[str, Any]] = []
    if tools:
        content, calls = tools.split_calls(content)
    parsed = {"role": "assistant", "content": content.strip() if has_thought or calls else content}
    if has_thought:
        parsed["reasoning_content"] = thought.strip().removeprefix("<think>").strip()
    if calls:
        parsed["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return parsed
