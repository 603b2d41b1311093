"""Writes CSV files, either whole or a row at a time."""

import contextlib
import csv
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO, TypeAlias

from algoperf.storage.files import replacing

Cell: TypeAlias = int | float | str | None
Row: TypeAlias = Mapping[str, Cell]


class Mark(NamedTuple):
    """Records where a log ended at some moment, so that a resume can cut it back to there."""

    columns: list[str]
    rows: int
    size: int


def as_text(cell: Cell) -> Cell:
    """Returns a cell with a quote before any text that a spreadsheet would run as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell


def write_csv(path: Path, rows: Iterable[Iterable[Cell]]) -> None:
    """Writes a whole file, which replaces any older one in a single step."""
    with replacing(path) as file:
        csv.writer(file, lineterminator="\n").writerows(map(as_text, row) for row in rows)


class CsvLog:
    """Appends rows to a CSV file. Only a row with a new column makes it rewrite the file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._columns: dict[str, None] = {}
        self._file: TextIO | None = None
        self._rows = 0

    def mark(self) -> Mark:
        """Waits until all rows are on the disk, and returns where the file ends now."""
        if self._file is None:
            return Mark([], 0, 0)
        os.fsync(self._file.fileno())
        return Mark(list(self._columns), self._rows, os.fstat(self._file.fileno()).st_size)

    def rewind(self, mark: Mark) -> None:
        """Drops the rows and columns that came after the mark.

        The file is simply truncated, unless it has gained a column or is shorter than it was.
        """
        if not mark.rows or not self._path.exists():
            self._path.unlink(missing_ok=True)
            return
        width, self._rows = len(mark.columns), mark.rows
        with self._path.open(encoding="utf-8", newline="", errors="replace") as file:
            rows = csv.reader(file)
            has_same_columns = next(rows, None) == list(map(as_text, mark.columns))
            if has_same_columns and self._path.stat().st_size >= mark.size:
                os.truncate(self._path, mark.size)
            else:
                kept_rows = [row[:width] for row in itertools.islice(rows, mark.rows)]
                self._rows = len(kept_rows)
                with replacing(self._path) as draft:
                    header = map(as_text, mark.columns)
                    csv.writer(draft, lineterminator="\n").writerows([header, *kept_rows])
        self._columns = dict.fromkeys(mark.columns)
        self._file = self._path.open("a", encoding="utf-8", newline="")

    def replace_rows(self, rows: Sequence[Row]) -> None:
        """Rewrites the file with just these rows, and goes on appending after them."""
        if not rows:
            self._path.unlink(missing_ok=True)
            return
        columns = list(dict.fromkeys(name for row in rows for name in sorted(row)))
        write_csv(self._path, [columns, *([row.get(name) for name in columns] for row in rows)])
        self.rewind(Mark(columns, len(rows), self._path.stat().st_size))

    def append(self, row: Row) -> None:
        if self._file is None or not row.keys() <= self._columns.keys():
            self._file = self._add_columns(sorted(row.keys() - self._columns.keys()))
        self._rows += 1
        cells = [as_text(row.get(column)) for column in self._columns]
        csv.writer(self._file, lineterminator="\n").writerow(cells)
        self._file.flush()

    def close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):  # A full disk was reported by the write.
                self._file.close()

    def _add_columns(self, names: list[str]) -> TextIO:
        """Rewrites the file with more columns on the right, and returns it open for appending."""
        with replacing(self._path) as draft:
            writer = csv.writer(draft, lineterminator="\n")
            writer.writerow(map(as_text, [*self._columns, *names]))
            if self._file is not None:
                with self._path.open(encoding="utf-8", newline="") as old_file:
                    rows = csv.reader(old_file)
                    next(rows)
                    writer.writerows(row + [""] * len(names) for row in rows)
        self.close()
        self._columns |= dict.fromkeys(names)
        return self._path.open("a", encoding="utf-8", newline="")
