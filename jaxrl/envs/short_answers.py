"""Matches a short answer to a question, such as a name or a date, against its accepted spellings."""

import re
import unicodedata
from collections.abc import Iterable

_ARTICLES = ("a", "an", "the")
# These marks carry meaning, as in -5, 3.5, 3,5, 1/2, 10:30 and C#. A thousands separator has none.
_MEANINGFUL = re.compile(r"(?<![\w.])[-.](?=\d)|(?<=\d)(?:[-./:]|,(?!\d{3}\b))(?=\d)|(?<=\w)#")
_DASH = re.compile("[\N{HYPHEN}-\N{EM DASH}\N{MINUS SIGN}]")


def matches_alias(answer: str, aliases: Iterable[str]) -> bool:
    """Whether the answer is one of the aliases. Case, punctuation, articles and extra white space do not count."""
    spellings = _spellings(answer)
    return any(spellings & _spellings(alias) for alias in aliases)


def _spellings(text: str) -> set[tuple[str, ...]]:
    """Returns the text's readings as words. Punctuation may join or part them: U.S. is US, Jean-Paul is Jean Paul."""
    text = _DASH.sub("-", unicodedata.normalize("NFKC", text).casefold())
    kept = {mark.start() for mark in _MEANINGFUL.finditer(text)}
    marks = {index for index, char in enumerate(text) if unicodedata.category(char)[0] == "P" or char in "`$"} - kept
    versions = ("".join(gap if index in marks else char for index, char in enumerate(text)) for gap in ("", " "))
    spellings = {_without_articles(version.split()) or tuple(text.split()) for version in versions}
    return spellings - {()}


def _without_articles(words: list[str]) -> tuple[str, ...]:
    """Drops articles. At the end only "the" is one: compare "Beatles, The" with "vitamin A"."""
    kept = (*(word for word in words[:-1] if word not in _ARTICLES), *words[-1:])
    return kept[:-1] if len(kept) > 1 and kept[-1] == "the" else kept
