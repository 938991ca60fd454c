"""Adds an environment's first observation to its row's prompt."""

from typing import Any

from jaxrl.data.rows import Messages


def with_observation(prompt: str | Messages, observation: str | list[Any], separator: str = "") -> str | Messages:
    """Appends text, or content parts, to the prompt's last message. `separator` goes between two texts."""
    if isinstance(prompt, str) and isinstance(observation, str):
        return prompt + separator + observation
    *earlier, last = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    content = last.get("content") or ""
    if isinstance(content, str) and isinstance(observation, str):
        joined: Any = separator.join(filter(None, (content, observation)))
    else:
        joined = _as_parts(content) + _as_parts(observation)
    return [*earlier, last | {"content": joined}]


def _as_parts(content: str | list[Any]) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
