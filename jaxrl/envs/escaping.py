"""Escapes text from a model or an environment, so that it is not read as the chat template's own markers.

A marker in such text is escaped by a seam (a reserved code point) after its first character. The seam passes
through the template, and the tokenizer is given what lies on either side of it apart.
"""

import re
from collections.abc import Iterable
from typing import Any

from jaxrl.data.encoder import PromptEncoder

# Unicode reserves its noncharacters for a program's internal use.
_SEAM = "\ufdd0"
STAND_IN = "\ufdd1"
_ELLIPSIS = "..."
# `PromptEncoder.render` turns these into the placeholder of an image or a video.
_MEDIA_MARKERS = ("<|image@placeholder|>", "<|video@placeholder|>")
# No more of a huge observation is tokenised than this many characters for each token that may be kept.
_CHARACTERS_PER_TOKEN = 32
# A template may write a call's arguments by recursion, which a model could exhaust.
_MAX_DEPTH = 32


class MarkerEscaper:
    def __init__(self, encoder: PromptEncoder):
        self._encoder = encoder
        special = encoder.special_tokens
        # Not every tokenizer declares its role markers special.
        bracketed = [token for token in encoder.added_tokens if re.fullmatch(r"<.+>|\[.+\]", token)]
        markers = {*special, *bracketed, *_MEDIA_MARKERS}
        self._in_observation = _starts_of(markers)
        is_written_by_model = encoder.replies.format.is_written_by_model
        self._in_reply = _starts_of(marker for marker in markers if not is_written_by_model(marker))
        self._hidden_ids = encoder.replies.hidden_ids
        end = encoder.decode_raw(encoder.end_ids)
        self._anchor = end if end in special else ""

    def reply(self, ids: list[int]) -> tuple[str, str]:
        """Returns the escaped text of a turn, and the spelling of the token that closed it, if one did."""
        closed = bool(ids) and (ids[-1] in self._encoder.stop_ids or ids[-1] in self._hidden_ids)
        body = ids[:-1] if closed else ids
        text = self._encoder.decode_raw([id_ for id_ in body if id_ not in self._hidden_ids])
        closing = self._encoder.decode_raw(ids[-1:]) if closed else ""
        return _escaped(text, self._in_reply), closing

    def field(self, value: Any, depth: int = 0) -> Any:
        """Escapes every text in a part of a reply that was taken apart, such as its thought or a call's arguments."""
        if depth > _MAX_DEPTH:
            return _ELLIPSIS
        if isinstance(value, dict):
            return {self.field(key): self.field(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self.field(item, depth + 1) for item in value]
        return _escaped(value, self._in_observation) if isinstance(value, str) else value

    def observation(self, text: str, limit: int, place: str) -> str:
        """Returns the escaped text, or as much of its head as fits into `limit` tokens with an ellipsis."""
        max_characters = limit * _CHARACTERS_PER_TOKEN
        head = _escaped(text[:max_characters], self._in_observation)
        ends = [end for _, end in self._tokens(head, place, follows=True)]
        if len(ends) <= limit and len(text) <= max_characters:
            return head
        # The bytes of one character may be several tokens, so the cut text is counted again.
        cuts = (head[:end] + _ELLIPSIS for end in reversed(ends[:limit]))
        return next((cut for cut in cuts if len(self.ids(cut, place, follows=True)) <= limit), _ELLIPSIS)

    def ids(self, text: str, place: str, *, follows: bool) -> list[int]:
        """Tokenises escaped text. `follows` says that the text goes on from other tokens."""
        return [id_ for id_, _ in self._tokens(text, place, follows=follows)]

    def _tokens(self, text: str, place: str, *, follows: bool) -> list[tuple[int, int]]:
        """Returns each token's id, and where it ends in the text."""
        tokens = list[tuple[int, int]]()
        start = 0
        for piece in text.split(_SEAM):
            # Some tokenizers put a space at the start of a text, so a piece is read after a token that is then dropped.
            anchor = self._anchor if follows or start else ""
            if piece:
                ids, ends = self._encoder.tokenise(anchor + piece, place, templated=True)
                piece_tokens = [(id_, start + end - len(anchor)) for id_, end in zip(ids, ends, strict=True)]
                tokens += piece_tokens[1:] if anchor else piece_tokens
            start += len(piece) + len(_SEAM)
        return tokens


def plain(text: str) -> str:
    """Returns escaped text as it was."""
    return text.replace(_SEAM, "")


def _starts_of(markers: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"(?={'|'.join(map(re.escape, sorted(markers)))}).", re.DOTALL)


def _escaped(text: str, starts: re.Pattern[str]) -> str:
    # A tokenizer refuses half a surrogate pair, which a tool may echo from the JSON of its call.
    cleaned = re.sub(f"[{_SEAM}{STAND_IN}\ud800-\udfff]", "\ufffd", text)
    return starts.sub(rf"\g<0>{_SEAM}", cleaned)
