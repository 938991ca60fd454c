"""Restores the `<think>` and `</think>` tags that decoding a completion leaves out."""

from collections.abc import Sequence

from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.replies.formats import ReplyFormat
from jaxrl.data.replies.readers import THINK
from jaxrl.data.rows import Row
from jaxrl.data.vision.media import without_media
from jaxrl.envs.agent_loop import EpisodeResult


class ThinkTagRestorer:
    """Puts back the tag that the prompt ended with, and those that the tokenizer hides as special tokens."""

    def __init__(self, encoder: PromptEncoder | None):
        self._encoder = encoder

    def __call__(
        self,
        rows: Sequence[Row],
        texts: Sequence[str],
        ids: Sequence[list[int]],
        episode_results: Sequence[EpisodeResult] | None = None,
    ) -> list[str]:
        """The texts and ids of episodes are those of their last turns, whose prompts are not the rows'."""
        if episode_results is None:
            distinct_rows = {id(row): row for row in rows}
            by_row = {identity: self._opens_thought(row) for identity, row in distinct_rows.items()}
            is_thinking = [by_row[id(row)] for row in rows]
        else:
            is_thinking = [result.last_prompt_opens_thought for result in episode_results]
        return [self._response(*completion) for completion in zip(texts, ids, is_thinking, strict=True)]

    def _opens_thought(self, row: Row) -> bool:
        encoder = self._encoder
        row = without_media(row)
        prompt = row.prompt
        if encoder and encoder.is_templated:
            prompt = encoder.for_row(row).render(row.messages, row.place)
        reply_format = encoder.replies.format if encoder else ReplyFormat()
        return isinstance(prompt, str) and reply_format.opens_thought(prompt)

    def _response(self, text: str, ids: list[int], is_thinking: bool) -> str:
        if self._encoder:
            return self._encoder.replies.response(text, ids, is_thinking=is_thinking)
        return THINK + text if is_thinking else text
