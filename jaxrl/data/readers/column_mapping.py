"""From a record, laid out as its source has it, to a prompt and the columns that rewards read."""

import dataclasses
import functools
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxrl.data.config import PLACEHOLDER
from jaxrl.data.readers.code_prompts import code_prompt, code_spellings
from jaxrl.data.readers.files import MAX_LINE_LENGTH
from jaxrl.data.rows import Messages, Row, checked_messages, checked_prompt, normalise_name, respell, text_of
from jaxrl.data.tool_calls import Struct, object_in, tools_in
from jaxrl.errors import DataError
from jaxrl.user_code import describe_exception

MAX_DEPTH = 200
# Where verl and LightRFT keep the reference.
USUAL_ANSWERS = ("reward_model.ground_truth", "ground_truth")
_KNOWN = ("completion", "data_source", "image", "images", "video", "videos")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:.*\}\s*\]\s*\Z""", re.DOTALL)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ColumnMapping:
    prompt_column: str
    prompt_key: str
    """The config key that sets `prompt_column`."""
    answer_column: str
    """Where rewards find the reference."""
    answer_origins: tuple[str, ...]
    """Where a record may have it, in order of preference."""
    transform: Callable[[dict[str, Any]], Any] | None
    input_template: str | None
    system_prompt: str | None

    def __call__(self, given: dict[str, Any], place: str) -> Row:
        record = _copied(given, place)
        respell(record, self._spellings_among(record).values(), place)
        if self.transform:
            record |= _copied(_call(self.transform, record, place), place)
        prompts = _found(record, [self.prompt_column])
        answers = _found(record, self.answer_origins)
        if not prompts and self.prompt_column == "prompt" and (task := code_prompt(record, place)):
            prompts = [task]
        if not prompts:
            raise DataError(
                f"{place} has no column {self.prompt_column!r}, only {reprlib.repr(list(record))}. "
                f"{self.prompt_key} sets the name."
            )
        if answers:
            record[self.answer_column] = next((answer for answer in answers if answer is not None), None)
        elif self.answer_column in record:  # The source names another column, so this one is no reference.
            record[self.answer_column] = None
        record.pop(self.prompt_column, None)
        prompt = self._dressed(prompts[0], f"{place}, column {self.prompt_column!r}")
        bare = prompts[0] if isinstance(prompts[0], str) else ""
        if isinstance(completion := record.get("completion"), str):
            _refuse_messages_as_text(completion, f"{place}, column 'completion'")
        by_name = {normalise_name(name): value for name, value in record.items() if value is not None}
        system = _system_prompt(by_name, place) or self.system_prompt
        variables = _template_kwargs(by_name, place)
        return Row(prompt, record, place, system_prompt=system, bare_prompt=bare, template_kwargs=variables)

    def columns(self, stored: Sequence[str]) -> list[str]:
        """Returns the columns that rows get from the `stored` ones, leaving aside what `transform` adds."""
        spellings = self._spellings_among(stored)
        names = [spellings.get(normalise_name(name), name) for name in stored]
        has_answer = any(origin in names or origin.partition(".")[0] in names for origin in self.answer_origins)
        return [name for name in names if name != self.prompt_column] + [self.answer_column] * has_answer

    def _spellings_among(self, names: Iterable[str]) -> dict[str, str]:
        """A transform was written for a code problem's columns as they are spelt."""
        return self._spellings if self.transform else code_spellings(names) | self._spellings

    @functools.cached_property
    def _spellings(self) -> dict[str, str]:
        """The columns that may be spelt another way. A spelling in the config comes before ours."""
        return {normalise_name(name): name for name in (*_KNOWN, *reversed(self.answer_origins), self.prompt_column)}

    def _dressed(self, given: Any, place: str) -> str | Messages:
        prompt = checked_prompt(given, place)
        if isinstance(prompt, str):
            _refuse_messages_as_text(prompt, place)
        return _templated(prompt, self.input_template, place) if self.input_template else prompt


def _refuse_messages_as_text(text: str, place: str) -> None:
    if _MESSAGES_AS_TEXT.match(text):
        raise DataError(
            f"{place} is chat messages written out as text. Save them as a list, in JSON Lines or Parquet, "
            "or parse them in data.transform."
        )


def _system_prompt(record: dict[str, Any], place: str) -> str | None:
    for column in ("system", "system_prompt"):
        given = record.get(column)
        if isinstance(given, list) and given and isinstance(given[0], dict):
            (message,) = checked_messages([{"role": "system", "content": given}], f"{place}, column {column!r}")
            given = text_of(message)
        if isinstance(given, str) and given.strip():
            return given
    return None


def _template_kwargs(record: dict[str, Any], place: str) -> dict[str, Any]:
    given = record.get("chat_template_kwargs")
    variables = object_in(given, f"{place}, column 'chat_template_kwargs'") if given else {}
    tools = tools_in(record["tools"], f"{place}, column 'tools'") if "tools" in record else []
    return variables | {"tools": tools} if tools else variables


def _copied(value: Any, place: str, depth: int = 0) -> Any:
    """Holds every format to the same limits, and keeps what a transform returns from being changed."""
    if isinstance(value, str):
        if len(value) > MAX_LINE_LENGTH:
            raise DataError(f"{place} has a text longer than the limit of {MAX_LINE_LENGTH:,} characters.")
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise DataError(f"{place} has half a surrogate pair, which is no character, in {reprlib.repr(value)}.")
        return value
    if depth > MAX_DEPTH:
        raise DataError(f"{place} is nested deeper than the limit of {MAX_DEPTH} levels.")
    if isinstance(value, dict):
        copy = {key if depth else str(key): _copied(item, place, depth + 1) for key, item in value.items()}
        return Struct(copy) if isinstance(value, Struct) else copy
    if isinstance(value, list | tuple):
        return [_copied(item, place, depth + 1) for item in value]
    return value


def _call(transform: Callable[[dict[str, Any]], Any], record: dict[str, Any], place: str) -> dict[str, Any]:
    try:
        changes = transform(record)
    except (Exception, SystemExit) as error:
        raise DataError(f"{place}: the transform raised {describe_exception(error)}") from error
    if not isinstance(changes, Mapping):
        raise DataError(f"{place}: the transform returned {reprlib.repr(changes)}; it should return a dict of columns.")
    return dict(changes)


def _found(record: dict[str, Any], columns: Iterable[str]) -> list[Any]:
    """Returns the values of those `columns` that are there. A dot leads into a nested object."""
    values = []
    for column in columns:
        outer, _, inner = column.partition(".")
        if column in record:
            values.append(record[column])
        elif isinstance(record.get(outer), dict):
            values += _found(record[outer], [inner])
    return values


def _templated(prompt: str | Messages, template: str, place: str) -> str | Messages:
    """Of messages, it is the user's last text that goes into the template."""
    if isinstance(prompt, str):
        return template.replace(PLACEHOLDER, prompt)
    for message in (message for message in reversed(prompt) if message["role"] == "user"):
        content = message.get("content")
        texts = [part for part in content if part["type"] == "text"] if isinstance(content, list) else []
        holder, key = (texts[-1], "text") if texts else (message, "content")
        if isinstance(holder.get(key), str):
            holder[key] = template.replace(PLACEHOLDER, holder[key])
            return prompt
    raise DataError(f"{place} has no text from the user to put into the input_template.")
