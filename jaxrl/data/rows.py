"""Rows of a JSON Lines file, checked before anything is compiled."""

import dataclasses
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic_core

from jaxrl.data.config import DataConfig
from jaxrl.errors import DataError

MAX_LINE_LENGTH = 16_000_000
Messages = list[dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Row:
    prompt: str | Messages
    columns: dict[str, Any]
    """Everything but the prompt."""
    place: str
    """Where the row came from, for errors."""


def read_rows(file: str, key: str, config: DataConfig, column_key: str = "data.prompt_column") -> list[Row]:
    """Reads the file that the config key `key` names. Every row has every column, None where the file has none."""
    try:
        rows = [_to_row(record, place, config, column_key) for record, place in _records(file, key)]
    except OSError as error:
        raise DataError(f"{key}: cannot read {file}: {error.strerror}.") from None
    if not rows:
        raise DataError(f"{key}: {file} has no rows.")
    absent = dict.fromkeys(name for row in rows for name in row.columns)
    return [dataclasses.replace(row, columns=absent | row.columns) for row in rows]


def _records(file: str, key: str) -> Iterator[tuple[Any, str]]:
    # Bytes that are not UTF-8 are carried along, so that the JSON parser refuses them on their own line.
    with Path(file).expanduser().open(encoding="utf-8-sig", errors="surrogateescape") as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_LENGTH + 1), ""), 1):
            place = f"{key}: {file}, line {number}"
            if len(line) > MAX_LINE_LENGTH:
                raise DataError(f"{place} is longer than the limit of {MAX_LINE_LENGTH:,} characters.")
            if line.strip():
                try:
                    yield pydantic_core.from_json(line.strip().encode(errors="surrogateescape")), place
                except ValueError as error:
                    reason = str(error).replace("line 1 ", "")
                    raise DataError(
                        f"{place} is not valid JSON ({reason}). The file should be UTF-8, with one JSON object a line."
                    ) from None


def _to_row(record: Any, place: str, config: DataConfig, column_key: str) -> Row:
    if not isinstance(record, dict):
        raise DataError(f"{place} is {reprlib.repr(record)}; each line should be one JSON object.")
    for column in (config.prompt_column, config.answer_column, "completion"):
        _respell(record, column, place)
    if config.prompt_column not in record:
        raise DataError(
            f"{place} has no column {config.prompt_column!r}, only {reprlib.repr(list(record))}. "
            f"{column_key} sets the name."
        )
    prompt = record.pop(config.prompt_column)
    return Row(checked_prompt(prompt, f"{place}, column {config.prompt_column!r}"), record, place)


def _respell(record: dict[str, Any], column: str, place: str) -> None:
    """Renames a key that differs from `column` only in letter case or surrounding space."""
    if column in record:
        return
    spellings = [name for name in record if name.strip().casefold() == column.casefold()]
    if len(spellings) > 1:
        raise DataError(f"{place} has the columns {spellings}, and either could be {column!r}. Rename one.")
    if spellings:
        record[column] = record.pop(spellings[0])


def checked_prompt(prompt: Any, place: str) -> str | Messages:
    if isinstance(prompt, str) and prompt.strip():
        return prompt
    if not (isinstance(prompt, list) and prompt):
        raise DataError(f"{place} is {reprlib.repr(prompt)}; it should be text or a list of chat messages.")
    return checked_messages(prompt, place)


def checked_messages(messages: list[Any], place: str) -> Messages:
    for number, message in enumerate(messages, 1):
        if isinstance(message, dict):
            _respell(message, "role", place)
            _respell(message, "content", place)
        if not _is_message(message):
            raise DataError(
                f"{place}: message {number} is {reprlib.repr(message)}; it should have text for 'role' and 'content'."
            )
        message["role"] = message["role"].strip().lower()
    return messages


def _is_message(message: Any) -> bool:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        return False
    return isinstance(message.get("content"), str) or bool(message.get("tool_calls"))
