"""Records of a CSV or TSV file, as spreadsheets save them. Every value is text, or None for an empty cell."""

import collections
import csv
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxrl.data.files import MAX_LINE_LENGTH, Lines
from jaxrl.data.rows import folded
from jaxrl.errors import DataError

logger = logging.getLogger(__name__)
HEADER_LINES = 20
_DELIMITERS = ",;\t|"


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
    if any(line.strip(f"{_DELIMITERS} \n") for line in top[: header.line - 1]):
        logger.warning("%s: the header is on line %d, and what is above it is left out.", origin, header.line)
    rows = _rows(itertools.chain(top[header.line - 1 :], texts), header, origin)
    names = [cell.strip() for cell in next(rows)[1]]
    if twice := [name for name, count in collections.Counter(names).items() if name and count > 1]:
        raise DataError(f"{origin}, line {header.line} has two columns called {twice[0]!r}. Rename one.")
    width = max(index for index, name in enumerate(names, 1) if name)
    keys = [name or f"column {index}" for index, name in enumerate(names[:width], 1)]
    for number, cells in rows:
        if not any(map(str.strip, cells)) or cells == names:
            continue
        if any(map(str.strip, cells[width:])) or len(cells) == 1 < width:
            raise DataError(
                f"{origin}, line {number} has {len(cells)} cell(s), but the header on line {header.line} has {width}. "
                f"Put double quotes around a value that holds {header.delimiter!r} or a line break."
            )
        pairs = itertools.zip_longest(keys, cells[:width])
        yield number, {key: cell or None for key, cell in pairs if cell or key in names}


def _find_header(top: Sequence[str], column: str, delimiter: str) -> _Header | None:
    """Returns the first line that names `column`, or else the first with several cells, or else the first."""
    headers = []
    for number, line in enumerate(top, 1):
        readings = [_Header(number, one, next(csv.reader([line], delimiter=one))) for one in delimiter + _DELIMITERS]
        if all(reading.names for reading in readings):
            headers += sorted(readings, key=lambda reading: (-len(reading.names), -len(reading.cells)))
    naming = (header for header in headers if folded(column) in map(folded, header.names))
    several = (header for header in headers if len(header.names) > 1)
    return next(itertools.chain(naming, several, headers), None)


def _rows(lines: Iterator[str], header: _Header, origin: str) -> Iterator[tuple[int, list[str]]]:
    # Space after a delimiter is part of the value, unless the header has it too.
    is_padded = any(cell.startswith(" ") for cell in header.cells[1:])
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=is_padded, strict=True)
    start = header.line
    try:
        for cells in reader:
            yield start, cells
            start = header.line + reader.line_num
    except csv.Error as error:
        raise DataError(
            f"{origin}, line {start} cannot be split into cells ({error}). "
            'A value that starts with " must end with one, and any " within it is written twice.'
        ) from None
