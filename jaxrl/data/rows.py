"""Defines a row and a lazy sequence of rows, and checks that a prompt is well formed."""

import bisect
import dataclasses
import functools
import itertools
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, overload

import numpy as np
from jaxtyping import Int

from jaxrl.data.columns import Columns
from jaxrl.data.tool_calls import calls_in
from jaxrl.errors import DataError

# A source of up to this many rows is checked whole before a model loads.
CHECKED_ROWS = 20_000
Messages = list[dict[str, Any]]
_Item = TypeVar("_Item")
# ShareGPT's names for roles.
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "function_call": "assistant"}
_ROLES |= {"observation": "tool", "function_response": "tool"}


@dataclasses.dataclass(frozen=True)
class Row:
    """One record of a data set: a prompt, and the columns that rewards read."""

    prompt: str | Messages
    columns: dict[str, Any] | Columns
    """Everything but the prompt. Images are as they were stored, not decoded."""
    place: str
    """Where the row came from, for errors."""
    folder: Path = Path()
    """The folder that the row's relative paths start from."""
    source: str = ""
    """The row's `data_source` column, or else the name of its source."""
    system_prompt: str | None = None
    """The system message. It is kept out of `prompt`, whose form decides whether rewards get text or messages."""
    bare_prompt: str = ""
    """The prompt as it was before the input template, if it is text."""
    template_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The row's own variables for the chat template, such as `tools`."""
    is_verbatim: bool = False
    """Whether the prompt is the start of a whole text, which no chat template may wrap."""

    @property
    def own_columns(self) -> dict[str, Any]:
        """The columns without those that only other rows have, of which there may be thousands."""
        return self.columns.own if isinstance(self.columns, Columns) else self.columns

    @property
    def messages(self) -> Messages:
        """The conversation as the chat template gets it."""
        messages = as_messages(self.prompt)
        if not self.system_prompt or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self.system_prompt}, *messages]

    @property
    def logged_prompt(self) -> str | Messages:
        """The prompt without its images, whose bytes have no place in a log."""
        texts = [{"role": message["role"], "content": text_of(message)} for message in self.messages]
        return self.prompt if isinstance(self.prompt, str) else texts


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Rows(Sequence[Row]):
    """Rows that are read and checked each time they are asked for, from any thread."""

    read: Callable[[int], Row]
    order: Int[np.ndarray, "rows"]
    """What to pass to `read` for each row."""
    columns: tuple[str, ...]
    """The columns that every row has, with None where its source has no value."""

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> "Rows":
        starts = [0, *itertools.accumulate(map(len, parts))]

        def read(index: int) -> Row:
            part = bisect.bisect_right(starts, index) - 1
            return parts[part][index - starts[part]]

        return cls(read, np.arange(starts[-1]), all_columns(parts))

    def select(self, indices: Sequence[int] | np.ndarray | slice) -> "Rows":
        return dataclasses.replace(self, order=self.order[indices])

    def map(self, change: Callable[[Row], Row]) -> "Rows":
        return dataclasses.replace(self, read=lambda index: change(self.read(index)))

    def __len__(self) -> int:
        return len(self.order)

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> "Rows": ...
    def __getitem__(self, index: int | slice) -> "Row | Rows":
        if isinstance(index, slice):
            return self.select(index)
        row = self.read(int(self.order[index]))
        if row.own_columns.keys() >= self._blanks.keys():
            return row
        return dataclasses.replace(row, columns=Columns(row.own_columns, self._blanks))

    @functools.cached_property
    def _blanks(self) -> dict[str, None]:
        return dict.fromkeys(self.columns)


def all_columns(parts: Iterable[Rows]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for part in parts for name in part.columns))


def sample_evenly(rows: Sequence[_Item], most: int = CHECKED_ROWS) -> Sequence[_Item]:
    """Returns all rows or, if there are more than `most`, an even sample."""
    return rows[:: max(-(-len(rows) // most), 1)]


def as_messages(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def text_of(message: dict[str, Any]) -> str:
    """Returns what a message says, without its images."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content if part["type"] == "text")


@functools.lru_cache(maxsize=1024)
def normalise_name(name: str) -> str:
    """Returns what all spellings of a column's name share: `Ground Truth` is `ground_truth`."""
    return "_".join(name.casefold().split())


def respell(record: dict[str, Any], columns: Iterable[str], place: str) -> None:
    """Renames the keys that are another spelling of one of `columns`."""
    present = set(map(normalise_name, record))
    for column in columns:
        if column in record or normalise_name(column) not in present:
            continue
        first, *others = (name for name in record if normalise_name(name) == normalise_name(column))
        if others:
            raise DataError(f"{place} has the columns {[first, *others]}, and either could be {column!r}. Rename one.")
        record[column] = record.pop(first)


def checked_prompt(prompt: Any, place: str) -> str | Messages:
    if isinstance(prompt, str) and prompt.strip():
        return prompt
    if not (isinstance(prompt, list) and prompt):
        raise DataError(f"{place} is {reprlib.repr(prompt)}; it should be text or a list of chat messages.")
    return checked_messages(prompt, place)


def checked_messages(messages: list[Any], place: str) -> Messages:
    return [_checked_message(message, f"{place}: message {number}") for number, message in enumerate(messages, 1)]


def _checked_message(raw: Any, place: str) -> dict[str, Any]:
    message = _without_nulls(raw)
    respell(message, ("role", "content", "from", "value"), place)
    if "role" not in message and isinstance(message.get("from"), str):
        message = _from_sharegpt(message)
    role = message.get("role")
    content = message.get("content")
    has_calls = bool(calls_in(message, place))
    if not (isinstance(role, str) and (isinstance(content, str | list) or has_calls)):
        raise DataError(f"{place} is {reprlib.repr(raw)}; it should have text for 'role' and 'content'.")
    if isinstance(content, list):
        message["content"] = [_checked_part(part, place) for part in content]
    elif content is None and "content" in raw:  # Templates read it even beside tool calls.
        message["content"] = None
    return message | {"role": role.strip().lower()}


def _from_sharegpt(message: dict[str, Any]) -> dict[str, Any]:
    rest = {key: value for key, value in message.items() if key not in ("from", "value")}
    speaker = message["from"].strip().lower()
    body = {"tool_calls" if speaker == "function_call" else "content": message.get("value")}
    return {"role": _ROLES.get(speaker, speaker)} | body | rest


def _checked_part(raw: Any, place: str) -> dict[str, Any]:
    part = _without_nulls(raw)
    if not isinstance(part.get("type"), str) or (part["type"] == "text" and not isinstance(part.get("text"), str)):
        raise DataError(
            f"{place} has the part {reprlib.repr(raw)}; a part is such as {{'type': 'text', 'text': 'Hello'}} "
            "or {'type': 'image'}."
        )
    return part


def _without_nulls(raw: Any) -> dict[str, Any]:
    """Drops keys set to None: Parquet gives each dict the keys of all others, which a template takes for present."""
    return {str(key): value for key, value in raw.items() if value is not None} if isinstance(raw, dict) else {}
