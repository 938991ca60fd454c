"""Opens every file format as a `RecordTable`: records that can be read in any order."""

import array
import bisect
import dataclasses
import io
import itertools
import json
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pydantic_core

from jaxrl.data.escapes import escape_in_data
from jaxrl.data.readers.delimited import read_delimited
from jaxrl.data.readers.files import Lines, Spool, lines_of, opened, unpacked_name
from jaxrl.data.rows import CHECKED_ROWS
from jaxrl.data.tool_calls import Struct
from jaxrl.errors import DataError

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
MAX_JSON_LENGTH = 256_000_000
# Parquet is kept in batches of about this many bytes and at most this many rows, and a batch is read for each row.
_BATCH_BYTES = 2**16
_BATCH_ROWS = 64
_LIST_OPENING = re.compile(r"\s*\[\s*(?P<end>\]\s*\Z)?")
_LIST_GAP = re.compile(r"\s*(?:,\s*|(?P<end>\]\s*\Z))")
_JSON_LINES_HINT = "The file should have one JSON object a line, with no comments, or be one list of objects."
_BACKSLASH_HINT = "In JSON, a backslash is written twice."
# A record, with the line that it starts on and its JSON.
_ParsedRecord = tuple[int, dict[str, Any], bytes]


@dataclasses.dataclass(frozen=True)
class RecordTable:
    size: int
    columns: Sequence[str]
    """The columns that any record has."""
    record: Callable[[int], tuple[dict[str, Any], str]]
    """A function from an index to that record and where it is, for errors."""
    folder: Path = Path()
    representatives: Sequence[int] = ()
    """The index of the first record with each set of columns, types and gaps: a sample could miss the odd one out."""


def file_table(file: Path, key: str, prompt_column: str, spool: Spool) -> RecordTable:
    origin = f"{key}: {file}"
    suffix = unpacked_name(file).suffix.lower()
    with opened(file, key) as stream:
        if suffix == ".parquet":
            table = _parquet_table(stream, origin, spool)
        elif suffix in (".csv", ".tsv", ".txt"):
            records = read_delimited(lines_of(stream, origin), origin, prompt_column, "," if suffix == ".csv" else "\t")
            table = _spooled(((line, record, pydantic_core.to_json(record)) for line, record in records), origin, spool)
        elif suffix in (*FORMATS, ""):
            table = _spooled(_json_file(lines_of(stream, origin), origin), origin, spool)
        else:
            raise DataError(f"{origin} is in no known format. Save it as one of {', '.join(FORMATS)}.")
    return dataclasses.replace(table, folder=file.absolute().parent)


def dataset_table(dataset: Any, origin: str, folder: Path = Path()) -> RecordTable:
    """Reads a `datasets.Dataset` as it is stored, which leaves its images encoded."""
    stored = dataset.with_format("arrow")

    def record(index: int) -> tuple[Any, str]:
        place = f"{origin}, row {index + 1}"
        return _arrow_record(stored[index], place), place

    return RecordTable(len(dataset), dataset.column_names, record, folder)


class VerbatimFloat(float):
    """A JSON number, such as 1.50, that Python would print otherwise. It prints as it was written."""

    text: str

    def __repr__(self) -> str:
        return self.text


def _number(text: str) -> float:
    plain = float(text)
    if repr(plain) == text:
        return plain
    number = VerbatimFloat(text)
    number.text = text
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        duplicate = next(name for name, after in itertools.pairwise(sorted(name for name, _ in pairs)) if name == after)
        raise ValueError(f"the key {duplicate!r} is given twice")
    return result


_DECODER = json.JSONDecoder(parse_float=_number, object_pairs_hook=_object)


def _parse(text: str, place: str) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{place} is not valid JSON ({error}).") from None


def _json_records(lines: Lines, origin: str) -> Iterator[_ParsedRecord]:
    for number, line in lines:
        text = line.strip().encode()
        if not text:
            continue
        _check_escapes(line, origin, number)
        try:
            # Quicker than `json`, and it refuses deep nesting and half a surrogate pair.
            record = pydantic_core.from_json(text)
        except ValueError as error:
            reason = str(error).replace("line 1 ", "")
            raise DataError(
                f"{origin}, line {number} is not valid JSON ({reason}). "
                f"{_BACKSLASH_HINT if 'escape' in reason else _JSON_LINES_HINT}"
            ) from None
        if not isinstance(record, dict):
            raise DataError(f"{origin}, line {number} is {reprlib.repr(record)}; each line should be one JSON object.")
        yield number, record, text


def _check_escapes(line: str, origin: str, number: int) -> None:
    if escape := escape_in_data(line):
        raise DataError(f"{origin}, line {number} has {escape}. {_BACKSLASH_HINT}")


def _json_file(lines: Lines, origin: str) -> Iterator[_ParsedRecord]:
    """Reads a list of objects or JSON Lines, whatever the file's name: `datasets` writes the latter as `.json`."""
    number, opening = next(((number, line) for number, line in lines if line.strip()), (1, ""))
    lines = itertools.chain([(number, opening)], lines)
    if not opening.lstrip().startswith("["):
        return _json_records(lines, origin)
    buffer = io.StringIO()
    buffer.write("\n" * (number - 1))
    for number, line in lines:
        _check_escapes(line, origin, number)
        if buffer.write(line) and buffer.tell() > MAX_JSON_LENGTH:
            raise DataError(f"{origin} is longer than the limit of {MAX_JSON_LENGTH:,} characters. Use JSON Lines.")
    return _json_items(buffer.getvalue(), origin)


def _json_items(text: str, origin: str) -> Iterator[_ParsedRecord]:
    """Parses a list an item at a time, since as objects it takes several times the memory of its text."""
    number = 1
    start = 0
    gap = _LIST_OPENING.match(text)
    while gap and gap.end() < len(text):
        number += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            record, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            line = getattr(error, "lineno", number)
            reason = getattr(error, "msg", error)
            if text.startswith("]", start):
                reason = "a comma comes after the last item"
            hint = f" {_BACKSLASH_HINT}" if "escape" in str(reason) else ""
            raise DataError(f"{origin}, line {line} is not valid JSON ({reason}).{hint}") from None
        if not isinstance(record, dict):
            raise DataError(f"{origin}, line {number} has {reprlib.repr(record)}; each item should be a JSON object.")
        yield number, record, text[start:end].encode()
        gap = _LIST_GAP.match(text, end)
    if not (gap and gap["end"]):
        raise DataError(
            f"{origin} is not valid JSON after the item on line {number}: a comma and an item should follow it, "
            "or a ] that ends the file."
        )


def _spooled(records: Iterable[_ParsedRecord], origin: str, spool: Spool) -> RecordTable:
    first = len(spool)
    line_numbers = array.array("q")
    columns = dict[str, Any]()
    representatives = dict[int, int]()
    for index, (number, values, text) in enumerate(records):
        line_numbers.append(number)
        columns.update(values)
        spool.append(text)
        if len(representatives) < CHECKED_ROWS:
            signature = (*values, *map(type, values.values()), *map(bool, values.values()))
            representatives.setdefault(hash(signature), index)

    def record(index: int) -> tuple[dict[str, Any], str]:
        place = f"{origin}, line {line_numbers[index]}"
        return _parse(spool[first + index].decode(), place), place

    return RecordTable(len(line_numbers), list(columns), record, representatives=list(representatives.values()))


def _parquet_table(stream: io.BufferedReader, origin: str, spool: Spool) -> RecordTable:
    """Copies a Parquet file in small batches, since it cannot give one row without decoding a whole row group."""
    import pyarrow
    import pyarrow.parquet

    first = len(spool)
    starts = [0]
    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        batch_rows = min(_BATCH_BYTES * file.metadata.num_rows // max(size, 1) + 1, _BATCH_ROWS)
        schema = file.schema_arrow.remove_metadata()
        for batch in file.iter_batches(batch_rows, use_threads=False):
            sink = io.BytesIO()
            with pyarrow.ipc.new_stream(sink, schema) as writer:
                writer.write_batch(batch)
            spool.append(sink.getvalue())
            starts.append(starts[-1] + len(batch))
    except pyarrow.ArrowException as error:
        raise DataError(f"{origin} is not valid Parquet: {error}") from None

    def record(index: int) -> tuple[Any, str]:
        batch_index = bisect.bisect_right(starts, index) - 1
        place = f"{origin}, row {index + 1}"
        batch = pyarrow.ipc.open_stream(spool[first + batch_index]).read_next_batch()
        return _arrow_record(batch.slice(index - starts[batch_index], 1), place), place

    return RecordTable(starts[-1], schema.names, record)


def _arrow_record(one_row: Any, place: str) -> dict[str, Any]:
    try:
        (record,) = one_row.to_pylist(maps_as_pydicts="strict")
    except (ValueError, KeyError, OverflowError) as error:
        raise DataError(f"{place} cannot be read: {error}") from None
    return {field.name: _with_json_parsed(record[field.name], field.type, place) for field in one_row.schema}


def _with_json_parsed(value: Any, arrow_type: Any, place: str) -> Any:
    """Parses the JSON text in which `datasets` stores values of mixed types, like messages with and without parts."""
    import pyarrow

    if isinstance(value, str) and isinstance(arrow_type, pyarrow.JsonType):
        return _parse(value, place)
    if isinstance(value, dict) and isinstance(arrow_type, pyarrow.StructType):
        return Struct({field.name: _with_json_parsed(value[field.name], field.type, place) for field in arrow_type})
    if isinstance(value, list) and arrow_type.num_fields == 1:
        return [_with_json_parsed(item, arrow_type.value_type, place) for item in value]
    return value
