"""Opens a task of reasoning-gym as a source of rows."""

import functools
import json
import os
import subprocess
import sys
from typing import Any

from jaxrl.data.config import Source
from jaxrl.data.readers.tables import RecordTable
from jaxrl.errors import DataError
from jaxrl.user_code import require_package

REASONING_GYM = "reasoning_gym:"
ITEM_COLUMN = "reasoning_gym_item"
_ROWS = {"train": 1000, "test": 100}


def reasoning_gym_table(source: Source, key: str, split: str) -> RecordTable:
    origin = f"{key}: {source.path}"
    require_package("reasoning_gym", "reasoning-gym", origin)
    if split not in _ROWS:
        raise DataError(f"{origin} has no split {split!r}, only train, test. {key}.split sets it.")
    if fixed := source.options.keys() & {"seed", "size"}:
        raise DataError(f"{key}.options.{min(fixed)} cannot apply: {key}.split and {key}.max_rows choose the items.")
    request = [source.path.removeprefix(REASONING_GYM), source.options, split, source.max_rows or _ROWS[split]]
    try:
        items = _generated(json.dumps(request))
    except DataError as error:
        raise DataError(f"{origin} {error}") from None
    records = [{"prompt": question, "answer": answer, ITEM_COLUMN: item} for question, answer, item in items]
    return RecordTable(len(records), list(records[0]), lambda index: (records[index], f"{origin}, row {index + 1}"))


@functools.lru_cache(maxsize=8)
def _generated(request: str) -> list[Any]:
    """Generates in another process: some tasks iterate over sets, and would differ between hosts and after a resume."""
    process = subprocess.run(
        [sys.executable, "-P", "-m", "jaxrl.data.readers.reasoning_gym_items", request],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "0"},
        check=False,
    )
    if process.returncode:
        reason = process.stderr.strip().rpartition("\n")[2]
        raise DataError(f"cannot be generated: {reason}")
    return json.loads(process.stdout)
