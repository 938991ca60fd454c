r"""Finds backslashes that were meant as text, as in `\boxed`, but that JSON and YAML read as control characters."""

import re
from typing import NamedTuple

_MEANINGS = {
    "a": "a bell",
    "b": "a backspace",
    "e": "an escape character",
    "f": "a form feed",
    "n": "a line break",
    "r": "a carriage return",
    "t": "a tab",
    "v": "a vertical tab",
    "L": "a line separator",
    "N": "a line break",
    "P": "a paragraph separator",
}
# Tabs, line breaks and form feeds are ordinary in text, so only LaTeX commands whose rest is no word count.
_COMMANDS = (
    r"b[A-Za-z]+|text(?=\{)|(?:frac|forall|fbox|footnotesize|nabla|notin|newline|rangle|rbrace|rceil|rfloor|rho|right"
    r"|rightarrow|text(?:bf|it|rm|sf|tt|style|color)|tfrac|therefore|theta|tilde|times|triangle)(?![A-Za-z])"
)
# These could also start a line of code or of a list, so they count only within a formula.
_SHORT_COMMANDS = r"(?:ne|neg|neq|not|nu|tan|tau|text|to|top)(?=[ _^{(\\$])"
_IN_DATA = re.compile(rf"\\(?:{_COMMANDS}|(?P<short>{_SHORT_COMMANDS}))")
_IN_SETTING = re.compile(rf"\\(?:{_COMMANDS}|(?:neq|tau)\b|[abefvLNP][A-Za-z]*|(?P<short>{_SHORT_COMMANDS}))")
_FORMULA_START = re.compile(r'(?:\$(?![\d{( ])|\\\\\()(?:(?!\\n)[^$"])*\Z')
_FORMULA_END = re.compile(r'(?:(?!\\n)[^$"])*(?:(?<! )\$(?![\w{(])|\\\\\))')
_FORMULA_LENGTH = 80


class Escape(NamedTuple):
    text: str

    def __str__(self) -> str:
        return f"{self.text}, whose {self.text[:2]} is read as {_MEANINGS[self.text[1]]}"


def escape_in_data(source: str) -> Escape | None:
    """Returns the first LaTeX command with a single backslash in JSON's source."""
    return _first(_IN_DATA, source)


def escape_in_setting(source: str) -> Escape | None:
    """Returns the first escape in a setting's source that was meant as text.

    It is stricter than `escape_in_data`: a setting has no use for control characters other than tabs and line breaks.
    """
    return _first(_IN_SETTING, source)


def _first(pattern: re.Pattern[str], source: str) -> Escape | None:
    for match in pattern.finditer(source):
        if not _is_escaped(source, match.start()) and (not match["short"] or _is_in_formula(match)):
            return Escape(match[0])
    return None


def _is_escaped(source: str, index: int) -> bool:
    first = index
    while first and source[first - 1] == "\\":
        first -= 1
    return (index - first) % 2 == 1


def _is_in_formula(match: re.Match[str]) -> bool:
    before = match.string[max(match.start() - _FORMULA_LENGTH, 0) : match.start()]
    after = match.string[match.end() : match.end() + _FORMULA_LENGTH]
    return bool(_FORMULA_START.search(before) and _FORMULA_END.match(after))
