"""Rewards that are rules about a completion's text."""

import itertools
import reprlib
from collections.abc import Sequence
from typing import Any

from jaxrl.data.rows import Messages, Row
from jaxrl.errors import DataError


class ExactMatch:
    """Scores 1 for the answer, ignoring case, surrounding white space and a final full stop.

    An answer may be a list, of which any one will do. A row without an answer is not scored.
    """

    def __init__(self, column: str):
        self._column = column

    def check(self, rows: Sequence[Row], *, only_reward: bool) -> None:
        unanswered = [row for row in rows if not self._accepted(row.columns.get(self._column))]
        if len(unanswered) == len(rows) or (unanswered and only_reward):
            raise DataError(
                f"{unanswered[0].place} has nothing in the column {self._column!r}, which exact_match compares with. "
                "data.answer_column sets the name."
            )
        for row in rows:
            answer = row.columns[self._column]
            if not all(isinstance(one, str | int | float) for one in self._accepted(answer)):
                raise DataError(
                    f"{row.place}, column {self._column!r}, is {reprlib.repr(answer)}; "
                    "exact_match needs text, a number or a list of those."
                )

    def __call__(self, *, completions: Sequence[str | Messages], **columns: Any) -> list[float | None]:
        answers = columns.get(self._column, [None] * len(completions))
        return [self._score(*pair) for pair in zip(completions, answers, strict=True)]

    def _score(self, completion: str | Messages, answer: Any) -> float | None:
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        accepted = {_normalise(str(one)) for one in self._accepted(answer)}
        return float(_normalise(text) in accepted) if accepted else None

    @staticmethod
    def _accepted(answer: Any) -> list[Any]:
        # Exports write a gap as null, as blank text, or as NaN, which alone differs from itself.
        answers = answer if isinstance(answer, list) else [answer]
        return [one for one in answers if one is not None and one == one and str(one).strip()]


def has_think_and_box_format(text: str) -> bool:
    r"""Whether the first `<think>...</think>` ends before the first `\boxed{...}` begins, and both are closed."""
    before, _, boxed = text.partition("\\boxed{")
    depths = itertools.accumulate((char == "{") - (char == "}") for char in boxed)
    return "</think>" in before.partition("<think>")[2] and -1 in depths


def _normalise(text: str) -> str:
    return text.strip().removesuffix(".").rstrip().casefold()
