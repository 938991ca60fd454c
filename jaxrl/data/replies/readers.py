"""Rewrites a reply, as its tokens arrive, in the one form that the rest of jaxrl reads: `<think>...</think>answer`."""

import re
from typing import Literal, NamedTuple

THINK = "<think>"
END_THINK = "</think>"
_Kind = Literal["thought", "answer", "call", "tag"]


def after_thought(response: str) -> str | None:
    """Returns what follows the last `</think>`: everything if there is no thought, and None if one is left open."""
    rest = response.rpartition(END_THINK)[2]
    return None if THINK in rest else rest


class Reply(NamedTuple):
    text: str
    """All of it, with its thought in `<think>` tags, also where the prompt opened that."""
    response: str
    """The text to grade: without the messages that are addressed to tools."""
    thought: str
    """What the family's own markers set apart. Tags that the model spelt out are part of `content`."""
    content: str
    """The rest, with any calls."""


class ReplyReader:
    """Reads a reply that is in `<think>` tags already. A subclass reads a family's own markers.

    `text`, `marker` and `finish` each return what they add to the rewritten reply.
    """

    def __init__(self, *, is_thinking: bool):
        """`is_thinking` says that the prompt has opened a thought."""
        self._is_opened_by_prompt = is_thinking
        self._pieces: list[tuple[_Kind, str]] = []

    def text(self, text: str) -> str:
        return self._add("answer", text)

    def marker(self, marker: str) -> str:
        return self.text(marker)

    def finish(self) -> str:
        return ""

    @property
    def reply(self) -> Reply:
        """What has been read so far."""
        text = self._joined("tag", "thought", "answer", "call")
        opening = THINK if self._is_opened_by_prompt and not text.lstrip().startswith(THINK) else ""
        response = opening + self._joined("tag", "thought", "answer")
        return Reply(opening + text, response, self._joined("thought"), self._joined("answer", "call"))

    def _add(self, kind: _Kind, text: str) -> str:
        self._pieces.append((kind, text))
        return text

    def _joined(self, *kinds: _Kind) -> str:
        return "".join(text for kind, text in self._pieces if kind in kinds)


class _MarkerReader(ReplyReader):
    """A reader for which only a marker token ends a thought."""

    def __init__(self, *, is_thinking: bool):
        super().__init__(is_thinking=is_thinking)
        self._kind: _Kind = "thought" if is_thinking else "answer"
        self._tail = ""

    def _write(self, text: str) -> str:
        if self._kind == "thought":
            # A tag that is spelt out within a thought would pass the rest of it off as the answer.
            joined = (self._tail + text).replace(END_THINK, "</think >")
            text = joined[len(self._tail) :]
            self._tail = joined[1 - len(END_THINK) :]
        return self._add(self._kind, text)


class DelimitedReader(_MarkerReader):
    """Reads a thought between two marker tokens, of which the first may have a label after it."""

    def __init__(self, opening: str, label: str, *, is_thinking: bool):
        super().__init__(is_thinking=is_thinking)
        self._opening = opening
        self._label = label
        self._held: str | None = None
        """The start of a thought, while it may yet be the label."""

    def text(self, text: str) -> str:
        if self._held is None:
            return self._write(text)
        self._held += text
        return "" if self._label.startswith(self._held) else self.finish()

    def marker(self, marker: str) -> str:
        held = self.finish()
        self._tail = ""
        if marker != self._opening:
            self._kind = "answer"
            return held + self._add("tag", END_THINK)
        tag = "" if self._kind == "thought" else THINK
        self._kind = "thought"
        self._held = ""
        return held + self._add("tag", tag)

    def finish(self) -> str:
        held = self._held or ""
        self._held = None
        return "" if self._label.startswith(held) else self._write(held.removeprefix(self._label))


class HarmonyReader(_MarkerReader):
    """Reads gpt-oss's messages, each a header and a body.

    One with a recipient is a call, written as `<|start|>to=NAME<|message|>BODY<|call|>`. Of the others, only those on
    the channel `final` are the answer.
    """

    MARKERS = ("<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>", "<|call|>", "<|return|>")
    _RECIPIENT = re.compile(r"(?<!\w)to=([\w.-]+)")
    _FINAL = re.compile(r"<\|channel\|>\s*final\b(?!.*<\|channel\|>)", re.DOTALL)

    def __init__(self, *, is_thinking: bool):
        super().__init__(is_thinking=is_thinking)
        # The prompt ends within the first header, after the role.
        self._header: str | None = None if is_thinking else ""
        self._has_marker = False
        self._has_message = is_thinking

    def text(self, text: str) -> str:
        if self._header is None:
            return self._write(text)
        self._header += text
        is_header = self._has_marker or "to=".startswith(self._header.lstrip()[:3])
        return "" if is_header else self.finish()

    def marker(self, marker: str) -> str:
        self._has_marker = True
        if marker == "<|message|>":
            return "" if self._header is None else self._begin_message(self._header)
        if marker in ("<|channel|>", "<|constrain|>") and self._header is not None:
            self._header += marker
        elif marker != "<|constrain|>":
            self._header = marker
        return ""

    def finish(self) -> str:
        if self._header and not self._has_marker:
            # Text without a header, as after a prompt that did not go through the template, is an answer.
            text = self._header
            self._header = None
            self._has_message = True
            return self._write(text)
        return self._add("call", "<|call|>") if self._kind == "call" else ""

    def _begin_message(self, header: str) -> str:
        recipient = self._RECIPIENT.search(header)
        kind: _Kind = "call" if recipient else "answer" if self._FINAL.search(header) else "thought"
        text = self.finish()
        if kind == self._kind != "call":
            text += self._write("\n\n" if self._has_message else "")
        elif "thought" in (kind, self._kind):
            text += self._add("tag", THINK if kind == "thought" else END_THINK)
        self._kind = kind
        self._header = None
        self._has_message = True
        return text + self._write(f"<|start|>to={recipient[1]}<|message|>" if recipient else "")
