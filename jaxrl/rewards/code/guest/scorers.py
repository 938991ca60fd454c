"""Calls reasoning-gym's scorers, and closes the ways in which they are known to pay a wrong answer.

The sandbox protects the machine from an answer that a scorer executes, but not the score: such code could read the
reference, or change the scorer. So these scorers are given nothing but literals and formulas.
"""

import ast
import re
import sys
from typing import Any

import reasoning_gym
import sympy

_CALL_EVAL = ("binary_matrix", "n_queens", "spiral_matrix", "string_insertion")
_ARITHMETIC = re.compile(r"[\d\s+\-*/().]+", re.ASCII)
_FUNCTIONS = "a?(?:sin|cos|tan|cot|sec|csc)h?|exp|log|ln|sqrt|Abs|pi"
_FORMULA = re.compile(rf"(?:[\d\s+\-*/^(),.]|(?:{_FUNCTIONS}|[a-zA-Z])(?![a-zA-Z]))++", re.ASCII)
# What an answer has to look like where the scorer gives it to SymPy, which executes it.
_FORMS = {
    "countdown": _ARITHMETIC,
    "puzzle24": _ARITHMETIC,
    "intermediate_integration": _FORMULA,
    "polynomial_multiplication": _FORMULA,
    "simple_integration": _FORMULA,
}
_datasets: dict[str, Any] = {}


def load(task: str, options: dict) -> None:
    key = repr((task, options))
    if key not in _datasets:
        _datasets[key] = reasoning_gym.create_dataset(task, seed=0, size=1, **options)
    if task in _CALL_EVAL:
        vars(sys.modules[type(_datasets[key]).__module__])["eval"] = ast.literal_eval


def score(task: str, options: dict, entry: dict, answer: str) -> float | None:
    """Returns None if the scorer raises, as some do on an answer that they cannot read."""
    if task in _FORMS and not _FORMS[task].fullmatch(answer):
        return 0.0
    try:
        if task == "game_of_life_halting":  # Its scorer pays any text.
            return float(answer.casefold() == entry["answer"].casefold())
        if task == "puzzle24":  # Its scorer pays any four numbers, and rounds down.
            numbers = sorted(map(int, re.findall(r"\d+", answer)))
            return float(numbers == sorted(entry["metadata"]["numbers"]) and sympy.parse_expr(answer) == 24)
        return float(_datasets[repr((task, options))].score_answer(answer, entry))
    except Exception:  # noqa: BLE001  It is counted, and scores 0.
        return None
