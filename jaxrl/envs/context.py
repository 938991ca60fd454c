"""Builds the token ids that each turn is sampled after, from those of the turn before."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.replies.readers import Reply
from jaxrl.data.rows import Messages, Row
from jaxrl.data.vision.media_tokens import MediaItems
from jaxrl.envs.escaping import STAND_IN, MarkerEscaper, plain


@dataclasses.dataclass(frozen=True)
class ChatContext:
    """An episode's history so far, as messages, as text and as token ids."""

    encoder: PromptEncoder
    escaper: MarkerEscaper
    place: str
    media: Sequence[MediaItems]
    messages: Messages
    """The whole history, with replies and observations escaped."""
    text: str
    """The template's rendering of it, with the generation header."""
    rendered: list[int]
    """The ids of the last rendering that was tokenised whole, with one placeholder for each image or video."""
    appended: list[int]
    """The ids that have been sampled and observed since."""

    @classmethod
    def opening(cls, row: Row, encoder: PromptEncoder, escaper: MarkerEscaper) -> Self:
        row, media = encoder.expand_media(row)
        encoder = encoder.for_row(row)
        text = encoder.render(row.messages, row.place)
        ids = encoder.tokenise(text, row.place, templated=True)[0]
        return cls(encoder, escaper, row.place, media, row.messages, text, ids, [])

    def ids(self) -> list[int]:
        # A placeholder that the model wrote stands for no media, so a plain token keeps its place meanwhile.
        fillers = self.rendered[-1:] * len(self.appended)
        ids = self.encoder.expand(self.rendered + fillers, self.media, self.place)[0]
        ids[len(ids) - len(self.appended) :] = self.appended
        return ids

    @property
    def opens_thought(self) -> bool:
        return self.encoder.replies.format.opens_thought(self.text)

    def read(self, sampled: list[int]) -> Reply:
        """Reads the reply that was sampled after this context."""
        return self.encoder.replies.read(sampled, is_thinking=self.opens_thought)

    def after(self, sampled: list[int], observations: Messages, calls: Sequence[dict[str, Any]] = ()) -> Self:
        """Returns the context after a reply and its observations, which are the results of `calls` if there are any.

        It keeps the sampled ids, unless the template rewrites more of the history than its white space.
        """
        reply, closing = self.escaper.reply(sampled)
        message: dict[str, Any] = assistant_message(reply)
        if self.encoder.replies.format.is_structured:
            message = self._taken_apart(self.read(sampled), calls)
        if "tool_calls" in message:
            pairs = zip(observations, message["tool_calls"], strict=True)
            observations = [result | {"tool_call_id": call["id"]} for result, call in pairs]
        messages = [*self.messages, message, *observations]
        text = self.encoder.render(messages, self.place)
        if "tool_calls" in message:
            rest = self._after_calls(message, closing, text)
        else:
            rest = self._after_text(reply, closing, observations, text)
        if rest is None:
            ids = self.escaper.ids(text, self.place, follows=False)
            return dataclasses.replace(self, messages=messages, text=text, rendered=ids, appended=[])
        appended = self.appended + sampled + self.escaper.ids(rest, self.place, follows=True)
        return dataclasses.replace(self, messages=messages, text=text, appended=appended)

    def transcript(self, last_turn: list[int]) -> str:
        reply, closing = self.escaper.reply(last_turn)
        if self.encoder.replies.format.is_structured:
            return plain(self.text + reply + closing)
        messages = [*self.messages, assistant_message(plain(reply))]
        return plain(self.encoder.render(messages, self.place, open_turn=False))

    def _taken_apart(self, reply: Reply, calls: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Returns a reply as a message whose thought and calls have keys of their own."""
        # Beside calls, gpt-oss's template refuses a text, and Gemma's ends the turn with it after their results.
        message = {"role": "assistant", "content": "" if calls else self.escaper.field(reply.content)}
        message["reasoning_content"] = self.escaper.field(reply.thought.strip())
        if calls:
            message["tool_calls"] = [
                {"id": f"call_{index}", "type": "function", "function": self.escaper.field(call)}
                for index, call in enumerate(calls)
            ]
        return message

    def _after_calls(self, message: dict[str, Any], closing: str, text: str) -> str | None:
        """Returns what follows a message's calls in `text`, or None if the model did not end them as the template does.

        Results continue the model's turn, so the calls stay as they were sampled, however the template spells them.
        """
        called = self.encoder.render([*self.messages, message], self.place, open_turn=False)
        return text.removeprefix(called) if closing and called.endswith(closing) and text.startswith(called) else None

    def _after_text(self, reply: str, closing: str, observations: Messages, text: str) -> str | None:
        """Returns what follows a reply in `text`, or None if the template has rewritten it or what came before."""
        # Looking for the reply itself would fail where the template trims it, or where it is empty.
        outline = self.encoder.render([*self.messages, assistant_message(STAND_IN), *observations], self.place)
        rest = outline.rpartition(STAND_IN)[2]
        if _without_white_space(text) != _without_white_space(self.text + reply + rest):
            return None
        if closing and rest.lstrip().startswith(closing):
            return rest.lstrip().removeprefix(closing)
        # Such a template gives the stop token a meaning: gpt-oss never reads `<|return|>`.
        return None if closing and self.encoder.replies.format.is_structured else rest


def assistant_message(reply: str) -> dict[str, str]:
    """Wraps a reply as a message. Calls stay in the text: as `tool_calls`, a template would rewrite their JSON."""
    return {"role": "assistant", "content": reply}


def _without_white_space(text: str) -> str:
    return "".join(plain(text).split())
