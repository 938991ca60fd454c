"""Restores the `<think>` and `</think>` tags that decoding a completion leaves out."""

import itertools
from collections.abc import Sequence

from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Row
from jaxrl.data.vision.media import without_media
from jaxrl.rewards.answers import END_THINK, THINK

# Mistral's reasoning models have tokens of their own, which rewards read as the usual tags.
_TAGS = {THINK: THINK, END_THINK: END_THINK, "[THINK]": THINK, "[/THINK]": END_THINK}


class ThinkTagRestorer:
    """Puts back the tag that the prompt ended with, and those that the tokenizer hides as special tokens."""

    def __init__(self, encoder: PromptEncoder | None):
        self._encoder = encoder
        special = encoder.special_tokens if encoder else {}
        self._hidden = {special[token]: tag for token, tag in _TAGS.items() if token in special}

    def __call__(self, rows: Sequence[Row], texts: Sequence[str], ids: Sequence[list[int]]) -> list[str]:
        distinct_rows = {id(row): row for row in rows}
        openings = {identity: THINK if self._opens_thought(row) else "" for identity, row in distinct_rows.items()}
        tagged_texts = map(self._with_hidden_tags, texts, ids)
        return [openings[id(row)] + text for row, text in zip(rows, tagged_texts, strict=True)]

    def _opens_thought(self, row: Row) -> bool:
        encoder = self._encoder
        row = without_media(row)
        prompt = row.prompt
        if encoder and encoder.is_templated:
            prompt = encoder.for_row(row).render(row.messages, row.place)
        return isinstance(prompt, str) and prompt.rstrip().endswith(THINK)

    def _with_hidden_tags(self, text: str, ids: list[int]) -> str:
        if not self._encoder or self._hidden.keys().isdisjoint(ids):
            return text
        runs = itertools.groupby(ids, self._hidden.get)
        return "".join(tag or self._encoder.decode([list(run)])[0] for tag, run in runs)
