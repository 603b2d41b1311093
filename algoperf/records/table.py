"""Writes CSV files: whole, or by a row at a constant cost."""

import csv
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TextIO, TypeAlias

from algoperf.records.files import replacing

Cell: TypeAlias = int | float | str | None
Row: TypeAlias = Mapping[str, Cell]


def as_text(cell: Cell) -> Cell:
    """Keeps a spreadsheet from running text as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell


def write_csv(path: Path, rows: Iterable[Iterable[Cell]]) -> None:
    with replacing(path) as file:
        csv.writer(file, lineterminator="\n").writerows(map(as_text, row) for row in rows)


class CsvLog:
    """Appends each row as it comes. Only a row with a new column has the file written anew."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._columns: dict[str, None] = {}
        self._file: TextIO | None = None

    def append(self, row: Row) -> None:
        if self._file is None or not row.keys() <= self._columns.keys():
            self._file = self._add_columns(sorted(row.keys() - self._columns.keys()))
        cells = [as_text(row.get(column)) for column in self._columns]
        csv.writer(self._file, lineterminator="\n").writerow(cells)
        self._file.flush()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _add_columns(self, names: list[str]) -> TextIO:
        with replacing(self._path) as draft:
            writer = csv.writer(draft, lineterminator="\n")
            writer.writerow(map(as_text, [*self._columns, *names]))
            if self._file is not None:
                with self._path.open(encoding="utf-8", newline="") as old:
                    rows = csv.reader(old)
                    next(rows)
                    writer.writerows(row + [""] * len(names) for row in rows)
        self.close()
        self._columns |= dict.fromkeys(names)
        return self._path.open("a", encoding="utf-8", newline="")
