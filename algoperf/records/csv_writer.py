"""Writes CSV files, either whole or a row at a time."""

import csv
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple, TypeAlias

from absl import logging

from algoperf.records.kept_file import KeptFile
from algoperf.storage.files import replacing_bytes

Cell: TypeAlias = int | float | str | None
Row: TypeAlias = Mapping[str, Cell]

_ECHO = SimpleNamespace(write=str)  # With this file, `writerow` returns the line that it writes.


class Mark(NamedTuple):
    """Records where a log ended at some moment, so that a resume can cut it back to there."""

    columns: list[str]
    rows: int
    size: int
    crc32: int | None = None  # A checkpoint of format 1 has none.


def as_text(cell: Cell) -> Cell:
    """Returns a cell with a quote before any text that a spreadsheet would run as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell


def write_csv(path: Path, rows: Iterable[Iterable[Cell]]) -> None:
    """Writes a whole file, which replaces any older one in a single step."""
    with replacing_bytes(path) as file:
        file.writelines(map(_line, rows))


def table_lines(rows: Sequence[Row]) -> Iterator[bytes]:
    """Yields the header and the lines that a `CsvLog` has after these rows were appended."""
    yield _line(columns := _columns_of(rows))
    yield from (_line(map(row.get, columns)) for row in rows)


class CsvLog:
    """Appends rows to a CSV file. Only a row with a new column makes it rewrite the file.

    `before_rewrite` is called first in that case. Rows are never parsed again, so a cell may have
    any size: columns come and go at the right, where earlier rows have only empty cells.
    """

    def __init__(self, path: Path, before_rewrite: Callable[[], None] = lambda: None) -> None:
        self.file = KeptFile(path)
        self._before_rewrite = before_rewrite
        self._columns: dict[str, None] = {}
        self._rows = self._crc32 = 0

    def mark(self) -> Mark:
        """Waits until all rows are on the disk, and returns where the file ends now."""
        self.file.sync()
        return Mark(list(self._columns), self._rows, self.file.size, self._crc32)

    def rewind(self, mark: Mark) -> None:
        """Drops the rows and columns that came after the mark, and warns if others are damaged."""
        path = self.file.path
        if not mark.rows:
            path.unlink(missing_ok=True)
            return
        header = _line(mark.columns)
        with path.open("a+b") as file:  # This mode takes a missing file for an empty one.
            file.seek(0)
            records = _records(file)
            stored_header = next(records, b"")
            if stored_header and not stored_header.startswith(header[:-1]):
                # The rows cannot be told to fit the columns any more, so they are kept apart.
                path.replace(path.with_name(f"unusable_{path.name}"))
                records = iter(())
            later_names = stored_header[len(header) - 1 :]
            ending = b"," * b"".join(later_names.split(b'"')[::2]).count(b",") + b"\n"
            rows = (row.removesuffix(ending) + b"\n" for row in records if row.endswith(ending))
            self._start(mark.columns, itertools.islice(rows, mark.rows))
        if self.file.size != mark.size or mark.crc32 not in (None, self._crc32):
            logging.warning(
                "%s was changed or removed after the checkpoint was made, so its rows up to there "
                "may be wrong or missing. Scores and the training itself do not depend on it.",
                path,
            )

    def replace_rows(self, rows: Sequence[Row]) -> None:
        """Rewrites the file with just these rows, and goes on appending after them."""
        if rows:
            self._start(_columns_of(rows), itertools.islice(table_lines(rows), 1, None))
        else:
            self.file.path.unlink(missing_ok=True)

    def append(self, row: Row) -> None:
        if not row.keys() <= self._columns.keys():
            self._add_columns(sorted(row.keys() - self._columns.keys()))
        self.file.append(self._counted(_line(map(row.get, self._columns))))

    def close(self) -> None:
        self.file.close()

    def _add_columns(self, names: list[str]) -> None:
        self._before_rewrite()
        rows = itertools.islice(_records(self.file.lines()), 1, None)
        ending = b"," * len(names) + b"\n"
        self._start([*self._columns, *names], (row[:-1] + ending for row in rows))

    def _start(self, columns: list[str], rows: Iterable[bytes]) -> None:
        """Replaces the file with a header of these columns, and these lines."""
        header = _line(columns)
        self._columns, self._rows, self._crc32 = dict.fromkeys(columns), 0, zlib.crc32(header)
        self.file.start(itertools.chain([header], map(self._counted, rows)))

    def _counted(self, row: bytes) -> bytes:
        """Adds a line to the count of rows and to the checksum, and returns it."""
        self._rows += 1
        self._crc32 = zlib.crc32(row, self._crc32)
        return row


def _columns_of(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in sorted(row)))


def _line(cells: Iterable[Cell]) -> bytes:
    line = csv.writer(_ECHO, lineterminator="\n").writerow(map(as_text, cells))
    return line.encode(errors="backslashreplace")


def _records(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Yields each row of a CSV file. One spans several lines if a quoted cell has line breaks."""
    parts, quotes = [], 0
    for line in lines:
        parts.append(line)
        quotes += line.count(b'"')
        if quotes % 2 == 0:
            yield b"".join(parts)
            parts.clear()
