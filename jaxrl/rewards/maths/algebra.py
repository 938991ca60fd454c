"""Parses answers with latex2sympy and compares them with SymPy, as a worker process.

A Python signal handler cannot interrupt long arithmetic, so at the time limit the kernel ends the whole process. The
limit is on processor time, so a busy machine gives the same scores.
"""

import contextlib
import functools
import math
import re
import resource
import signal
from fractions import Fraction
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy

from jaxrl.rewards.maths.equivalence import Claim, is_right
from jaxrl.rewards.maths.quantities import as_decimal, has_finite_decimal, is_rounding
from jaxrl.rewards.workers import serve

MEMORY = 2**31
# Working these out is the task. An answer that only restates one is not right.
_TASKS = (sympy.Integral, sympy.Derivative, sympy.Sum, sympy.Product, sympy.Limit)
_UNDEFINED = (sympy.nan, sympy.zoo, sympy.AccumBounds)
_SPARE_DIGITS = 40
_FACTOR = re.compile(r"(\\(?:pi|theta|alpha|beta|lambda)|(?<![_^])[a-eh-zA-Z])(?= ?\()|\\[a-zA-Z]+")


class _ExactParser(_Latex2Sympy):
    """A parser of exact numbers. The library's own reads decimals as floats, and `4(5)` as the mixed number 9."""

    def __init__(self) -> None:
        super().__init__(is_real=True, convert_degrees=True, config=ConversionConfig(lowercase_symbols=False))

    def parse_number(self, text: str) -> sympy.Rational:
        return sympy.Rational(Fraction(text))

    def convert_postfix_list(self, arr: list[Any], i: int = 0) -> sympy.Expr:
        return sympy.Mul(*map(self.convert_postfix, arr[i:]), evaluate=False)


def decide(claim: Claim, answer: str, reference: str) -> bool:
    """Whether the answer equals the reference, or is a multiple of it, as `claim` asks."""
    try:
        answer_value = _parsed(answer)
        reference_value = _parsed(reference)
        if claim == "equal":
            return (
                _are_equal(answer_value, reference_value)
                or _rounds(answer, reference_value)
                or _rounds(reference, answer_value)
            )
        factor = sympy.simplify(answer_value / reference_value)
        if not reference_value.free_symbols:
            return False
        is_constant = bool(factor.is_number and factor.is_finite and not factor.is_zero)
        return is_constant and (claim == "multiple" or bool(factor.is_positive))
    except Exception:  # noqa: BLE001  Both libraries refuse nonsense with errors of any type, and nonsense is wrong.
        return False


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> sympy.Expr:
    # To the parser, x(x + 1) calls a function, and a capital I is the imaginary unit.
    text = _FACTOR.sub(lambda factor: f"({factor[1]})" if factor[1] else factor[0], text)
    text = re.sub(r"(\\[a-zA-Z]+)|I", lambda letter: letter[1] or r"\iota ", text)
    written = _ExactParser().parse(text)
    if not isinstance(written, sympy.Expr) or written.has(*_TASKS):
        raise ValueError("It is no finished expression.")
    value = written.replace(_is_odd_root_of_negative, lambda root: -((-root.base) ** root.exp))
    value = value.xreplace({sympy.Symbol("i", real=True): sympy.I}).doit()
    if value.has(*_UNDEFINED):
        raise ValueError("It has no value.")
    return value


def _is_odd_root_of_negative(part: sympy.Basic) -> bool:
    """Whether it is a root such as the cube root of -8, which is complex to SymPy and -2 at school."""
    is_odd_root = part.is_Pow and part.exp.is_Rational and part.exp.p == 1 and part.exp.q % 2 == 1
    return bool(is_odd_root and part.base.is_negative)


def _are_equal(answer: sympy.Expr, reference: sympy.Expr) -> bool:
    if answer == reference:
        return True
    difference = answer - reference
    if _differs_somewhere(difference):
        return False
    if sympy.expand(difference) == 0 or sympy.simplify(difference) == 0:
        return True
    return bool(difference.is_number and difference.equals(0))


def _differs_somewhere(difference: sympy.Expr) -> bool:
    """Tests the difference at one point. That refutes most wrong answers far sooner than a proof search gives up."""
    symbols = sorted(difference.free_symbols, key=str)
    point = {symbol: sympy.Rational(7 + 4 * index, 5) for index, symbol in enumerate(symbols)}
    try:
        value = difference.xreplace(point).evalf(strict=True)
    except sympy.PrecisionExhausted:
        return False
    return bool(value.is_number and value.is_finite and abs(value) > 1e-9)


def _rounds(text: str, value: sympy.Expr) -> bool:
    """Whether `text` is a fair rounding of a value that no decimal can give exactly."""
    decimal = as_decimal(text)
    if decimal is None or not (value.is_number and value.is_real):
        return False
    if value.is_Rational:
        exact = Fraction(value.p, value.q)
        return not has_finite_decimal(exact) and is_rounding(text, exact)
    digits = len(decimal.as_tuple().digits) + _SPARE_DIGITS
    approximation = value.evalf(digits)
    # A value that SymPy has left unsimplified may have a finite form after all, which shows as zeros at its end.
    terminates = str(approximation).partition("e")[0].endswith("0" * math.ceil(_SPARE_DIGITS / 2))
    return not terminates and is_rounding(text, Fraction(str(approximation)))


def _grade(parts: list[str], references: list[str], seconds: float) -> bool:
    signal.setitimer(signal.ITIMER_PROF, seconds)
    verdict = any(is_right(parts, reference, decide) for reference in references)
    signal.setitimer(signal.ITIMER_PROF, 0)
    return verdict


def main() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    # The parser builds its tables on first use, which no answer should pay for.
    if _parsed(r"\frac{x}{2} + 2(\sqrt{4})") != _parsed("4 + 0.5 x"):
        raise RuntimeError("This version of latex2sympy2_extended reads LaTeX wrongly.")
    with contextlib.suppress(ValueError):  # The limit is lower already, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    serve(_grade)


if __name__ == "__main__":
    main()
