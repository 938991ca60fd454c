"""Lists the ways in which families mark a reply's thought. A tokenizer's own tokens say which one it has."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection

from jaxrl.data.replies.readers import THINK, DelimitedReader, HarmonyReader, ReplyReader

THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Where a message may have its thought."""
# Templates and call parsers look for these in a reply's text, even where they are special tokens.
_TAG = re.compile(
    r'</?(think|tool_call|arg_key|arg_value|function_calls)>|\[(TOOL_CALLS|ARGS)\]|<\|tool_call>|<tool_call\|>|<\|"\|>'
)


@dataclasses.dataclass(frozen=True)
class ReplyFormat:
    markers: tuple[str, ...] = ()
    """The tokens that its reader replaces. A tokenizer with the first two has this format."""
    new_reader: Callable[..., ReplyReader] = ReplyReader
    opening: str = THINK
    """What a prompt ends with if it opens a thought."""
    thought_key: str | None = None
    """Where its templates look for a message's thought, if they take neither thoughts nor calls within the text."""
    empty_thought: str = ""
    """What some of its templates end a prompt with to turn thinking off, but leave out of a finished turn."""
    earlier_turn_end: str = ""
    """The token that its templates write in place of the stop token after any answer but the last."""

    @property
    def is_structured(self) -> bool:
        """Whether a reply has to be taken apart before it goes back into the template."""
        return self.thought_key is not None

    def is_written_by_model(self, token: str) -> bool:
        """Returns whether a special token is part of a reply, rather than of what the template puts around it."""
        return token in self.markers or bool(_TAG.fullmatch(token))

    def opens_thought(self, prompt: str) -> bool:
        return prompt.rstrip().endswith((THINK, self.opening))


_FORMATS = (
    ReplyFormat(
        HarmonyReader.MARKERS,
        HarmonyReader,
        opening="<|channel|>analysis<|message|>",
        thought_key="thinking",
        earlier_turn_end="<|end|>",
    ),
    ReplyFormat(
        ("<|channel>", "<channel|>"),
        functools.partial(DelimitedReader, "<|channel>", "thought\n"),
        opening="<|channel>thought",
        thought_key="reasoning_content",
        empty_thought="<|channel>thought\n<channel|>",
    ),
    ReplyFormat(("[THINK]", "[/THINK]"), functools.partial(DelimitedReader, "[THINK]", ""), opening="[THINK]"),
)


def detect_format(added_tokens: Collection[str]) -> ReplyFormat:
    """Returns gpt-oss's format, Gemma 4's, Mistral's, or else that of plain `<think>` tags."""
    return next((known for known in _FORMATS if set(known.markers[:2]) <= set(added_tokens)), ReplyFormat())
