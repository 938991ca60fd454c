"""Reads a file, compressed or not, as numbered lines of text, and keeps what was read in a temporary file."""

import array
import bz2
import contextlib
import gzip
import io
import json
import lzma
import os
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxrl.errors import DataError

# LiveCodeBench keeps a problem's tests in its row, and they can come to many megabytes.
MAX_LINE_LENGTH = 256_000_000
Lines = Iterator[tuple[int, str]]


def _open_zstd(file: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(file, compression="zstd")


def _open_zip(file: Path) -> Any:
    with zipfile.ZipFile(file) as archive:
        members = [name for name in archive.namelist() if not (name.endswith("/") or name.startswith("__MACOSX"))]
        if len(members) != 1:
            raise zipfile.BadZipFile(f"it holds {len(members)} files rather than one, so unpack it")
        return archive.open(members[0])


_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zip": _open_zip,
}
# zipfile raises RuntimeError for a password or a method that it lacks.
_READ_ERRORS = (OSError, EOFError, UnicodeError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def unpacked_name(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() in _DECOMPRESSORS else file


@contextlib.contextmanager
def opened(file: Path, key: str) -> Iterator[io.BufferedReader]:
    decompress = _DECOMPRESSORS.get(file.suffix.lower())
    try:
        with io.BufferedReader(decompress(file)) if decompress else file.open("rb") as stream:
            yield stream
    except _READ_ERRORS as error:
        raise DataError(f"{key}: cannot read {file}: {getattr(error, 'strerror', None) or error}.") from None


def lines_of(stream: io.BufferedReader, origin: str) -> Lines:
    # Bytes that do not decode are carried along, so that they can be refused on their own line.
    text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="surrogateescape")
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_LENGTH + 1), ""), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise DataError(f"{origin}, line {number} is longer than the limit of {MAX_LINE_LENGTH:,} characters.")
        try:
            line.encode()
        except UnicodeEncodeError as error:
            near = line[max(error.start - 20, 0) : error.start + 20].encode(errors="replace").decode().strip()
            raise DataError(f"{origin}, line {number} is not UTF-8, near {near!r}. Save the file as UTF-8.") from None
        if number == 1 and line.startswith("```"):
            raise DataError(f"{origin} starts with Markdown's ```. Remove that line, and the one that closes it.")
        yield number, line.removeprefix("\ufeff")  # Files that were joined keep their byte order marks.


class Spool:
    """A list of byte strings in a nameless temporary file. Once it is written, any thread may read it.

    A copy gives random access to any format, and a run is safe from later edits to its data.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with this object)
        self._offsets = array.array("q", [0])
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def append(self, item: bytes) -> None:
        try:
            self._offsets.append(self._offsets[-1] + self._file.write(item))
        except OSError as error:
            raise DataError(
                f"Cannot copy the data to {tempfile.gettempdir()}: {error.strerror}. TMPDIR names another folder."
            ) from None

    def __getitem__(self, index: int) -> bytes:
        self._file.flush()
        start = self._offsets[index]
        return os.pread(self._file.fileno(), self._offsets[index + 1] - start, start)
