"""Turns tokens into text as they arrive. Replies that are streamed and those that are not both go through here."""

import functools
import re
from collections.abc import Collection, Sequence

from tokenizers.decoders import DecodeStream

from jaxrl.data.encoder import PromptEncoder

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(256)).difference(_PRINTABLE))
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): byte for i, byte in enumerate(_UNPRINTABLE)}


class Detokenizer:
    """Decodes one completion, a token at a time. A character comes out once it is whole."""

    def __init__(self, encoder: PromptEncoder, hidden_ids: Collection[int], follows: Sequence[int] = ()):
        """`follows` are the ids of a text that the completion goes on from, so that it keeps a leading space."""
        self._tokenizer = encoder.backend_tokenizer
        self._hidden_ids = hidden_ids
        self._stream = DecodeStream(skip_special_tokens=False)
        self._pending: list[int] = []
        for id_ in follows[-4:]:
            self.add(id_)

    def add(self, id_: int) -> str:
        if id_ in self._hidden_ids:
            return ""
        self._pending.append(id_)
        try:
            text = self._stream.step(self._tokenizer, id_)
        except Exception:  # noqa: BLE001 (the library's own type, for a stray byte that spoils the text before it)
            return self.flush()
        if text:
            self._pending.clear()
        return text or ""

    def flush(self) -> str:
        """Returns what still waits for the rest of a character."""
        text = self._tokenizer.decode(self._pending, skip_special_tokens=False)
        self._stream = DecodeStream(skip_special_tokens=False)
        self._pending.clear()
        return text


class ReplyDetokenizer:
    """Decodes a chat reply, with the family's own markers of a thought as `<think>` tags."""

    def __init__(self, encoder: PromptEncoder, hidden_ids: Collection[int], *, is_thinking: bool):
        self._detokenizer = Detokenizer(encoder, hidden_ids)
        self._markers = encoder.replies.markers
        self._reader = encoder.replies.reader(is_thinking=is_thinking)

    def add(self, id_: int) -> str:
        if id_ in self._markers:
            return self._reader.text(self._detokenizer.flush()) + self._reader.marker(self._markers[id_])
        return self._reader.text(self._detokenizer.add(id_))

    def flush(self) -> str:
        return self._reader.text(self._detokenizer.flush()) + self._reader.finish()


class StopStringFilter:
    """Holds back text that may be the start of a stop string, and cuts off the one that ends the completion.

    The backend alone decides where a completion ends, so a stop string that it goes on from is ordinary text.
    """

    def __init__(self, stops: Sequence[str], *, keep_stop: bool):
        self._stops = stops
        self._keep_stop = keep_stop
        self._held = ""

    def add(self, text: str) -> str:
        if not (text and self._stops):
            return text
        seen = len(self._held)
        text = self._held + text
        whole = [text.find(stop, max(seen - len(stop) + 1, 0)) for stop in self._stops]
        partial = [start_of_partial(text, stop) for stop in self._stops]
        start = min(index for index in whole + partial if index >= 0)
        self._held = text[start:]
        return text[:start]

    def finish(self, text: str, *, has_stopped: bool) -> str:
        text = self._held + text
        matches = [(text.find(stop), len(stop)) for stop in self._stops if stop in text]
        if not (matches and has_stopped):
            return text
        start, length = min(matches)
        return text[: start + length] if self._keep_stop else text[:start]


def start_of_partial(text: str, marker: str) -> int:
    """Returns where the end of `text` begins to spell `marker`, or else its length."""
    starts = range(max(len(text) - len(marker) + 1, 0), len(text))
    return next((start for start in starts if marker.startswith(text[start:])), len(text))


class TokenSpeller:
    """Spells single tokens, for the log-probs in a reply."""

    def __init__(self, encoder: PromptEncoder):
        self._tokenizer = encoder.backend_tokenizer
        # Some tokenizers drop the space at the start of a text, so a token is decoded after another.
        self._anchor = self._tokenizer.encode("a", add_special_tokens=False).ids[-1:]
        self.bytes_of = functools.lru_cache(maxsize=2**14)(self._bytes_of)

    def name(self, id_: int, *, by_id: bool) -> str:
        r"""Returns `token_id:N` or the token's text. Part of a character is written as OpenAI does, `bytes:\xe2`."""
        if by_id:
            return f"token_id:{id_}"
        try:
            return self.bytes_of(id_).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes_of(id_))

    def _bytes_of(self, id_: int) -> bytes:
        before = self._tokenizer.decode(self._anchor, skip_special_tokens=False)
        text = self._tokenizer.decode([*self._anchor, id_], skip_special_tokens=False).removeprefix(before)
        if _REPLACEMENT in text:
            piece = str(self._tokenizer.id_to_token(id_))
            if fallback := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", piece):
                return bytes.fromhex(fallback[1])
            if set(piece) <= _BYTES.keys():
                return bytes(_BYTES[character] for character in piece)
        return text.encode()
