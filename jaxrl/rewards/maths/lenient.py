"""Finds an answer that a response has not marked: always a whole expression, and never a hedged one."""

import re
from typing import NamedTuple

from jaxrl.rewards.answers import BOX, FORMS, find_parts, last_line
from jaxrl.rewards.config import AnswerForm
from jaxrl.rewards.maths.equivalence import MAX_LENGTH
from jaxrl.rewards.maths.vocabulary import FUNCTIONS, NUMERALS, QUALIFIERS, UNITS, is_unit, scale_of

_ANSWER_IS = re.compile(r"\banswer is\b:?[*\s]*", re.IGNORECASE)
# A formula, a group in braces and a command are never prose. Two dollar signs with words between them are money.
_TOKEN = re.compile(
    r"""
    (?P<formula>\$\$.+?\$\$|\\\[.+?\\\]|\\\(.+?\\\)|(?<!\\)\$(?=\S)(?:(?![ ][a-z]{2})[^$\n]|(?<=\{)[ ])+?(?<=\S)\$(?!\d)
        |\{(?:[^{}]|\{[^{}]*\})*\}|\\[a-zA-Z]+)
    |(?P<word>(?i:[ap]\.m\.)|[a-zA-Z]{2,}(?:'[a-z]+)?|(?<!\S)(?:I|[aA])(?=[ ][a-z]{2}|'))
    |(?P<stop>\n|(?<!\.)[.?;:](?=[\s*"]|$)|(?<![\d)])!|\#{2,}|<<.*?>>)
    """,
    re.DOTALL | re.VERBOSE,
)
_HAS_MATHS = re.compile(r"[\d\u00b2-\u00be\u2150-\u215eπ∞]|\\[a-zA-Z]{2}|\$.+\$|\\[(\[]")
# Between two expressions, these make one of them a piece: "2 out of 5", "3 hours and 20 minutes".
_JOINING = {"and", "to", "of", "out", "by", "times", "through", "point"}
_REACH = 3
# After a number, these say what it counts, though some of their words could qualify it.
_IDIOMS = re.compile(r"\bleft over\b|\b(?:more|fewer|less) \w+ than\b")


class _Expression(NamedTuple):
    text: str
    before: list[str]
    """The words since the last expression or stop."""
    after: list[str]
    is_joined: bool
    """Whether it goes on from the last expression."""


def guess_parts(text: str, form: AnswerForm) -> list[str]:
    """Tries `form`, the other forms, what follows "answer is", and the last expression."""
    for candidate in dict.fromkeys((form, *FORMS)):
        # Anywhere but on the last line, #### is more likely a heading.
        only_last_line = candidate == "hashes" and form != "hashes"
        parts = find_parts(last_line(text) if only_last_line else text, candidate)
        if parts:
            return parts if candidate == "box" or len(parts) > 1 else _stated(parts[0])
    if BOX.search(text):  # It is open, empty or denied.
        return []
    *before, rest = _ANSWER_IS.split(text)
    if before:
        return _stated(rest.partition("\n\n")[0] if rest.startswith(("$$", "\\[")) else rest.partition("\n")[0])
    # Only the end is read, from a break between words.
    tail = text if len(text) <= MAX_LENGTH else re.sub(r"^.*?(?:[a-zA-Z]{3} |\n|$)", "", text[-MAX_LENGTH:], count=1)
    expressions = _expressions(tail)
    return _whole(expressions, len(expressions) - 1, _REACH) if expressions else []


def _stated(text: str) -> list[str]:
    """Returns the expression with which a statement of the answer begins, or else its words."""
    if len(text) > MAX_LENGTH or not any(token["word"] for token in _TOKEN.finditer(text)):
        return [text]
    sentence = re.split(r"(?<![ap]\.m)\.\s+(?=[A-Z])", text)[0]
    expressions = _expressions(sentence)
    return _whole(expressions, 0, len(sentence)) if expressions else [sentence]


def _expressions(text: str) -> list[_Expression]:
    pieces = list[tuple[str, str]]()
    start = 0
    for token in _TOKEN.finditer(text):
        is_word = token["word"] and token[0] not in FUNCTIONS and not _is_in_formula(token)
        if is_word or token["stop"]:
            pieces += [("maths", text[start : token.start()]), ("word" if is_word else "stop", token[0])]
            start = token.end()
    pieces.append(("maths", text[start:]))

    expressions = list[_Expression]()
    words = list[str]()
    follows = False
    for kind, piece in pieces:
        if kind == "word":
            words.append(piece)
        elif kind == "stop":
            words = []
            follows = False
        elif _HAS_MATHS.search(piece):
            before = words
            words = []
            expressions.append(_Expression(piece, before, words, follows and _joins(before, piece)))
            follows = True
    return expressions


def _is_in_formula(word: re.Match[str]) -> bool:
    """Whether two letters are variables, as in `2xy + 1`."""
    around = word.string[max(word.start() - 1, 0) : word.start()] + word.string[word.end() : word.end() + 1]
    is_known = word[0].lower() in (*UNITS, "am", "pm")
    return len(word[0]) <= 3 and not is_known and bool(re.search(r"[\d^_+*/=]", around.replace("*", "")))


def _joins(words: list[str], following: str) -> bool:
    lowered = [word.lower() for word in words]
    are_units = all(word.removesuffix("s") in UNITS or scale_of(word) for word in lowered)
    is_linked = "or" in lowered or (0 < len(words) <= 2 and lowered[-1] in _JOINING)
    starts_with_operator = bool(re.match(r"\s*(?:[-*] |[+/])", following)) and "=" not in following
    return (are_units and "=" not in following and lowered[-1:] != ["in"]) or is_linked or starts_with_operator


def _whole(expressions: list[_Expression], index: int, words_before: int) -> list[str]:
    """Returns the expression at `index` with its unit; nothing if it is hedged, or a piece of something."""
    expression = expressions[index]
    after = _IDIOMS.sub("_ _", " ".join(expression.after)).split()
    nearby = [*expression.before[-words_before:], *after[:_REACH]]
    is_hedged = any(word.lower() in QUALIFIERS or word.lower().endswith("n't") for word in nearby)
    if is_hedged or any(part.is_joined for part in expressions[index : index + 2]):
        return []
    if any(word.lower() in NUMERALS or scale_of(word) for word in expression.before[-1:]):
        return []
    return [" ".join((_result(expression.text), *_unit_words(expression.after)))]


def _result(text: str) -> str:
    """Drops the punctuation around an expression, and a sum of plain numbers that leads to it."""
    text = text.strip(' \t\r,*"')
    opened = text.count("(") + text.count("[")
    closed = text.count(")") + text.count("]")
    if opened > closed:
        text = text.removesuffix("(").removeprefix("(")
    elif opened < closed:
        text = text.removesuffix(")")
    working, equals, result = text.rpartition("=")
    has_variable = re.search(r"[a-zA-Z<>]", re.sub(r"\\(?![lgn]eq?\b)[a-zA-Z]+|(?<= )x(?= [\d$])", "", working))
    return result.strip() if equals and not has_variable else text


def _unit_words(words: list[str]) -> list[str]:
    """Returns the words at the start that belong to the number: its scale, and its unit or what it counts."""
    kept: list[str] = []
    for word in words:
        lowered = word.lower()
        if lowered in ("in", "a", "an", "each", "every") or not (is_unit(word) or _changes_size(lowered)):
            break
        kept.append(word)
        if not (scale_of(lowered) or lowered.removesuffix("s") in UNITS):
            break
    return kept


def _changes_size(word: str) -> bool:
    return bool(scale_of(word) or word in NUMERALS or re.search(r"illion|^(lakh|crore|grand|[ap]\.?m\.?)s?$", word))
