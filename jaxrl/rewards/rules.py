"""Scores a response's text by rules: an exact match, a regular expression, or its format."""

import reprlib
from typing import Any

import regex

from jaxrl.data.replies.readers import END_THINK, THINK, after_thought
from jaxrl.data.rows import Row
from jaxrl.errors import ConfigError, DataError, RewardError
from jaxrl.rewards.answers import BOX, closing_brace, final_answer, find_answer, in_form, is_empty
from jaxrl.rewards.config import AnswerForm, RewardConfig
from jaxrl.rewards.reward import Reward, RewardBatch, RewardInput

SECONDS = 5.0


class Rule(Reward):
    """The base of rewards that need only a response's text and the row's reference answers."""

    def __init__(self, config: RewardConfig, key: str, answer_column: str):
        super().__init__(config, key)
        self._answer_column = answer_column

    @property
    def form(self) -> AnswerForm | None:
        return self.config.answer_form

    def references(self, row: Row) -> list[str]:
        """Returns the answers of which any one will do."""
        value = row.columns.get(self._answer_column)
        answers = [answer for answer in (value if isinstance(value, list) else [value]) if not is_blank(answer)]
        if not all(isinstance(answer, str | int | float) for answer in answers):
            raise DataError(
                f"{row.place}, column {self._answer_column!r}, is {reprlib.repr(value)}; "
                f"{self.title} needs text, a number or a list of those."
            )
        return list(map(str, answers))

    def ideal_response(self, row: Row) -> str | None:
        """Returns the row's reference as a model would give it: in the answer's form."""
        value = row.columns.get(self._answer_column)
        first = next(iter(value), None) if isinstance(value, list) else value
        if is_blank(first) or not isinstance(first, str | int | float):
            return None
        reference = str(first)
        if self.form is None or find_answer(reference, self.form):
            return reference
        return in_form(final_answer(reference), self.form)

    def score(self, batch: RewardBatch) -> list[float | None]:
        return list(map(self._score, batch.episodes))

    def _score(self, episode: RewardInput) -> float | None:
        raise NotImplementedError

    def _matches(self, answer: str | None, row: Row, *, is_extracted: bool) -> float | None:
        references = self.references(row)
        if not references:
            return None
        if is_extracted:
            references += [final_answer(reference) for reference in references]
        accepted = {_normalise(reference) for reference in references}
        return float(answer is not None and _normalise(answer) in accepted)


class ExactMatch(Rule):
    """Scores 1 for the answer, ignoring case, surrounding white space and a final full stop."""

    def check(self, row: Row) -> bool:
        return bool(self.references(row))

    def _score(self, episode: RewardInput) -> float | None:
        text = after_thought(episode.response)
        answer = find_answer(text, self.form) if text and self.form else text
        return self._matches(answer, episode.row, is_extracted=self.form is not None)


class Regex(Rule):
    """Scores 1 if the pattern is found. With a group called `answer`, that of the last match has to be the answer."""

    def __init__(self, config: RewardConfig, key: str, answer_column: str):
        super().__init__(config, key, answer_column)
        self._pattern = Pattern(str(config.pattern), key, config.timeout or SECONDS)
        self._compares = "answer" in self._pattern.names
        self._reads_thought = "think>" in str(config.pattern)

    def check(self, row: Row) -> bool:
        return not self._compares or bool(self.references(row))

    def _score(self, episode: RewardInput) -> float | None:
        text = episode.response if self._reads_thought else after_thought(episode.response)
        match = None if text is None else self._pattern.last_match(text)
        if self._compares:
            return self._matches(match and match["answer"], episode.row, is_extracted=True)
        return float(match is not None)


class Format(Rule):
    """Scores 1 for a closed thought, and then an answer in its form."""

    @property
    def form(self) -> AnswerForm:
        return self.config.answer_form or "box"

    def ideal_response(self, row: Row) -> str | None:
        reference = super().ideal_response(row)
        return reference if reference is None or END_THINK in reference else THINK + END_THINK + reference

    def _score(self, episode: RewardInput) -> float:
        rest = after_thought(episode.response)
        if rest is None:
            return 0.0
        if self.form == "box":
            return float(has_think_and_box_format(episode.response))
        return float(END_THINK in episode.response.partition(THINK)[2] and find_answer(rest, self.form) is not None)


class Pattern:
    """A user's regular expression. One that backtracks without end on a model's text stops the run."""

    def __init__(self, pattern: str, key: str, seconds: float):
        try:
            self._compiled = regex.compile(pattern)
        except regex.error as error:
            raise ConfigError(f"{key}.pattern is no regular expression: {error}.") from None
        self._key = key
        self._seconds = seconds
        self.names = set(self._compiled.groupindex)

    def last_match(self, text: str) -> regex.Match[str] | None:
        try:
            matches = list(self._compiled.finditer(text, timeout=self._seconds))
        except TimeoutError:
            raise RewardError(
                f"{self._key}.pattern took more than {self._seconds:g} s on {reprlib.repr(text)}. "
                "Avoid a repetition within a repetition, such as (.+)*."
            ) from None
        return matches[-1] if matches else None


def has_think_and_box_format(text: str) -> bool:
    r"""Whether the first `<think>...</think>` ends before the first box begins, which is closed and not empty."""
    before, *boxed = BOX.split(text, maxsplit=1)
    end = closing_brace(boxed[0]) if boxed else -1
    return END_THINK in before.partition(THINK)[2] and end >= 0 and not is_empty(boxed[0][:end])


def is_blank(value: Any) -> bool:
    # Exports write a gap as null, as blank text, or as NaN, which alone differs from itself.
    return value is None or (isinstance(value, float) and value != value) or not str(value).strip()


def _normalise(text: str) -> str:
    return text.strip().removesuffix(".").rstrip().casefold()
