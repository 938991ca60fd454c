"""Records of a CSV or TSV file, as spreadsheets save them. Every value is text, or None for an empty cell."""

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
        return [name for cell in self.cells if (name := cell.strip().strip('"'))]


def read_delimited(lines: Lines, origin: str, column: str, delimiter: str) -> Iterator[tuple[int, dict]]:
    """Yields each record with the line that it starts on. `column` marks the header; `delimiter` settles a tie."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    texts = (line for _, line in lines)
    top = list(itertools.islice(texts, HEADER_LINES))
    if not (header := _find_header(top, column, delimiter)):
        return
    titles = {_essence(next(csv.reader([line], delimiter=header.delimiter))) for line in top[: header.line - 1]}
    if any(line.strip(f"{_DELIMITERS} \n") for line in top[: header.line - 1]):
        logger.warning("%s: the header is on line %d, and what is above it is left out.", origin, header.line)
    rows = _rows(itertools.chain(top[header.line - 1 :], texts), header, origin)
    names = [cell.strip() for cell in next(rows)[1]]
    if twice := [name for name, count in collections.Counter(names).items() if name and count > 1]:
        raise DataError(f"{origin}, line {header.line} has two columns called {twice[0]!r}. Rename one.")
    width = max(index for index, name in enumerate(names, 1) if name)
    own = _essence(names)
    keys = [name or f"column {index}" for index, name in enumerate(names[:width], 1)]
    blanks = dict.fromkeys(filter(None, names))
    longest = max(len(cell) for line in (own, *titles) for cell in line)
    for number, cells in rows:
        if not (filled := [cell for cell in map(str.strip, cells) if cell]):
            continue
        place = f"{origin}, line {number}"
        # Files that were joined repeat their headers and titles.
        if len(filled[0]) <= 2 * longest and _is_repeated(_essence(cells), own, titles, place):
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


def _essence(cells: Sequence[str]) -> tuple[str, ...]:
    """Returns what all spellings of a header share."""
    return tuple("_".join(words) for cell in cells if (words := cell.casefold().split()))


def _is_repeated(cells: tuple[str, ...], names: tuple[str, ...], titles: set[tuple[str, ...]], place: str) -> bool:
    if cells != names and sorted(cells) == sorted(names):
        raise DataError(f"{place} is the header again, with its columns in another order. Save two files instead.")
    return cells == names or cells in titles


def _find_header(top: Sequence[str], column: str, delimiter: str) -> _Header | None:
    """Returns the first line that names `column`, or else the first with several cells, or else the first."""
    headers = []
    for number, line in enumerate(top, 1):
        readings = [_Header(number, one, next(csv.reader([line], delimiter=one))) for one in delimiter + _DELIMITERS]
        if all(reading.names for reading in readings):
            headers += sorted(readings, key=lambda reading: (-len(reading.names), -len(reading.cells)))
    naming = (header for header in headers if normalise_name(column) in map(normalise_name, header.names))
    several = (header for header in headers if len(header.names) > 1)
    return next(itertools.chain(naming, several, headers), None)


def _rows(lines: Iterator[str], header: _Header, origin: str) -> Iterator[tuple[int, list[str]]]:
    taken = list[str]()
    returned = collections.deque[str]()

    def take() -> str:
        taken.append(returned.popleft() if returned else next(lines, ""))
        return taken[-1]

    # Space after a delimiter is part of the value, unless the header has it too.
    is_padded = any(cell.startswith(" ") for cell in header.cells[1:])
    read = functools.partial(csv.reader, delimiter=header.delimiter, skipinitialspace=is_padded, strict=True)
    reader = read(iter(take, ""))
    number = header.line
    while True:
        try:
            cells = next(reader, None)
        except csv.Error as error:
            # Many programs write tab-separated text without any quoting.
            if header.delimiter != "\t" or len(cells := _split(taken[0], header)) != len(header.cells):
                raise DataError(f"{origin}, line {number} cannot be split into cells ({error}). {_QUOTING}") from None
            returned.extendleft(reversed(taken[1:]))
            del taken[1:]
            reader = read(iter(take, ""))
        if cells is None:
            return
        if _are_rows(taken, header):
            raise DataError(
                f"{origin}, lines {number} to {number + len(taken) - 1} each look like a row, but quotes join them "
                f"into one. {_QUOTING} If they are one row, save the file as JSON Lines."
            )
        yield number, cells
        number += len(taken)
        taken.clear()


def _split(line: str, header: _Header) -> list[str]:
    return line.removesuffix("\n").split(header.delimiter)


def _are_rows(lines: Sequence[str], header: _Header) -> bool:
    """Whether the lines of one record would also be a row each, were its quotes stray ones."""
    is_tabbed = header.delimiter == "\t"
    if len(lines) < (2 if is_tabbed else 3) or len(header.cells) < 2 or any('""' in line for line in lines):
        return False
    rows = [_split(line, header) for line in lines if line.strip()]
    # Within a text, a tab indents a line, and a comma has a space after it or ends a line.
    telling = (cell for cells in rows for cell in (cells[:1] if is_tabbed else cells))
    return all(len(cells) == len(header.cells) for cells in rows) and all(cell[:1].strip() for cell in telling)
