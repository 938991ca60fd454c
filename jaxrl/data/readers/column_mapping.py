"""Maps a record, laid out as its source has it, to a prompt and the columns that rewards read."""

import dataclasses
import functools
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from jaxrl.data.config import PLACEHOLDER
from jaxrl.data.readers.code_prompts import code_prompt, code_spellings
from jaxrl.data.readers.files import MAX_LINE_LENGTH
from jaxrl.data.readers.preferences import MARGIN, SIDES, read_margin, read_preference
from jaxrl.data.rows import Messages, Row, checked_messages, checked_prompt, normalise_name, respell, text_of
from jaxrl.data.tool_calls import Struct, object_in, tools_in
from jaxrl.errors import DataError
from jaxrl.user_code import describe_exception

MAX_DEPTH = 200
# Where verl and LightRFT keep the reference.
USUAL_ANSWERS = ("reward_model.ground_truth", "ground_truth")
_KNOWN_COLUMNS = ("completion", "data_source", "image", "images", "video", "videos")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:.*\}\s*\]\s*\Z""", re.DOTALL)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ColumnMapping:
    """A source's rules for making a `Row` of a record: which columns to read, and how to change the prompt."""

    prompt_column: str
    prompt_key: str
    """The config key that sets `prompt_column`."""
    answer_column: str
    """The column in which rewards find the reference answer."""
    answer_origins: tuple[str, ...]
    """The columns in which a record may have that answer, in order of preference."""
    transform: Callable[[dict[str, Any]], Any] | None
    input_template: str | None
    system_prompt: str | None
    reads_pairs: bool = False
    """Whether `chosen` and `rejected` are two completions, which may hold the prompt too."""

    def __call__(self, raw: dict[str, Any], place: str) -> Row:
        record = copied(raw, place)
        respell(record, self._spellings_among(record).values(), place)
        if self.transform:
            record |= copied(_apply_transform(self.transform, record, place), place)
        prompts = _values_at(record, [self.prompt_column])
        answers = _values_at(record, self.answer_origins)
        is_verbatim = False
        is_pair = self.reads_pairs and any(side in record for side in SIDES)
        if is_pair and (prompts or self.prompt_column == "prompt"):
            preference = read_preference(record, prompts, place)
            prompts = [preference.prompt]
            is_verbatim = preference.is_verbatim
            record |= {"chosen": preference.chosen, "rejected": preference.rejected}
            if record.get(MARGIN) is not None:
                record[MARGIN] = read_margin(record[MARGIN], place)
        if not prompts and self.prompt_column == "prompt":
            task = code_prompt(record, place)
            prompts = [task] if task else []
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
        prompt = self._build_prompt(prompts[0], f"{place}, column {self.prompt_column!r}")
        bare = prompts[0] if isinstance(prompts[0], str) else ""
        for column in SIDES if is_pair else ("completion",):
            if isinstance(record.get(column), str):
                _refuse_messages_as_text(
                    f"{bare if is_verbatim else ''}{record[column]}", f"{place}, column {column!r}"
                )
        by_name = {normalise_name(name): value for name, value in record.items() if value is not None}
        system = _system_prompt(by_name, place) or self.system_prompt
        variables = _template_kwargs(by_name, place)
        return Row(
            prompt,
            record,
            place,
            system_prompt=system,
            bare_prompt=bare,
            template_kwargs=variables,
            is_verbatim=is_verbatim,
        )

    def columns(self, stored: Sequence[str]) -> list[str]:
        """Returns the columns that rows get from the `stored` ones, leaving aside what `transform` adds."""
        spellings = self._spellings_among(stored)
        names = [spellings.get(normalise_name(name), name) for name in stored]
        has_answer = any(origin in names or origin.partition(".")[0] in names for origin in self.answer_origins)
        columns = [name for name in names if name != self.prompt_column]
        if has_answer:
            columns.append(self.answer_column)
        return columns

    def _spellings_among(self, names: Iterable[str]) -> dict[str, str]:
        """Returns the spelling to use for each normalised column name.

        With a transform, a code problem's columns keep their spelling, since the transform was written for it.
        """
        return self._spellings if self.transform else code_spellings(names) | self._spellings

    @functools.cached_property
    def _spellings(self) -> dict[str, str]:
        """The columns that may be spelt another way. A spelling in the config overrides jaxrl's own."""
        known = (*_KNOWN_COLUMNS, *SIDES, MARGIN) if self.reads_pairs else _KNOWN_COLUMNS
        return {normalise_name(name): name for name in (*known, *reversed(self.answer_origins), self.prompt_column)}

    def _build_prompt(self, value: Any, place: str) -> str | Messages:
        prompt = checked_prompt(value, place)
        if isinstance(prompt, str):
            _refuse_messages_as_text(prompt, place)
        if not self.input_template:
            return prompt
        fill = functools.partial(self.input_template.replace, PLACEHOLDER)
        return with_last_text(prompt, fill, place, "input_template")


def _refuse_messages_as_text(text: str, place: str) -> None:
    if _MESSAGES_AS_TEXT.match(text):
        raise DataError(
            f"{place} is chat messages written out as text. Save them as a list, in JSON Lines or Parquet, "
            "or parse them in data.transform."
        )


def _system_prompt(record: dict[str, Any], place: str) -> str | None:
    for column in ("system", "system_prompt"):
        value = record.get(column)
        if isinstance(value, list) and value and isinstance(value[0], dict):
            (message,) = checked_messages([{"role": "system", "content": value}], f"{place}, column {column!r}")
            value = text_of(message)
        if isinstance(value, str) and value.strip():
            return value
    return None


def _template_kwargs(record: dict[str, Any], place: str) -> dict[str, Any]:
    value = record.get("chat_template_kwargs")
    variables = object_in(value, f"{place}, column 'chat_template_kwargs'") if value else {}
    tools = tools_in(record["tools"], f"{place}, column 'tools'") if "tools" in record else []
    return variables | {"tools": tools} if tools else variables


def copied(value: Any, place: str, depth: int = 0) -> Any:
    """Returns a deep copy, so that what a transform returns is never changed. Holds every format to the same limits."""
    if isinstance(value, str):
        if len(value) > MAX_LINE_LENGTH:
            raise DataError(f"{place} has a text longer than the limit of {MAX_LINE_LENGTH:,} characters.")
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise DataError(f"{place} has half a surrogate pair, which is no character, in {reprlib.repr(value)}.")
        return value
    if depth > MAX_DEPTH:
        raise DataError(f"{place} is nested deeper than the limit of {MAX_DEPTH} levels.")
    if isinstance(value, dict):
        copy = {key if depth else str(key): copied(item, place, depth + 1) for key, item in value.items()}
        return Struct(copy) if isinstance(value, Struct) else copy
    if isinstance(value, list | tuple):
        return [copied(item, place, depth + 1) for item in value]
    return value


def _apply_transform(transform: Callable[[dict[str, Any]], Any], record: dict[str, Any], place: str) -> dict[str, Any]:
    try:
        changes = transform(record)
    except (Exception, SystemExit) as error:
        raise DataError(f"{place}: the transform raised {describe_exception(error)}") from error
    if not isinstance(changes, Mapping):
        raise DataError(f"{place}: the transform returned {reprlib.repr(changes)}; it should return a dict of columns.")
    return dict(changes)


def _values_at(record: dict[str, Any], columns: Iterable[str]) -> list[Any]:
    """Returns the values of those `columns` that are there. A dot leads into a nested object."""
    values = []
    for column in columns:
        outer, _, inner = column.partition(".")
        if column in record:
            values.append(record[column])
        elif isinstance(record.get(outer), dict):
            values += _values_at(record[outer], [inner])
    return values


def with_last_text(prompt: str | Messages, fill: Callable[[str], str], place: str, key: str) -> str | Messages:
    """Puts a prompt through `fill`, the template of `key`. A conversation has its user's last text changed in place."""
    if isinstance(prompt, str):
        return fill(prompt)
    for message in reversed(prompt):
        if message["role"] != "user":
            continue
        content = message.get("content")
        texts = [part for part in content if part["type"] == "text"] if isinstance(content, list) else []
        holder, field = (texts[-1], "text") if texts else (message, "content")
        if isinstance(holder.get(field), str):
            holder[field] = fill(holder[field])
            return prompt
    raise DataError(f"{place} has no text from the user to put into the {key}.")
