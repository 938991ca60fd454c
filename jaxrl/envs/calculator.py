"""Provides the calculator tool. It walks the expression's syntax tree and runs none of it as Python."""

import ast
import decimal
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

# With these limits, no expression takes more than milliseconds.
_MAX_CHARACTERS = 500
_MAX_BITS = 4096
_SHOWN = decimal.Context(prec=12)
_SPELLINGS = str.maketrans({"^": "**", "\u00d7": "*", "\u00f7": "/", "\u2212": "-", "\n": " "})


def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers with + - * / // % ** and brackets, sqrt and abs, such as (2 + 3.5) * 4.
    """
    if len(expression) > _MAX_CHARACTERS:
        raise ValueError(f"the expression is longer than {_MAX_CHARACTERS} characters")
    try:
        value = _value(ast.parse(expression.translate(_SPELLINGS).strip(), mode="eval").body)
    except (SyntaxError, RecursionError):
        raise ValueError("this is not an arithmetic expression") from None
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    except OverflowError:
        raise ValueError("a number is too large") from None
    if value.denominator == 1:
        return str(value)
    return f"{_SHOWN.divide(value.numerator, value.denominator).normalize():f}"


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            result: Any = number
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_value(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            result = _OPERATORS[type(op)](_value(left), _value(right))
        case ast.Call(ast.Name("sqrt"), [argument], []):
            result = _power(_value(argument), Fraction(1, 2))
        case ast.Call(ast.Name("abs"), [argument], []):
            result = abs(_value(argument))
        case _:
            raise ValueError(f"{ast.unparse(node)} is not allowed; use numbers, + - * / // % **, sqrt and abs")
    # By way of its text, 0.1 is one tenth exactly.
    value = Fraction(repr(result) if isinstance(result, float) and math.isfinite(result) else result)
    if _bits(value) > _MAX_BITS:
        raise OverflowError
    return value


def _power(base: Fraction, exponent: Fraction) -> Fraction | float:
    if exponent.denominator == 1 and _bits(base) * abs(exponent) <= _MAX_BITS:
        return base**exponent
    if base < 0 and exponent.denominator != 1:
        raise ValueError("the result is not a real number")
    return math.pow(base, exponent)


def _bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
}
