"""Adds a row's hint to its prompt, for a teacher that knows more than its student."""

import dataclasses
import re
import reprlib

from jaxrl.data.readers.column_mapping import copied, with_last_text
from jaxrl.data.rows import Row, normalise_name
from jaxrl.errors import DataError


def with_hint(row: Row, column: str, template: str) -> Row:
    """Returns the row with its last text from the user, and the hint in `column`, put into the template."""
    hints = (value for name, value in row.own_columns.items() if normalise_name(name) == normalise_name(column))
    hint = row.columns.get(column, next(hints, None))
    if not (type(hint) in (str, int, float) and hint == hint and str(hint).strip()):  # NaN differs from itself.
        raise DataError(
            f"{row.place}, column {column!r}, is {reprlib.repr(hint)}; it should be text for the teacher to read, "
            "such as a solution. teacher.hint_column sets the name."
        )

    def fill(prompt: str) -> str:
        # In one pass, since either text may hold the other's placeholder.
        return re.sub(r"\{(prompt|hint)\}", lambda match: prompt if match[1] == "prompt" else str(hint), template)

    prompt = with_last_text(copied(row.prompt, row.place), fill, row.place, "teacher.hint_template")
    return dataclasses.replace(row, prompt=prompt)
