"""Reads delimited text with no header, a block at a time, and names any line that is wrong."""

import contextlib
import gzip
import io
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from algoperf.errors import UsageError

MAX_LINE_BYTES = 1 << 16

_BLOCK_BYTES = 1 << 21


class ColumnType(NamedTuple):
    """Of a column."""

    arrow_type: str
    description: str
    convert: Callable[[Any], np.ndarray]  # From Arrow's column. It raises ValueError if wrong.


def whole_numbers(low: int, high: int) -> ColumnType:
    def convert(column: Any) -> np.ndarray:
        values = column.to_numpy(zero_copy_only=False)
        if column.null_count or values.min() < low or values.max() > high:
            raise ValueError(f"a value is missing, or not from {low} to {high}")
        return values

    return ColumnType("int32", f"a whole number from {low} to {high}", convert)


class TextFormat(NamedTuple):
    delimiter: str
    kinds: Sequence[ColumnType]
    missing: Sequence[str] = ("",)


def read_columns(file: IO[bytes], origin: object, layout: TextFormat) -> Iterator[list[np.ndarray]]:
    """For each block of lines, an array for each column. Blank lines are passed over."""
    line = 1
    for block in blocks(file, origin):
        if block.strip(b"\r\n"):
            try:
                yield _parse(block, layout)
            except ValueError:  # Arrow's own error is one too.
                place = _first_mistake(block, line, layout)
                raise UsageError(f"{origin}, {place}. Mend the file, or get it again.") from None
        line += block.count(b"\n")


def blocks(file: IO[bytes], origin: object) -> Iterator[bytes]:
    """Whole lines, without any byte order mark. Content decides whether the file is gzipped."""
    rest, lines = b"", 0
    try:
        is_zipped = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        with gzip.open(file) if is_zipped else contextlib.nullcontext(file) as text:
            rest = text.read(3).removeprefix(b"\xef\xbb\xbf")
            while more := text.read(_BLOCK_BYTES):
                whole, newline, rest = (rest + more).rpartition(b"\n")
                if len(rest) > MAX_LINE_BYTES:
                    raise UsageError(f"{origin} has a line of over 64 KiB. Is it the right file?")
                lines += whole.count(b"\n") + len(newline)
                yield whole + newline
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise UsageError(
            f"{origin} is cut off or damaged at byte {file.tell():,}, after line {lines:,}: "
            f"{error}. Get it again."
        ) from None
    yield rest + b"\n" * bool(rest)


def _parse(block: bytes, layout: TextFormat) -> list[np.ndarray]:
    from pyarrow import csv

    types = {str(number): kind.arrow_type for number, kind in enumerate(layout.kinds)}
    table = csv.read_csv(
        io.BytesIO(block),
        csv.ReadOptions(column_names=list(types), use_threads=False, block_size=len(block) + 1),
        csv.ParseOptions(delimiter=layout.delimiter, quote_char=False),
        csv.ConvertOptions(
            column_types=types, null_values=list(layout.missing), strings_can_be_null=True
        ),
    )
    columns = zip(layout.kinds, table.columns, strict=True)
    return [kind.convert(column.combine_chunks()) for kind, column in columns]


def _first_mistake(block: bytes, first_line: int, layout: TextFormat) -> str:
    """Found by halving, with the very parser that refused the block."""
    lines, good = block.splitlines(keepends=True), 0
    bad = len(lines)
    while bad - good > 1:
        middle = (good + bad) // 2
        is_good = _parses(b"".join(lines[good:middle]), layout)
        good, bad = (middle, bad) if is_good else (good, middle)
    place, delimiter = f"line {first_line + good:,}", layout.delimiter.encode()
    if len(fields := lines[good].rstrip(b"\r\n").split(delimiter)) != len(layout.kinds):
        between = {"\t": "tabs", ",": "commas"}[layout.delimiter]
        return f"{place}: it has {len(fields)} fields between {between}, not {len(layout.kinds)}"
    for number, (field, kind) in enumerate(zip(fields, layout.kinds, strict=True), 1):
        # Twice, since an empty field alone would be a blank line.
        if not _parses(field + delimiter + field, layout._replace(kinds=[kind, kind])):
            shown = field.decode(errors="replace")[:40]
            return f"{place}: field {number} is {shown!r}, not {kind.description}"
    return f"{place}: it cannot be read"


def _parses(lines: bytes, layout: TextFormat) -> bool:
    try:
        return not lines.strip(b"\r\n") or bool(_parse(lines.rstrip(b"\n") + b"\n", layout))
    except ValueError:
        return False
