"""The worker process in which math-verify compares answers: a JSON request a line, and a JSON verdict for each.

math-verify's own time limit is a Python signal handler, which cannot interrupt long arithmetic. Here the kernel ends
the whole process instead. The limit is on processor time, so a busy machine gives the same scores.
"""

import contextlib
import dataclasses
import json
import logging
import resource
import signal
import sys
from fractions import Fraction
from typing import Any

import math_verify
import sympy

from jaxrl.rewards.equivalence import are_close, are_equivalent

MEMORY = 2**31
# Units are gone already. math-verify's list of them would take the t out of 2t.
_WITHOUT_UNITS = dataclasses.replace(math_verify.LatexExtractionConfig().normalization_config, units=False)
_LATEX = math_verify.LatexExtractionConfig(boxed_match_priority=0, normalization_config=_WITHOUT_UNITS)


def are_equal(answer: str, reference: str) -> bool:
    ours, theirs = _parsed(answer), _parsed(reference)
    # math-verify rounds to six decimals, which makes all small numbers equal.
    if (number := _as_fraction(ours)) is not None and (their_number := _as_fraction(theirs)) is not None:
        return are_close(number, their_number)
    # Of an equation, math-verify reads only the last side.
    return math_verify.verify(theirs, ours, timeout_seconds=None) and (_is_false(theirs) or not _is_false(ours))


def _is_false(parsed: list[Any]) -> bool:
    """Whether it equates two numbers that differ, as `17 = 18` does."""
    equations = parsed[0].atoms(sympy.Equality) if parsed and isinstance(parsed[0], sympy.Basic) else ()
    sides = ((_as_fraction([it.lhs]), _as_fraction([it.rhs])) for it in equations)
    return any(left is not None and right is not None and not are_close(left, right) for left, right in sides)


def _parsed(text: str) -> list[Any]:
    return math_verify.parse(f"\\boxed{{{text}}}", [_LATEX], "no_fallback", "first_match", parsing_timeout=None)


def _as_fraction(parsed: list[Any]) -> Fraction | None:
    if not (parsed and isinstance(parsed[0], sympy.Expr) and parsed[0].is_number):
        return None
    # A percentage may stand for either of two numbers, which math-verify knows.
    if parsed[0].has(sympy.UnevaluatedExpr):
        return None
    try:
        value = parsed[0].doit()
    except Exception:  # noqa: BLE001  SymPy refuses nonsense with errors of any type, and nonsense is no number.
        return None
    return Fraction(*sympy.Rational(value).as_numer_denom()) if value.is_Rational or value.is_Float else None


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    # The parser builds its tables on first use, which no answer should pay for.
    if not are_equal(r"\frac{x}{2} + \sqrt{4}", "2 + 0.5 x"):
        raise RuntimeError("math-verify cannot parse LaTeX. Check the version of antlr4-python3-runtime.")
    with contextlib.suppress(ValueError):  # The limit is lower already, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    for line in sys.stdin:
        answer, references, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            verdict = any(are_equivalent(answer, reference, are_equal) for reference in references)
        except (MemoryError, OverflowError, RecursionError):
            verdict = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(bool(verdict)), file=replies, flush=True)


if __name__ == "__main__":
    main()
