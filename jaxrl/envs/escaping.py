"""Text from a model or an environment, kept from being read as the chat template's own markers.

A marker in such text is defused by a seam after its first character. The seam passes through the template, and the
tokenizer is given what lies on either side of it apart.
"""

import re
from collections.abc import Iterable

from jaxrl.data.encoder import PromptEncoder

# Unicode reserves its noncharacters for a program's internal use.
_SEAM = "\ufdd0"
STAND_IN = "\ufdd1"
_ELLIPSIS = "..."
# These are the model's own to write. Templates and call parsers look for them, even where they are special tokens.
_REPLY_TAG = re.compile(r"</?(think|tool_call|arg_key|arg_value)>")
# `PromptEncoder.render` turns these into a picture's placeholder.
_MEDIA_MARKERS = ("<|image@placeholder|>", "<|video@placeholder|>")
# No more of a huge observation is tokenised than this many characters for each token that may be kept.
_CHARACTERS_A_TOKEN = 32


class MarkerEscaper:
    def __init__(self, encoder: PromptEncoder):
        self._encoder = encoder
        special = encoder.special_tokens
        # Not every tokenizer declares its role markers special.
        bracketed = [token for token in encoder.added_tokens if re.fullmatch(r"<.+>|\[.+\]", token)]
        markers = {*special, *bracketed, *_MEDIA_MARKERS}
        self._in_observation = _starts_of(markers)
        self._in_reply = _starts_of(marker for marker in markers if not _REPLY_TAG.fullmatch(marker))
        self._unspoken = {id_ for token, id_ in special.items() if not _REPLY_TAG.fullmatch(token)}
        self._anchor = end if (end := encoder.spell(encoder.end_ids)) in special else ""

    def reply(self, ids: list[int]) -> tuple[str, str]:
        """Returns the defused text of a turn, and the spelling of the token that closed it, if one did."""
        closed = bool(ids) and (ids[-1] in self._encoder.stop_ids or ids[-1] in self._unspoken)
        text = self._encoder.spell([id_ for id_ in ids[: len(ids) - closed] if id_ not in self._unspoken])
        return _defused(text, self._in_reply), self._encoder.spell(ids[-1:]) if closed else ""

    def observation(self, text: str, limit: int, place: str) -> str:
        """Returns the defused text, or as much of its head as fits into `limit` tokens with an ellipsis."""
        most = limit * _CHARACTERS_A_TOKEN
        head = _defused(text[:most], self._in_observation)
        ends = [end for _, end in self._tokens(head, place, follows=True)]
        if len(ends) <= limit and len(text) <= most:
            return head
        # The bytes of one character may be several tokens, so the cut text is counted again.
        cuts = (head[:end] + _ELLIPSIS for end in reversed(ends[:limit]))
        return next((cut for cut in cuts if len(self.ids(cut, place, follows=True)) <= limit), _ELLIPSIS)

    def ids(self, text: str, place: str, *, follows: bool) -> list[int]:
        """`follows` says that the text goes on from other tokens."""
        return [id_ for id_, _ in self._tokens(text, place, follows=follows)]

    def _tokens(self, text: str, place: str, *, follows: bool) -> list[tuple[int, int]]:
        tokens = list[tuple[int, int]]()
        start = 0
        for piece in text.split(_SEAM):
            # Some tokenizers put a space at the start of a text, so a piece is read after a token that is then dropped.
            anchor = self._anchor if follows or start else ""
            if piece:
                ids, ends = self._encoder.tokenise(anchor + piece, place, templated=True)
                tokens += [(id_, start + end - len(anchor)) for id_, end in zip(ids, ends, strict=True)][bool(anchor) :]
            start += len(piece) + len(_SEAM)
        return tokens


def plain(text: str) -> str:
    """Returns defused text as it was."""
    return text.replace(_SEAM, "")


def after_thinking(reply: str) -> str:
    return reply.rpartition("</think>")[2]


def _starts_of(markers: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"(?={'|'.join(map(re.escape, sorted(markers)))}).", re.DOTALL)


def _defused(text: str, starts: re.Pattern[str]) -> str:
    # A tokenizer refuses half a surrogate pair, which a tool may echo from the JSON of its call.
    return starts.sub(rf"\g<0>{_SEAM}", re.sub(f"[{_SEAM}{STAND_IN}\ud800-\udfff]", "\ufffd", text))
