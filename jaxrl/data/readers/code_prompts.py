"""Builds prompts for the rows of code data sets that keep a task's parts in several columns."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from jaxrl.data.rows import normalise_name
from jaxrl.errors import DataError

_READS_AND_PRINTS = "Read the input from stdin, and print the output."
_ANSWER_FORMAT = "Give the whole solution in one ```python block."
# The column of tests that marks each layout, and its other columns.
_LAYOUTS = {
    "test_list": "text code challenge_test_list test_setup_code test_imports",
    "input_output": "question starter_code",
    "public_test_cases": "question_content private_test_cases metadata starter_code",
    "entry_point": "test",
}


def code_spellings(names: Iterable[str]) -> dict[str, str]:
    """Returns a code problem's columns. In any other row, so common a name as `Question` keeps its spelling."""
    test_columns = sorted(_LAYOUTS.keys() & map(normalise_name, names))
    return {name: name for test_column in test_columns for name in (test_column, *_LAYOUTS[test_column].split())}


def code_prompt(record: Mapping[str, Any], place: str = "A row") -> str | None:
    """Returns the task of a row of MBPP, APPS or LiveCodeBench, with the name that its tests call."""
    task = record.get("text") or record.get("prompt")
    tests = _asserts(record, place) if isinstance(task, str) else []
    if tests:
        # One test shows the name and the arguments. With all of them, a table of their answers would pass.
        return f"{task}\nIt should pass this test:\n{tests[0]}\n{_ANSWER_FORMAT}"
    for task_column, tests_column in (("question", "input_output"), ("question_content", "public_test_cases")):
        task = record.get(task_column)
        if isinstance(task, str) and tests_column in record:
            starter = str(record.get("starter_code") or "").strip()
            instruction = f"Start from this code:\n```python\n{starter}\n```" if starter else _READS_AND_PRINTS
            return f"{task}\n\n{instruction}\n{_ANSWER_FORMAT}"
    return None


def _asserts(record: Mapping[str, Any], place: str) -> list[Any]:
    """Returns the tests in MBPP's `test_list`, which a CSV or TSV file holds as JSON text."""
    tests = record.get("test_list")
    try:
        tests = json.loads(tests) if isinstance(tests, str) else tests
    except (ValueError, RecursionError):
        raise DataError(
            f"{place}, column 'test_list' is text, but not a list in JSON. Save the rows as JSON Lines."
        ) from None
    return tests if isinstance(tests, list) else []


def with_code_prompt(record: Mapping[str, Any]) -> dict[str, Any]:
    """Builds the prompt as a `data.transform`, where a row's own does not name the function, as in sanitized MBPP."""
    return {"prompt": code_prompt(record)}
