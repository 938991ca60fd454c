"""Reads the records of a CSV or TSV file, as spreadsheets save them. Every value is text, or None for an empty cell."""

import collections
import csv
import functools
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxrl.data.readers.files import MAX_LINE_LENGTH, Lines
from jaxrl.data.rows import normalise_name
from jaxrl.errors import DataError

logger = logging.getLogger(__name__)
HEADER_LINES = 20
_DELIMITERS = ",;\t|"
_QUOTING = 'A value that starts with " must end with one, and any " within it is written twice.'
_TOTAL = re.compile(r"(?=[A-Z])(?i:(grand |sub-? ?)?totals?|sum|summe|gesamt):?|[\u5408\u603b]\u8ba1")
_FIGURE = re.compile(r"[^\w=]*\d[\d\W]*|=[A-Z]+\(.*\)|#[A-Z/0]+[!?]|-")


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        names = (cell.strip().strip('"') for cell in self.cells)
        return [name for name in names if name]


def read_delimited(lines: Lines, origin: str, column: str, delimiter: str) -> Iterator[tuple[int, dict]]:
    """Yields each record with the line that it starts on. `column` marks the header; `delimiter` settles a tie."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    texts = (line for _, line in lines)
    top = list(itertools.islice(texts, HEADER_LINES))
    header = _find_header(top, column, delimiter)
    if not header:
        return
    above_header = top[: header.line - 1]
    titles = {_normalise_cells(next(csv.reader([line], delimiter=header.delimiter))) for line in above_header}
    if any(line.strip(f"{_DELIMITERS} \n") for line in above_header):
        logger.warning("%s: the header is on line %d, and what is above it is left out.", origin, header.line)
    rows = _rows(itertools.chain(top[header.line - 1 :], texts), header, origin)
    names = [cell.strip() for cell in next(rows)[1]]
    if duplicates := [name for name, count in collections.Counter(names).items() if name and count > 1]:
        raise DataError(f"{origin}, line {header.line} has two columns called {duplicates[0]!r}. Rename one.")
    width = max(index for index, name in enumerate(names, 1) if name)
    header_key = _normalise_cells(names)
    keys = [name or f"column {index}" for index, name in enumerate(names[:width], 1)]
    blanks = dict.fromkeys(filter(None, names))
    longest = max(len(cell) for line in (header_key, *titles) for cell in line)
    for number, cells in rows:
        filled = [cell for cell in map(str.strip, cells) if cell]
        if not filled:
            continue
        place = f"{origin}, line {number}"
        # Files that were joined repeat their headers and titles.
        if len(filled[0]) <= 2 * longest and _is_repeated(_normalise_cells(cells), header_key, titles, place):
            continue
        if _TOTAL.fullmatch(filled[0]) and all(map(_FIGURE.fullmatch, filled[1:])):
            logger.warning("%s is a spreadsheet's %r, and is left out.", place, filled[0])
            continue
        if any(map(str.strip, cells[width:])) or len(cells) == 1 < width:
            raise DataError(
                f"{place} has {len(cells)} cell(s), but the header on line {header.line} has {width}. "
                f"Put double quotes around a value that holds {header.delimiter!r} or a line break."
            )
        yield number, blanks | {key: cell for key, cell in zip(keys, cells, strict=False) if cell}


def _normalise_cells(cells: Sequence[str]) -> tuple[str, ...]:
    """Returns a line's filled cells in the form that all spellings of a header share."""
    words_by_cell = (cell.casefold().split() for cell in cells)
    return tuple("_".join(words) for words in words_by_cell if words)


def _is_repeated(cells: tuple[str, ...], names: tuple[str, ...], titles: set[tuple[str, ...]], place: str) -> bool:
    if cells != names and sorted(cells) == sorted(names):
        raise DataError(f"{place} is the header again, with its columns in another order. Save two files instead.")
    return cells == names or cells in titles


def _find_header(top: Sequence[str], column: str, delimiter: str) -> _Header | None:
    """Returns the first line that names `column`, or else the first with several cells, or else the first."""
    headers = []
    for number, line in enumerate(top, 1):
        readings = [
            _Header(number, candidate, next(csv.reader([line], delimiter=candidate)))
            for candidate in delimiter + _DELIMITERS
        ]
        if all(reading.names for reading in readings):
            headers += sorted(readings, key=lambda reading: (-len(reading.names), -len(reading.cells)))
    with_column = (header for header in headers if normalise_name(column) in map(normalise_name, header.names))
    with_several_cells = (header for header in headers if len(header.names) > 1)
    return next(itertools.chain(with_column, with_several_cells, headers), None)


def _rows(lines: Iterator[str], header: _Header, origin: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each record's cells with the line that it starts on. A quoted cell may span several lines."""
    record_lines = list[str]()
    put_back = collections.deque[str]()

    def next_line() -> str:
        record_lines.append(put_back.popleft() if put_back else next(lines, ""))
        return record_lines[-1]

    # Space after a delimiter is part of the value, unless the header has it too.
    is_padded = any(cell.startswith(" ") for cell in header.cells[1:])
    make_reader = functools.partial(csv.reader, delimiter=header.delimiter, skipinitialspace=is_padded, strict=True)
    reader = make_reader(iter(next_line, ""))
    number = header.line
    while True:
        try:
            cells = next(reader, None)
        except csv.Error as error:
            # Many programs write tab-separated text without any quoting.
            cells = _split(record_lines[0], header)
            if header.delimiter != "\t" or len(cells) != len(header.cells):
                raise DataError(f"{origin}, line {number} cannot be split into cells ({error}). {_QUOTING}") from None
            put_back.extendleft(reversed(record_lines[1:]))
            del record_lines[1:]
            reader = make_reader(iter(next_line, ""))
        if cells is None:
            return
        if _are_rows(record_lines, header):
            last_line = number + len(record_lines) - 1
            raise DataError(
                f"{origin}, lines {number} to {last_line} each look like a row, but quotes join them "
                f"into one. {_QUOTING} If they are one row, save the file as JSON Lines."
            )
        yield number, cells
        number += len(record_lines)
        record_lines.clear()


def _split(line: str, header: _Header) -> list[str]:
    return line.removesuffix("\n").split(header.delimiter)


def _are_rows(lines: Sequence[str], header: _Header) -> bool:
    """Returns whether the lines of one record would also be a row each, if its quotes were stray ones."""
    is_tabbed = header.delimiter == "\t"
    if len(lines) < (2 if is_tabbed else 3) or len(header.cells) < 2 or any('""' in line for line in lines):
        return False
    rows = [_split(line, header) for line in lines if line.strip()]
    # Within a text, a tab indents a line, and a comma has a space after it or ends a line.
    telltale_cells = (cell for cells in rows for cell in (cells[:1] if is_tabbed else cells))
    return all(len(cells) == len(header.cells) for cells in rows) and all(cell[:1].strip() for cell in telltale_cells)
