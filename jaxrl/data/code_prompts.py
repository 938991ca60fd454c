"""Prompts for the rows of code data sets that keep a task's parts in several columns."""

from collections.abc import Mapping
from typing import Any

_READS_AND_PRINTS = "Read the input from stdin, and print the output."
_FORM = "Give the whole solution in one ```python block."


def code_prompt(record: Mapping[str, Any]) -> str | None:
    """Returns the task of a row of MBPP, APPS or LiveCodeBench, with the name that its tests call."""
    tests = record.get("test_list")
    if isinstance(task := record.get("text") or record.get("prompt"), str) and isinstance(tests, list) and tests:
        # One test shows the name and the arguments. With all of them, a table of their answers would pass.
        return f"{task}\nIt should pass this test:\n{tests[0]}\n{_FORM}"
    for task_column, tests_column in (("question", "input_output"), ("question_content", "public_test_cases")):
        if isinstance(task := record.get(task_column), str) and tests_column in record:
            starter = str(record.get("starter_code") or "").strip()
            frame = f"Start from this code:\n```python\n{starter}\n```" if starter else _READS_AND_PRINTS
            return f"{task}\n\n{frame}\n{_FORM}"
    return None


def with_code_prompt(record: Mapping[str, Any]) -> dict[str, Any]:
    """A `data.transform`, for rows whose own `prompt` does not name the function, as in MBPP's sanitized subset."""
    return {"prompt": code_prompt(record)}
