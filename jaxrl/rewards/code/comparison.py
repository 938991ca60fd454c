"""Compares what a program printed or returned with what a test expects."""

import collections
import json
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

TOLERANCE = Decimal("1e-6")
# Above a billion, a float cannot be worked out to within the tolerance.
_FLOAT_NOISE = Decimal("1e-15")
_LARGEST_FLOAT = 1e308
_NUMBER = re.compile(r"[-+]?(?:\d{1,400}+(?:\.\d*+)?|\.\d++)(?:[eE][-+]?\d{1,3})?", re.ASCII)
_SEPARATOR = re.compile(r"([\s,()\[\]]+)")


def same_output(printed: str, expected: str) -> bool:
    """Compares printed text. White space at the end of a line, and of the whole, does not count."""
    lines = _lines(printed)
    expected_lines = _lines(expected)
    return len(lines) == len(expected_lines) and all(map(_same_line, lines, expected_lines))


def same_result(result: Any, expected: Any) -> bool:
    """Compares as JSON would have it: a tuple equals a list, and a key equals its text."""
    if isinstance(expected, list):
        is_sequence = isinstance(result, list | tuple | collections.deque) and len(result) == len(expected)
        return is_sequence and all(map(same_result, result, expected))
    if isinstance(expected, dict):
        if not isinstance(result, dict) or len(result) != len(expected):
            return False
        by_text = {_key_as_text(key): value for key, value in result.items()}
        return all(key in by_text and same_result(by_text[key], value) for key, value in expected.items())
    if isinstance(result, bool) != isinstance(expected, bool):
        return False
    if isinstance(result, Decimal) and not result.is_finite():  # To compare a signalling NaN would be an error.
        return False
    if isinstance(expected, float) and isinstance(result, int | float | Decimal | Fraction):
        is_in_range = -_LARGEST_FLOAT < result < _LARGEST_FLOAT
        return result == expected or (is_in_range and _is_close(Decimal(float(result)), Decimal(expected)))
    return result == expected


def _key_as_text(key: Any) -> Any:
    is_plain = key is None or (isinstance(key, int | float) and abs(key) < _LARGEST_FLOAT)
    return json.dumps(key) if is_plain else key


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().split("\n")]


def _same_line(line: str, expected: str) -> bool:
    if line == expected:
        return True
    tokens = _SEPARATOR.split(line)
    expected_tokens = _SEPARATOR.split(expected)
    return len(tokens) == len(expected_tokens) and all(map(_same_token, tokens, expected_tokens))


def _same_token(token: str, expected: str) -> bool:
    if token == expected:
        return True
    is_float = _NUMBER.fullmatch(expected) and re.search(r"\.\d|[eE][-+]", expected)
    return bool(is_float and _NUMBER.fullmatch(token)) and _is_close(Decimal(token), Decimal(expected))


def _is_close(value: Decimal, expected: Decimal) -> bool:
    return expected.is_finite() and abs(value - expected) <= max(TOLERANCE, _FLOAT_NOISE * abs(expected))
