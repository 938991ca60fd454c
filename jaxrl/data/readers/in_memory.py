"""Accepts rows that are passed from Python: a list of dicts, a data frame or a `datasets.Dataset`."""

import glob
import os
import reprlib
import sys
from collections.abc import Mapping
from typing import Any

from jaxrl.errors import DataError
from jaxrl.inline import PREFIX, InlineObject


def as_sources(value: Any, key: str) -> Any:
    """Returns the value of `data.train` or `data.eval`, with any rows in it standing in for a path."""
    if value is None or isinstance(value, str | os.PathLike):
        return value
    if is_instance(value, "datasets", "Dataset") or is_instance(value, "datasets", "DatasetDict"):
        return InlineObject.of(value, f"{PREFIX}data set>")
    if is_instance(value, "pandas", "DataFrame"):
        return _inline_rows(value.astype(object).where(value.notna(), None).to_dict("records"), key)
    # Without `path`, a mapping changes the source that a YAML file has.
    if isinstance(value, dict):
        return value | {"path": as_sources(value["path"], f"{key}.path")} if "path" in value else value
    if not isinstance(value, list | tuple):
        raise DataError(
            f"{key} is {reprlib.repr(value)}; it should be a path, a list of dicts or a datasets.Dataset. "
            "Rows are shuffled, so put those of a stream in a list."
        )
    if not value or any(isinstance(item, Mapping) and ("path" not in item or "prompt" in item) for item in value):
        return _inline_rows(value, key)
    for item in value:
        if isinstance(item, str) and " " in item and not glob.glob(os.path.expanduser(item)):  # noqa: PTH111, PTH207
            raise DataError(
                f"{key} has {reprlib.repr(item)}, which is no file. A prompt goes in a dict: {{'prompt': ...}}."
            )
    return [as_sources(source, f"{key}.{index}") for index, source in enumerate(value)]


def is_instance(value: Any, module: str, name: str) -> bool:
    """Checks for a class of `module` without importing it, which is slow, and needless if the user has not."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _inline_rows(rows: Any, key: str) -> InlineObject:
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise DataError(f"{key}, row {number} is {reprlib.repr(row)}; each row should be a dict.")
    # A copy, so that a later cell that edits the list does not change the run.
    return InlineObject.of([dict(row) for row in rows], f"{PREFIX}list>")
