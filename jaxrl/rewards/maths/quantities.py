"""Reads plain numbers and their units, and decides when a decimal stands for a value that it only rounds."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from jaxrl.rewards.maths.notation import WORD
from jaxrl.rewards.maths.vocabulary import NUMERALS, UNITS, is_unit, scale_of

SIGNIFICANT_DIGITS = 4
_MOST_UNIT_WORDS = 5
_DIGITS = r"\d++(?:\.\d*+)?"
_DECIMAL = re.compile(rf"([-+]?{_DIGITS})(?:[eE]([-+]?\d{{1,3}})|\\(?:times|cdot)10\^(?:(\d)|\{{(-?\d{{1,3}})\}}))?")
_FRACTION = re.compile(rf"([-+]?)(?:({_DIGITS})/({_DIGITS})|\\frac\{{(-?{_DIGITS})\}}\{{(-?{_DIGITS})\}})")
_CURRENCIES = {r"\$": "dollar", "€": "euro", "£": "pound", "¥": "yen", "₹": "rupee", "¢": "cent"}
_CURRENCY = re.compile("|".join(map(re.escape, _CURRENCIES)))
_SIGNS = {r"\%": "percent", r"^\circ": "degree", "/": "per", "^2": "^2", "^3": "^3"}
_UNIT_START = re.compile(r"(?:/ ?(?=\\text\{\w{2}))?\\text\{|\\%|\^\\circ")
_SUM = re.compile(r"[\d})] ?[-+]")
_UNIT_PART = re.compile(rf"\s*(?:{WORD}\.?|(\\%|\^\\circ|/|\^[23])|((?<=\\circ )[CF]))")
_TRIGONOMETRY = re.compile(r"\\(sin|cos|tan|cot|sec|csc)")


class Quantity(NamedTuple):
    value: str
    unit: tuple[str, ...]
    """The same for all spellings of a unit, and empty without one."""


def as_quantity(text: str) -> Quantity:
    """Takes a unit off the end, and works words of scale into the value. What is not plainly a unit stays."""
    currencies = [_CURRENCIES[sign] for sign in _CURRENCY.findall(text)]
    text = _CURRENCY.sub("", text).strip()
    start = _UNIT_START.search(text, 1)
    if start is None or (start[0] == r"^\circ" and _TRIGONOMETRY.search(text)):
        return Quantity(text, _unit(currencies))
    value = text[: start.start()].strip()
    rest = text[start.start() :]
    words = [word or _SIGNS.get(sign) or letter for word, sign, letter in _UNIT_PART.findall(rest)]
    if words and _SUM.search(value) and (scale_of(words[0]) or words[0] == "percent"):  # It scales only the last term.
        return Quantity(text, _unit(currencies))
    while words and (scale := scale_of(words[0])):
        value = rf"({value})\cdot {scale}"
        words = words[1:]
    is_whole_unit = not _UNIT_PART.sub("", rest) and len(words) <= _MOST_UNIT_WORDS and all(map(is_unit, words))
    # No unit starts with a power, or ends with "per". A last "a" is a variable.
    if not is_whole_unit or words[:1] in (["^2"], ["^3"]) or words[-1:] in (["per"], ["a"]):
        return Quantity(text, _unit(currencies))
    return Quantity(value, _unit([*currencies, *words]))


def _unit(words: list[str]) -> tuple[str, ...]:
    singular = (word if len(word) < 3 or word in UNITS else word.removesuffix("s") for word in map(str.lower, words))
    unit = " ".join(UNITS.get(word, word) for word in singular)
    unit = unit.replace("mph", "mile per hour").replace("kph", "kilometer per hour")
    unit = re.sub(r"square (\w+)", r"\1 ^2", unit)
    unit = re.sub(r"cubic (\w+)", r"\1 ^3", unit)
    return tuple(re.sub(r"\b(dollar|euro|pound|yen|rupee|cent)( \1)+", r"\1", unit).split())


def as_decimal(text: str) -> Decimal | None:
    """Reads a decimal number, and keeps its digits as they were written."""
    has_eulers_number = re.search(r" e|e[-+]? ", text)  # As in `2e - 1`.
    match = _DECIMAL.fullmatch(_compact(text))
    if has_eulers_number or not match:
        return None
    return Decimal(f"{match[1]}e{match[2] or match[3] or match[4] or 0}")


def as_number(text: str) -> Fraction | None:
    decimal = as_decimal(text)
    if decimal is not None:
        return Fraction(decimal)
    if word := re.fullmatch(WORD, text):
        return Fraction(NUMERALS[word[1].lower()]) if word[1].lower() in NUMERALS else None
    match = _FRACTION.fullmatch(_compact(text))
    if not match:
        return None
    top = Fraction(match[2] or match[4])
    bottom = Fraction(match[3] or match[5])
    return (-top if match[1] == "-" else top) / bottom if bottom else None


def has_finite_decimal(value: Fraction) -> bool:
    return pow(10, value.denominator.bit_length(), value.denominator) == 0


def is_rounding(text: str, value: Fraction) -> bool:
    """Whether `text` is a decimal with enough digits, and is what `value` rounds to."""
    decimal = as_decimal(text)
    if decimal is None:
        return False
    _, digits, exponent = decimal.as_tuple()
    assert isinstance(exponent, int)
    if len(digits) < SIGNIFICANT_DIGITS or exponent >= 0:
        return False
    return 2 * abs(Fraction(decimal) - value) < Fraction(10) ** exponent


def _compact(text: str) -> str:
    return re.sub(r"(?<![\d.]) | (?![\d.])", "", text)
