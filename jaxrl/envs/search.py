"""Provides the `search` environment: question answering with search over a local corpus."""

import functools
import re
from collections.abc import Callable
from typing import Any

import pydantic

from jaxrl.data.config import DataConfig
from jaxrl.data.readers.sources import read_rows
from jaxrl.data.replies.readers import after_thought
from jaxrl.data.rows import Messages, Row, as_messages, normalise_name
from jaxrl.envs.bm25 import BM25Index
from jaxrl.envs.short_answers import matches_alias
from jaxrl.errors import DataError
from jaxrl.settings import BaseConfig

_RULES = (
    "To look something up, write <search>a few words</search>, and you will be shown passages. "
    "When you know the answer, write <answer>the answer</answer>."
)
_ACTION = re.compile(r"<(search|answer)>((?:(?!<\1>).)*?)</\1>", re.DOTALL)


class SearchOptions(BaseConfig):
    corpus: str = pydantic.Field(min_length=1)
    """A file, glob, folder or Hub id with a passage in each row."""
    column: str = pydantic.Field(default="text", min_length=1)
    """The column that holds it."""
    passages: pydantic.PositiveInt = 3
    """How many a search returns."""
    wrong_answer_score: float = 0.0
    """The score of an answer that has its tags, but is wrong."""

    def maker(self) -> Callable[[], "Search"]:
        """Reads and indexes the corpus, once for all episodes."""
        config = DataConfig(prompt_column=self.column)
        rows = read_rows(self.corpus, "environment.options.corpus", config, "environment.options.column")
        texts = [_passage(row) for row in rows]
        return functools.partial(Search, self, texts, BM25Index(texts))


class Search:
    def __init__(self, options: SearchOptions, texts: list[str], index: BM25Index):
        self._options = options
        self._texts = texts
        self._index = index
        self._score = 0.0
        self.metrics = {"searches": 0, "malformed": 0}

    def reset(self, prompt: str | Messages, answer: Any) -> Messages:
        if isinstance(answer, dict):  # As TriviaQA and Search-R1 have it.
            answer = answer.get("aliases") or answer.get("target")
        answers = answer if isinstance(answer, list) else [answer]
        self._aliases = [str(alias) for alias in answers if alias is not None and str(alias).strip()]
        if not self._aliases:
            raise ValueError("the row has no answer; it should be a text, or a list of aliases")
        *earlier, last = as_messages(prompt)
        rules = f"Answer the question. {_RULES}\n\nQuestion: "
        question = last["content"]
        content = rules + question if isinstance(question, str) else [{"type": "text", "text": rules}, *question]
        return [*earlier, last | {"content": content}]

    def step(self, action: str) -> tuple[str, bool]:
        # Only the first tag counts: whatever follows a search was written without its results.
        tags = _ACTION.findall(after_thought(action) or "")
        if not tags:
            self.metrics["malformed"] += 1
            return f"That was neither a search nor an answer. {_RULES}", False
        first_kind, first_text = tags[0]
        if first_kind == "answer":
            # A list of guesses is no answer.
            is_right = all(matches_alias(text, self._aliases) for kind, text in tags if kind == "answer")
            self._score = 1.0 if is_right else self._options.wrong_answer_score
            return "", True
        self.metrics["searches"] += 1
        hits = self._index.best(first_text, self._options.passages)
        lines = [f"[{rank}] {self._texts[index]}" for rank, index in enumerate(hits, 1)]
        return "\n".join(lines) or "Nothing found.", False

    def score(self) -> float:
        return self._score


def _passage(row: Row) -> str:
    if not isinstance(row.prompt, str):
        raise DataError(f"{row.place} holds chat messages; a passage should be text.")
    titles = (value for name, value in row.own_columns.items() if normalise_name(name) == "title" and value)
    title = str(next(titles, "")).strip()
    return f"{title}: {row.prompt.strip()}" if title else row.prompt.strip()
