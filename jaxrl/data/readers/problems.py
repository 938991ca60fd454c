"""Opens `problems:N`: rows with a blank prompt, for an environment that makes its own problems."""

from jaxrl.data.readers.tables import RecordTable
from jaxrl.errors import DataError

PROBLEMS = "problems:"
DEFAULT_PROBLEMS = f"{PROBLEMS}1000"
BLANK_PROMPT = [{"role": "user", "content": ""}]


def problems_table(path: str, key: str) -> RecordTable:
    count = path.removeprefix(PROBLEMS)
    if not (count.isdecimal() and 0 < int(count) <= 10**7):
        raise DataError(f"{key} is {path!r}; it should have a count up to 10,000,000, as in {DEFAULT_PROBLEMS}.")
    return RecordTable(int(count), ["prompt"], lambda index: ({"prompt": BLANK_PROMPT}, f"{key}, problem {index + 1}"))
