"""Takes a normalised answer apart: into a list's members, a relation's sides, or a tuple's elements."""

import math
import re
from typing import NamedTuple

from jaxrl.rewards.maths.notation import WORD, squeezed

_END = r"(?![a-zA-Z])"
_BRACKET = rf"(?P<open>[(\[{{]|\\langle|\\begin{_END})|(?P<close>[)\]}}]|\\rangle|\\end{_END})"
_JOINT = rf"(?i:,? ?\\text\{{(?:and|or)\}})|[,;]|\\cup{_END}"
_RELATION = rf"[=<>]|\\(?:le|ge|ne|approx|in){_END}"
_VARIABLE = rf"(?:[a-zA-Z]|\\(?:alpha|beta|gamma|delta|theta|lambda|mu|sigma|phi|omega){_END})(?:_\w|_\{{[^{{}}]+\}})?"
_NAME = re.compile(
    rf"{_VARIABLE}(?:\^\{{-1\}}|')?(?:\([\w, ]+\))?"  # x, or f(x)
    rf"|\\vec ?\{{? ?{_VARIABLE} ?\}}?"
    rf"|\({_VARIABLE}(?:, ?{_VARIABLE})+\)"
    rf"|(?:m ?)?(?:\\angle ?)?[A-Z]{{1,3}}"
    rf"|(?:{WORD} ?)+"
)
_MIRRORED = {">": "<", r"\ge": r"\le"}
_MATRIX = re.compile(r"\\begin\{([pb]?matrix)\}(.*)\\end\{\1\}")
_CLOCK = re.compile(r"(?:[01]?\d|2[0-4])(?::[0-5]\d){1,2}")
_LETTER = r"(?:[A-J]|\\text\{[A-J]\})"
_CHOICE = re.compile(rf"(?:\( ?({_LETTER}) ?\)|({_LETTER})[).:](?= ))[.:]? ?(.*)")
_LONE_CHOICE = re.compile(r"(?i)\( ?([a-j]|\\text\{[a-j]\}) ?\)|(\\text\{[a-j]\})\)?|([a-j])\)")
# After a choice's letter, these start an operation or name another choice.
_NO_CAPTION = re.compile(
    rf"^[-+*/^_=<>,;(]\W|^[+*/^_=<>(]|(?<![\w\\]){_LETTER}+(?!\w)|(?i:\{{(or|not|wrong|incorrect)\}})"
)


class Members(NamedTuple):
    """Several answers, in any order: a list, a set, a union, or the two values of a plus or minus."""

    parts: list[str]
    joints: set[str]
    """Those of "and" and "or" that stood between them."""


class Relation(NamedTuple):
    sides: list[str]
    operators: list[str]
    """The operators between the sides, turned to point left: `a > b` is read as `b < a`."""

    @property
    def is_equation(self) -> bool:
        return set(self.operators) == {"="}

    @property
    def name(self) -> str:
        """What an equation gives a value to, as in `x = 2`; empty if it does not."""
        return squeezed(self.sides[0]) if self.is_equation and _NAME.fullmatch(self.sides[0]) else ""

    @property
    def values(self) -> list[str]:
        return self.sides[1:] if self.name else self.sides


class Elements(NamedTuple):
    """A tuple, an interval, a matrix or a ratio."""

    shape: object
    parts: list[str]


class Choice(NamedTuple):
    letter: str
    caption: str


def split(text: str, separator: str) -> tuple[list[str], list[str]]:
    """Returns the pieces between the separators that no bracket holds, and those separators."""
    pieces = []
    separators = []
    depth = 0
    start = 0
    for mark in re.finditer(rf"(?P<separator>{separator})|{_BRACKET}", text):
        if mark["open"]:
            depth += 1
        elif mark["close"]:
            depth -= 1
        if mark["separator"] and depth == 0:
            pieces.append(text[start : mark.start()].strip())
            separators.append(mark[0])
            start = mark.end()
    return [*pieces, text[start:].strip()], separators


def as_members(text: str) -> Members | None:
    prefix = ""
    sides, operators = split(text, _RELATION)
    if operators in (["="], [r"\in"]) and _NAME.fullmatch(sides[0]):
        prefix = f"{sides[0]} = "
        text = sides[1]
    is_set = text.startswith(r"\{") and text.endswith(r"\}") and _is_one_bracket(text[1:])
    if is_set:
        text = re.sub(rf"^ ?{_VARIABLE} ?(?:\\in ?\\mathbb\{{R\}} ?)?(?:\||:|\\mid)", "", text[2:-2])
    pieces, separators = split(text, _JOINT)
    parts = [prefix + part for piece in pieces for part in _both_signs(piece)]
    joints = {"or" if re.search("(?i)or|cup", joint) else "and" for joint in separators if joint not in ",;"}
    return Members(parts, joints) if is_set or len(parts) > 1 else None


def as_relation(text: str) -> Relation | None:
    sides, operators = split(text, _RELATION)
    if not operators:
        return None
    if all(operator in _MIRRORED for operator in operators):
        return Relation(sides[::-1], [_MIRRORED[operator] for operator in reversed(operators)])
    return Relation(sides, ["=" if operator in (r"\approx", r"\in") else operator for operator in operators])


def as_interval(relation: Relation) -> Relation:
    """Turns bounds on a variable into the equation `x = (a, b]`. Any other relation is returned as it is."""
    sides, operators = relation
    if not set(operators) <= {"<", r"\le"}:
        return relation
    is_variable = [bool(re.fullmatch(_VARIABLE, side)) for side in sides]
    if is_variable == [True, False]:
        sides = [r"-\infty", *sides]
        operators = ["<", *operators]
    elif is_variable == [False, True]:
        sides = [*sides, r"\infty"]
        operators = [*operators, "<"]
    elif len(sides) != 3 or not is_variable[1]:
        return relation
    opening = "(" if operators[0] == "<" else "["
    closing = ")" if operators[1] == "<" else "]"
    return Relation([sides[1], f"{opening}{sides[0]}, {sides[2]}{closing}"], ["="])


def as_elements(text: str) -> Elements | None:
    matrix = _MATRIX.fullmatch(text)
    if matrix and "\\begin" not in matrix[2]:
        rows = [row.split("&") for row in matrix[2].split("\\\\") if row.strip()]
        return Elements(list(map(len, rows)), [cell.strip() for row in rows for cell in row])
    bracketed = re.fullmatch(r"([(\[]|\\langle)(.*)([)\]]|\\rangle)", text)
    if bracketed and _is_one_bracket(text):
        parts = split(bracketed[2], "[,;]")[0]
        return Elements((bracketed[1], len(parts), bracketed[3]), parts) if len(parts) > 1 else None
    *terms, last = split(text, ":")[0]
    if len(terms) > 1 and not _CLOCK.fullmatch(text):
        return Elements(len(terms), [rf"\frac{{{term}}}{{{last}}}" for term in terms])
    return None


def as_quotient(text: str) -> str:
    """Rewrites a ratio of two terms. One that could be a time of day counts only in lowest terms."""
    terms = split(text, ":")[0]
    if len(terms) != 2:
        return text
    if _CLOCK.fullmatch(":".join(terms)) and (terms[1].startswith("0") or math.gcd(*map(int, terms)) > 1):
        return text
    return rf"\frac{{{terms[0]}}}{{{terms[1]}}}"


def as_choice(text: str) -> Choice | None:
    """Reads an option that is marked as one, such as `(b)` or `(C) 48`."""
    text = re.sub(r"(?i)^\\text\{(?:option|choice)\} ?", "", text)
    if lone := _LONE_CHOICE.fullmatch(text):
        return Choice(squeezed(lone[1] or lone[2] or lone[3]).upper(), "")
    choice = _CHOICE.fullmatch(text)
    if choice and not _NO_CAPTION.search(choice[3]):
        return Choice(squeezed(choice[1] or choice[2]), choice[3])
    return None


def _both_signs(text: str) -> list[str]:
    """Expands one plus-or-minus sign into both values. With two, it is not known whether they go together."""
    pieces = re.split(rf"\\(?:pm|mp){_END}", text)
    return [sign.join(pieces).strip() for sign in "+-"] if len(pieces) == 2 else [text]


def _is_one_bracket(text: str) -> bool:
    """Whether the bracket at the start is the one that closes at the end."""
    depth = 0
    for mark in re.finditer(_BRACKET, text):
        depth += 1 if mark["open"] else -1
        if depth == 0:
            return mark.end() == len(text)
    return False
