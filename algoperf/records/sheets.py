"""Reads columns of numbers from a CSV, as a program wrote it or as a spreadsheet saved it again."""

import csv
import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from algoperf.errors import UsageError

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20
_SAFE_DECIMALS = 8
_NO_VALUE = re.compile(r"(?i)|-+|na|n/a|null|none|#[\w/]+[!?]?")
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{group}\d{{3}})+(\{mark}\d*)?")
    for mark, group in (".,", ",.")
}


@dataclass(frozen=True)
class Sheet:
    origin: str
    columns: dict[str, int]  # By name, in lower case.
    rows: list[list[str]]
    delimiter: str
    flaws: list[str]

    def numbers(self, names: Sequence[str], rows: slice = slice(None)) -> np.ndarray:
        """[names, rows], with NaN for an empty cell and for a column that is not there."""
        chosen = self.rows[rows]
        cells = [
            [row[at] for row in chosen] if at is not None else ["nan"] * len(chosen)
            for at in (self.columns.get(name.lower()) for name in names)
        ]
        try:
            if self.delimiter == ",":  # With any other, 1.234 could be a thousand and more.
                return np.array([[float(cell or "nan") for cell in column] for column in cells])
        except ValueError:
            pass
        mark = self._decimal_mark([_bare(cell) for column in cells for cell in column])
        return np.array(
            [[self._number(c, mark, n) for c in cs] for n, cs in zip(names, cells, strict=True)]
        )

    def _decimal_mark(self, cells: list[str]) -> str:
        """A mark that cannot be separating thousands is the decimal one."""
        marks = [
            mark
            for mark, other in (".,", ",.")
            if any(mark in cell and not _GROUPED[other].fullmatch(cell) for cell in cells)
        ]
        if len(marks) == 1:
            return marks[0]
        unclear = next((cell for cell in cells if "," in cell or "." in cell), None)
        if unclear is not None and (marks or self.delimiter != ","):
            raise UsageError(
                f"{self.origin}: it is not clear whether the point or the comma marks decimals, as "
                f"in {unclear!r:.40}. Save it with decimal points and no thousands separator."
            )
        return "."

    def _number(self, cell: str, mark: str, column: str) -> float:
        text = _bare(cell)
        if _NO_VALUE.fullmatch(text):
            return math.nan
        if _GROUPED[mark].fullmatch(text):
            text = text.replace("," if mark == "." else ".", "")
        text = text.replace(mark, ".")
        try:
            # As an exponent, so that 77.431% is the very same float as 0.77431.
            return float(f"{text}e-2" if cell.strip().endswith("%") else text)
        except ValueError:
            raise UsageError(
                f"{self.origin}: the column {column} has {cell!r:.40}, which is not a number. "
                "Mend the cell or remove its row."
            ) from None


def _bare(cell: str) -> str:
    return re.sub(r"""[\s'"=%]""", "", cell).replace("\N{MINUS SIGN}", "-")


def read_sheet(text: str, origin: str, needed: Sequence[str]) -> Sheet:
    """The header is the first line that names the first of the `needed` columns."""
    text = text.rstrip("\0\x1a")  # What a crash and an old editor leave at the end.
    lines = io.StringIO(text, newline=None)
    try:
        delimiter, header = _header(lines, needed[0])
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise UsageError(f"{origin} is not a CSV file ({error}). Restore or remove it.") from None
    columns = {name: at for at, name in enumerate(header)}
    if wrong := [name for name in needed if header.count(name.lower()) != 1]:
        if "\n" not in text.strip() and "\r" not in text.strip():  # Killed in its first line.
            return Sheet(origin, {}, [], delimiter, [])
        raise UsageError(
            f"{origin} must have one column named {wrong[0]}, but has "
            f"{header.count(wrong[0].lower())}. Restore the file, or remove it."
        )

    flaws, width = [], max(at for at, name in enumerate(header) if name) + 1
    rows = [row for row in rows if any(row) and (len(row) > 1 or row[0].strip())]
    if text.count(needed[0]) > 1:  # Two files were joined, each with its header.
        rows = [row for row in rows if _names(row) != header]
    whole = [row for row in rows if len(row) >= width and not any(row[len(header) :])]
    if len(whole) < len(rows):
        flaws.append(f"has {len(rows) - len(whole)} cut or ragged row(s), left out")
    # A spreadsheet may leave out the last newline. Our writers never do, unless they are killed.
    as_written = delimiter == "," and "\r" not in text and '"' not in text
    unended = as_written and whole and whole[-1] is rows[-1] and not text.endswith("\n")
    if unended and header[-1] in map(str.lower, needed) and _decimals(whole[-1]) < _SAFE_DECIMALS:
        if _looks_cut(whole):
            whole.pop()
            flaws.append("may be cut in its last row, left out; if it is whole, add a newline")
        else:
            flaws.append(f"ends in {whole[-1][-1]!r:.40} with no newline, which is taken as whole")
    return Sheet(origin, columns, whole, delimiter, flaws)


def _names(cells: list[str]) -> list[str]:
    return [cell.strip(" \xa0\ufeff").lower() for cell in cells]


def _header(lines: Iterator[str], key: str) -> tuple[str, list[str]]:
    for line in itertools.islice(lines, _MAX_TITLE_LINES + 1):
        for delimiter in _DELIMITERS:
            cells = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            if key.lower() in cells and sum(map(bool, cells)) > 1:
                return delimiter, cells
    return ",", []


def _decimals(row: list[str]) -> int:
    return len(row[-1].partition(".")[2])


def _looks_cut(rows: list[list[str]]) -> bool:
    """A word error rate of 0.0953 that is cut to 0.0 would be a hit."""
    *earlier, last = rows
    usual = max(map(_decimals, earlier), default=_SAFE_DECIMALS)
    return _decimals(last) < usual or not last[-1].strip("0.")
