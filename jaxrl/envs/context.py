"""Builds the token ids that each turn is sampled after, from those of the turn before."""

import dataclasses
from collections.abc import Sequence
from typing import Self

from jaxrl.data.encoder import PromptEncoder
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

    def after(self, sampled: list[int], observations: Messages) -> Self:
        """Returns the context after a reply and its observations.

        It keeps the sampled ids, unless the template rewrites more of the history than its white space.
        """
        reply, closing = self.escaper.reply(sampled)
        messages = [*self.messages, assistant_message(reply), *observations]
        text = self.encoder.render(messages, self.place)
        # Looking for the reply itself would fail where the template trims it, or where it is empty.
        outline = self.encoder.render([*self.messages, assistant_message(STAND_IN), *observations], self.place)
        rest = outline.rpartition(STAND_IN)[2]
        if _without_white_space(text) != _without_white_space(self.text + reply + rest):
            ids = self.escaper.ids(text, self.place, follows=False)
            return dataclasses.replace(self, messages=messages, text=text, rendered=ids, appended=[])
        if closing and rest.lstrip().startswith(closing):
            rest = rest.lstrip().removeprefix(closing)
        appended = self.appended + sampled + self.escaper.ids(rest, self.place, follows=True)
        return dataclasses.replace(self, messages=messages, text=text, appended=appended)

    def transcript(self, last_reply: str) -> str:
        return plain(self.encoder.render([*self.messages, assistant_message(last_reply)], self.place, open_turn=False))


def assistant_message(reply: str) -> dict[str, str]:
    """Wraps a reply as a message. Calls stay in the text: as `tool_calls`, a template would rewrite their JSON."""
    return {"role": "assistant", "content": reply}


def _without_white_space(text: str) -> str:
    return "".join(text.split())
