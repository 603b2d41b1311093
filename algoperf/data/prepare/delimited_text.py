"""Reads delimited text with no header, a block at a time, and names any line that is wrong."""

import codecs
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
    """Says how one column is parsed, and what its values must be."""

    arrow_type: str
    description: str  # Completes the error message "field 3 is 'x', not ...".
    convert: Callable[[Any], np.ndarray]  # Converts an Arrow column, or raises ValueError.


def whole_numbers(low: int, high: int) -> ColumnType:
    """Returns the type of a column of integers from `low` to `high`, with none missing."""

    def convert(column: Any) -> np.ndarray:
        values = column.to_numpy(zero_copy_only=False)
        if column.null_count or values.min() < low or values.max() > high:
            raise ValueError(f"a value is missing, or not from {low} to {high}")
        return values

    return ColumnType("int32", f"a whole number from {low} to {high}", convert)


class TextFormat(NamedTuple):
    """Describes a file's lines: the delimiter, the columns, and how a missing value is spelt."""

    delimiter: str
    column_types: Sequence[ColumnType]
    missing: Sequence[str] = ("",)


def read_columns(
    file: IO[bytes], origin: object, text_format: TextFormat
) -> Iterator[list[np.ndarray]]:
    """Yields a list with one array per column for each block of lines. Blank lines are skipped."""
    line = 1
    for block in blocks(file, origin):
        if block.strip(b"\r\n"):
            try:
                yield _parse(block, text_format)
            except ValueError:  # Arrow's parsing error is a ValueError too.
                place = _first_mistake(block, line, text_format)
                raise UsageError(f"{origin}, {place}. Mend the file, or get it again.") from None
        line += block.count(b"\n")


def blocks(file: IO[bytes], origin: object) -> Iterator[bytes]:
    """Yields a file's bytes in blocks of whole lines, without any byte order mark.

    The content, and not the name, decides whether the file is gzipped.
    """
    partial_line, line_count = b"", 0
    try:
        is_zipped = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        with gzip.open(file) if is_zipped else contextlib.nullcontext(file) as text:
            partial_line = text.read(3).removeprefix(codecs.BOM_UTF8)
            while chunk := text.read(_BLOCK_BYTES):
                whole_lines, newline, partial_line = (partial_line + chunk).rpartition(b"\n")
                if len(partial_line) > MAX_LINE_BYTES:
                    raise UsageError(f"{origin} has a line of over 64 KiB. Is it the right file?")
                line_count += whole_lines.count(b"\n") + len(newline)
                yield whole_lines + newline
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise UsageError(
            f"{origin} is cut off or damaged at byte {file.tell():,}, after line {line_count:,}: "
            f"{error}. Get it again."
        ) from None
    yield partial_line + b"\n" * bool(partial_line)


def _parse(block: bytes, text_format: TextFormat) -> list[np.ndarray]:
    from pyarrow import csv

    types = {
        str(number): column_type.arrow_type
        for number, column_type in enumerate(text_format.column_types)
    }
    table = csv.read_csv(
        io.BytesIO(block),
        csv.ReadOptions(column_names=list(types), use_threads=False, block_size=len(block) + 1),
        csv.ParseOptions(delimiter=text_format.delimiter, quote_char=False),
        csv.ConvertOptions(
            column_types=types, null_values=list(text_format.missing), strings_can_be_null=True
        ),
    )
    columns = zip(text_format.column_types, table.columns, strict=True)
    return [column_type.convert(column.combine_chunks()) for column_type, column in columns]


def _first_mistake(block: bytes, first_line: int, text_format: TextFormat) -> str:
    """Describes the first wrong line of a block, and its wrong field if there is one.

    The line is found by bisection, with the same parser that refused the block.
    """
    lines, good = block.splitlines(keepends=True), 0
    bad = len(lines)
    while bad - good > 1:
        middle = (good + bad) // 2
        is_good = _parses(b"".join(lines[good:middle]), text_format)
        good, bad = (middle, bad) if is_good else (good, middle)
    place, delimiter = f"line {first_line + good:,}", text_format.delimiter.encode()
    fields = lines[good].rstrip(b"\r\n").split(delimiter)
    if len(fields) != (expected_count := len(text_format.column_types)):
        delimiter_name = {"\t": "tabs", ",": "commas"}[text_format.delimiter]
        return (
            f"{place}: it has {len(fields)} fields between {delimiter_name}, not {expected_count}"
        )
    for number, (field, column_type) in enumerate(
        zip(fields, text_format.column_types, strict=True), 1
    ):
        # The field is doubled, because an empty field alone would be a blank line.
        if not _parses(
            field + delimiter + field, text_format._replace(column_types=[column_type, column_type])
        ):
            excerpt = field.decode(errors="replace")[:40]
            return f"{place}: field {number} is {excerpt!r}, not {column_type.description}"
    return f"{place}: it cannot be read"


def _parses(lines: bytes, text_format: TextFormat) -> bool:
    try:
        return not lines.strip(b"\r\n") or bool(_parse(lines.rstrip(b"\n") + b"\n", text_format))
    except ValueError:
        return False
