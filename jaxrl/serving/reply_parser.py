"""Splits the text of a chat reply, as it arrives, into reasoning, content and tool calls."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

from jaxrl.data.replies.readers import END_THINK, THINK
from jaxrl.serving.detokenizer import start_of_partial
from jaxrl.serving.tool_format import ToolFormat


@dataclasses.dataclass
class MessageDelta:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)


class ReplyParser:
    """Gives the same parts however the text is cut into pieces. White space around a thought or a call is dropped.

    All that follows the start of a call waits for the end of the reply, since a malformed call is content.
    """

    def __init__(self, tool_format: ToolFormat, tools: Sequence[dict[str, Any]], *, may_think: bool, is_thinking: bool):
        """`is_thinking` says that the prompt has opened a thought. Without `tools`, no calls are read."""
        self._format = tool_format
        self._tools = tools
        self._state: Literal["start", "thought", "content", "calls"] = "start" if may_think else "content"
        if is_thinking:
            self._state = "thought"
        self._held = ""
        self._skips_space = is_thinking
        self._has_content = False

    def add(self, text: str, *, is_last: bool) -> MessageDelta:
        self._held += text
        delta = MessageDelta()
        if self._state == "start":
            self._read_start(is_last)
        if self._state == "thought":
            delta.reasoning = self._read_thought(is_last)
        if self._state == "content":
            delta.content = self._read_content(is_last)
        if self._state == "calls" and is_last:
            rest, delta.tool_calls = self._format.split_calls(self._held, self._tools)
            delta.content += rest.rstrip() if delta.tool_calls else rest
        return delta

    def _read_start(self, is_last: bool) -> None:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._held = start.removeprefix(THINK)
            self._skips_space = True
            self._state = "thought"
        elif is_last or not THINK.startswith(start):
            self._state = "content"

    def _read_thought(self, is_last: bool) -> str:
        self._skip_space()
        thought, has_ended, rest = self._held.partition(END_THINK)
        if not (has_ended or is_last):
            return self._release(start_of_partial(self._held, END_THINK))
        self._held = rest
        self._skips_space = True
        self._state = "content"
        return thought.rstrip()

    def _read_content(self, is_last: bool) -> str:
        self._skip_space()
        opening = self._format.opening
        if self._tools and opening and opening in self._held:
            self._state = "calls"
            return self._release(self._held.index(opening))
        if self._tools and not opening and not self._has_content and self._held.lstrip().startswith("{"):
            self._state = "calls"
            return ""
        if is_last or not self._tools:
            content = self._held
            self._held = ""
            return content
        content = self._release(start_of_partial(self._held, opening or ""))
        self._has_content |= bool(content)
        return content

    def _skip_space(self) -> None:
        if self._skips_space:
            self._held = self._held.lstrip()
            self._skips_space = not self._held

    def _release(self, end: int) -> str:
        """Returns the held text up to `end`, but for white space at its end, which a marker may yet follow."""
        text = self._held[:end].rstrip()
        self._held = self._held[len(text) :]
        return text
