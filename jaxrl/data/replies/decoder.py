"""Decodes a reply's token ids through the reader of its format."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

from jaxrl.data.replies.formats import detect_format
from jaxrl.data.replies.readers import END_THINK, THINK, Reply, ReplyReader


class ReplyDecoder:
    def __init__(self, tokenizer: Any, stop_ids: Collection[int]):
        self._tokenizer = tokenizer
        self._stop_ids = stop_ids
        added = tokenizer.added_tokens_decoder
        self.format = detect_format([token.content for token in added.values()])
        self.markers: dict[int, str] = {
            id_: token.content for id_, token in added.items() if token.content in self.format.markers
        }
        special = {id_: token.content for id_, token in added.items() if token.special}
        self.hidden_ids = {id_ for id_, token in special.items() if not self.format.is_written_by_model(token)}
        """The special tokens that are no part of a reply's text."""
        self._thought_ids = self.markers.keys() | {id_ for id_, token in special.items() if token in (THINK, END_THINK)}

    def reader(self, *, is_thinking: bool = False) -> ReplyReader:
        return self.format.new_reader(is_thinking=is_thinking)

    def read(self, ids: Sequence[int], *, is_thinking: bool = False) -> Reply:
        """Reads a reply, which may end with its stop token. `is_thinking` says that its prompt opened a thought."""
        reader = self.reader(is_thinking=is_thinking)
        body = ids[:-1] if len(ids) and ids[-1] in self._stop_ids else ids
        shown = (id_ for id_ in body if id_ not in self.hidden_ids)
        for marker, run in itertools.groupby(shown, self.markers.get):
            if marker:
                reader.marker(marker)
            else:
                reader.text(self._tokenizer.decode(list(run), clean_up_tokenization_spaces=False))
        reader.finish()
        return reader.reply

    def response(self, text: str, ids: Sequence[int], *, is_thinking: bool) -> str:
        """Returns what rewards grade of a decoded completion: its text, with every tag of its thought."""
        if not self._thought_ids.isdisjoint(ids):
            return self.read(ids, is_thinking=is_thinking).response
        reader = self.reader(is_thinking=is_thinking)
        reader.text(text)
        reader.finish()
        return reader.reply.response
