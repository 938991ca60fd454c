"""Keeps an agent's calls as they were sampled, so that a call which extends one of them can reuse its ids."""

import itertools
import json
import re
from typing import Any, NamedTuple

from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Messages, text_of
from jaxrl.data.turns import Turn, common_length
from jaxrl.envs.context import assistant_message
from jaxrl.envs.escaping import MarkerEscaper, plain
from jaxrl.envs.messages import parsed_message
from jaxrl.serving.backend import GenerationRequest, RenderedChat
from jaxrl.serving.tool_format import ToolFormat

# Enough to hold whatever opens a thought, even at a token for each character.
_PROMPT_END = 32


class AnsweredCall(NamedTuple):
    chat: RenderedChat | None
    """None if the call sent text or ids."""
    ids: list[int]
    """Its context, and then the sampled ids."""
    reply: str
    """As it was sampled, with the family's own markers."""
    closing: str
    """The spelling of the token that closed the reply, if one did."""


class CallHistory:
    """The answered calls of one episode."""

    def __init__(self, encoder: PromptEncoder, escaper: MarkerEscaper, tool_format: ToolFormat):
        self._encoder = encoder
        self._escaper = escaper
        self._tool_format = tool_format
        self._calls: list[AnsweredCall] = []
        self.messages: Messages = []
        """Each reply, and between replies what the agent added to the conversation."""
        self.last_prompt_opens_thought = False

    def context(self, request: GenerationRequest) -> list[int]:
        """Returns the ids to sample after. A chat that extends an earlier call and its reply keeps their ids."""
        if request.chat:
            for call in sorted(self._calls, key=lambda call: len(call.ids), reverse=True):
                if rest := _continuation(call, request.chat):
                    return call.ids + self._escaper.ids(rest, "An agent's call", follows=True)
        return list(request.prompt_ids)

    def add(self, request: GenerationRequest, turn: Turn) -> None:
        escaped, closing = self._escaper.reply(turn.ids)
        reply = plain(escaped)
        if self._calls:
            self.messages += self._observations(request, self._calls[-1])
        replies = self._encoder.replies
        prompt_end = self._encoder.decode_raw(list(turn.context[-_PROMPT_END:]))
        self.last_prompt_opens_thought = replies.format.opens_thought(prompt_end)
        self.messages.append(assistant_message(replies.read(turn.ids, is_thinking=self.last_prompt_opens_thought).text))
        self._calls.append(AnsweredCall(request.chat, [*turn.context, *turn.ids], reply, closing))

    def last_reply(self) -> str:
        return self.messages[-1]["content"] if self.messages else ""

    def transcript(self) -> str:
        """Returns the text of every call that no later one extends."""
        last_calls = [
            call
            for call, following in itertools.zip_longest(self._calls, self._calls[1:])
            if not following or following.ids[: len(call.ids)] != call.ids
        ]
        return "\n\n".join(self._encoder.decode_raw(call.ids) for call in last_calls)

    def parsed_messages(self) -> Messages:
        """Returns the messages as TRL gives them to rewards."""
        return [self._with_tool_calls(parsed_message(message, None)) for message in self.messages]

    def _with_tool_calls(self, message: dict[str, Any]) -> dict[str, Any]:
        content, calls = self._tool_format.split_calls(message["content"], [])
        if message["role"] != "assistant" or not calls:
            return message
        functions = [call["function"] | {"arguments": json.loads(call["function"]["arguments"])} for call in calls]
        tool_calls = [{"type": "function", "function": function} for function in functions]
        return message | {"content": content.strip(), "tool_calls": tool_calls}

    def _observations(self, request: GenerationRequest, previous: AnsweredCall) -> Messages:
        """Returns what a call says that the one before did not. Only sampled replies count as the assistant's."""
        if not request.chat:
            new_ids = request.prompt_ids[common_length(previous.ids, request.prompt_ids) :]
            return [{"role": "user", "content": self._encoder.decode_raw(new_ids)}] if new_ids else []
        earlier = previous.chat.messages if previous.chat else []
        pairs = itertools.zip_longest(request.chat.messages, earlier[: len(request.chat.messages)])
        new = [message for message, _ in itertools.dropwhile(lambda pair: pair[0] == pair[1], pairs)]
        return [{"role": item["role"], "content": text_of(item)} for item in new if item["role"] != "assistant"]


def _continuation(call: AnsweredCall, chat: RenderedChat) -> str | None:
    """Returns the text of `chat` after an earlier call and its reply, or None if it does not start with those.

    The reply's white space may differ, since templates trim it and lay the JSON of tool calls out anew.
    """
    if not (call.chat and len(chat.messages) > len(call.chat.messages) and chat.text.startswith(call.chat.text)):
        return None
    text = chat.text.removeprefix(call.chat.text)
    characters = "".join(call.reply.split())
    echo = re.match(rf"(?:\s*\S){{{len(characters)}}}", text)
    if not echo or "".join(echo[0].split()) != characters:
        return None
    rest = text[echo.end() :]
    if call.closing:
        rest = rest.lstrip()
        return rest.removeprefix(call.closing) if rest.startswith(call.closing) else None
    trailing_space = call.reply[len(call.reply.rstrip()) :]
    return rest.removeprefix(trailing_space)
