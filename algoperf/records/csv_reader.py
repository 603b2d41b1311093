"""Reads columns of numbers from a CSV file, even one that a spreadsheet has saved again."""

import contextlib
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
_MAX_CELL_CHARACTERS = 1 << 30
_SAFE_DECIMALS = 8  # A last cell with this many decimals is trusted, even if it was cut.
_NO_VALUE = re.compile(r"(?i)|-+|na|n/a|null|none|#[\w/]+[!?]?")
_NOT_FINITE = re.compile(rf"{_NO_VALUE.pattern}|[-+]?(nan|inf|infinity)")
# For each decimal mark, this matches a number whose thousands are separated by the other mark.
_WITH_THOUSANDS = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{group}\d{{3}})+(\{mark}\d*)?")
    for mark, group in (".,", ",.")
}


@dataclass(frozen=True)
class Sheet:
    """The cells of a CSV file as text, from which columns can be read as numbers."""

    origin: str  # Names the file in messages.
    header: list[str]  # The column names, in lower case.
    cells: list[str]  # All rows in one flat list. Each row is as long as the header.
    delimiter: str
    flaws: list[str]  # Remarks for the report, each to follow the name of the trial.

    def numbers(self, names: Sequence[str], last_row_only: bool = False) -> np.ndarray:
        """Returns the named columns as an array with the shape [names, rows].

        An empty cell, and every cell of a column that the file lacks, becomes NaN.
        """
        width = len(self.header) or 1
        cells = self.cells[-width:] if last_row_only else self.cells
        columns = [
            cells[self.header.index(name) :: width]
            if name in self.header
            else ["nan"] * (len(cells) // width)
            for name in map(str.lower, names)
        ]
        # This fast path needs commas as the delimiter. With any other, "1.234" could mean 1234.
        if self.delimiter == ",":
            with contextlib.suppress(ValueError):
                values = np.fromiter(map(float, itertools.chain(*columns)), float)
                return values.reshape(len(names), len(columns[0]))
        mark = self._decimal_mark(
            [_strip_formatting(cell) for column in columns for cell in column]
        )
        return np.array(
            [
                [self._parse_number(cell, mark, name) for cell in column]
                for name, column in zip(names, columns, strict=True)
            ]
        )

    def final_gap(self, name: str) -> int:
        """Returns how many rows at the end have an empty, NaN or infinite cell in a column."""
        column = self.cells[self.header.index(name) :: len(self.header)]
        cells = map(_strip_formatting, reversed(column))
        return len(list(itertools.takewhile(_NOT_FINITE.fullmatch, cells)))

    def _decimal_mark(self, cells: list[str]) -> str:
        """Returns "." or ",", whichever marks decimals in these cells, or refuses if it is unclear.

        A mark is the decimal one if some cell has it where it cannot be separating thousands.
        """
        marks = [
            mark
            for mark, other_mark in (".,", ",.")
            if any(
                mark in cell and not _WITH_THOUSANDS[other_mark].fullmatch(cell) for cell in cells
            )
        ]
        if len(marks) == 1:
            return marks[0]
        unclear_cell = next((cell for cell in cells if "," in cell or "." in cell), None)
        if unclear_cell is not None and (marks or self.delimiter != ","):
            raise UsageError(
                f"{self.origin}: it is not clear whether the point or the comma marks decimals, as "
                f"in {unclear_cell!r:.40}. Save it with decimal points and no thousands separator."
            )
        return "."

    def _parse_number(self, cell: str, mark: str, column: str) -> float:
        text = _strip_formatting(cell)
        if _NO_VALUE.fullmatch(text):
            return math.nan
        if _WITH_THOUSANDS[mark].fullmatch(text):
            text = text.replace("," if mark == "." else ".", "")
        text = text.replace(mark, ".")
        try:
            # An exponent, unlike a division, makes 77.431% exactly the same float as 0.77431.
            return float(f"{text}e-2" if cell.strip().endswith("%") else text)
        except ValueError:
            raise UsageError(
                f"{self.origin}: the column {column} has {cell!r:.40}, which is not a number. "
                "Mend the cell or remove its row."
            ) from None


def _strip_formatting(cell: str) -> str:
    """Removes the spaces, quotes, `=` and `%` that a spreadsheet may put around a number."""
    return re.sub(r"""[\s'"=%]""", "", cell).replace("\N{MINUS SIGN}", "-")


@contextlib.contextmanager
def long_cells_allowed() -> Iterator[None]:
    """Lifts for a while the csv module's limit of 128 KiB to a cell, which an array can exceed."""
    usual_limit = csv.field_size_limit(_MAX_CELL_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(usual_limit)


def read_sheet(text: str, origin: str, needed: Sequence[str]) -> Sheet:
    """Splits CSV text into a sheet, which must have exactly one of each `needed` column.

    The header is the first line that names the first needed column, so titles may come before it.
    """
    needed = [name.lower() for name in needed]
    try:
        return _read_plain(text, origin, needed) or _read_edited(text, origin, needed)
    except csv.Error as error:
        raise UsageError(f"{origin} is not a CSV file ({error}). Restore or remove it.") from None


def _read_plain(text: str, origin: str, needed: list[str]) -> Sheet | None:
    """Reads a complete, rectangular file with no quoting, or returns None for any other file.

    The harness writes such files. They only need splitting, which is twice as fast as parsing.
    """
    if not text.endswith("\n") or '"' in text or "\r" in text:
        return None
    header_line, *lines, _ = text.split("\n")
    header, commas = header_line.split(","), header_line.count(",")
    if (
        header_line != header_line.lower()
        or any(header.count(name) != 1 for name in needed)
        or set(map(str.count, lines, itertools.repeat(","))) != {commas}
        or "," * commas in lines
        or header_line in lines
    ):
        return None
    return Sheet(origin, header, ",".join(lines).split(","), ",", [])


@long_cells_allowed()
def _read_edited(text: str, origin: str, needed: list[str]) -> Sheet:
    """Reads a file that may have been edited or cut short, and lists its flaws in the sheet."""
    text = text.rstrip("\0\x1a")  # A crash can leave NULs at the end, and an old editor a Ctrl-Z.
    lines = io.StringIO(text, newline=None)
    delimiter, header = _find_header(lines, needed[0])
    if bad_names := [name for name in needed if header.count(name) != 1]:
        if len(text.strip().splitlines()) < 2:  # The run was killed while writing the header.
            return Sheet(origin, [], [], delimiter, [])
        raise UsageError(
            f"{origin} must have one column named {bad_names[0]}, but has "
            f"{header.count(bad_names[0])}. Restore the file, or remove it."
        )
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    data_rows = [row for row in rows if "".join(row).strip() and _column_names(row) != header]
    # A cut can end a quoted cell, but not one that has swallowed later lines or its whole row.
    last_row = data_rows[-1] if data_rows else []
    if text.count('"') % 2 and last_row and (len(last_row) == 1 or "\n" in last_row[-1].strip()):
        raise csv.Error("a quotation mark is never closed")

    width = max(index for index, name in enumerate(header) if name) + 1
    if len(data_rows) > 1 and max(map(header.index, needed)) < len(data_rows[0]):
        width = min(width, len(data_rows[0]))  # Someone added a heading, and no cells below it.
    whole_rows = [row for row in data_rows if len(row) >= width and not any(row[len(header) :])]
    cut_count = len(data_rows) - len(whole_rows)
    flaws = [f"has {cut_count} cut or ragged row(s), left out"] if cut_count else []

    # A spreadsheet may leave out the last newline. The harness does so only if it is killed.
    is_from_harness = delimiter == "," and "\r" not in text and '"' not in text
    lacks_last_newline = (
        whole_rows and whole_rows[-1] is data_rows[-1] and not text.endswith(("\n", "\r"))
    )
    if (
        lacks_last_newline
        and header[-1] in needed
        and _last_cell_decimals(whole_rows[-1]) < _SAFE_DECIMALS
    ):
        if is_from_harness and _looks_cut(whole_rows):
            whole_rows.pop()
            flaws.append("may be cut in its last row, left out; if it is whole, add a newline")
        elif is_from_harness or _looks_cut(whole_rows):
            flaws.append(
                f"ends in {whole_rows[-1][-1]!r:.40} with no newline, which is taken as whole"
            )
    elif lacks_last_newline and is_from_harness and _is_shorter_than_above(whole_rows):
        flaws.append(f"ends in {last_row[-1]!r:.40} with no newline, so later evals may be lost")
    cells = [cell for row in whole_rows for cell in row[:width]]
    return Sheet(origin, header[:width], cells, delimiter, flaws)


def _column_names(cells: list[str]) -> list[str]:
    return [cell.strip(" \xa0\ufeff").lower() for cell in cells]


def _find_header(lines: Iterator[str], key: str) -> tuple[str, list[str]]:
    """Consumes lines up to the header that names `key`, and returns its delimiter and names."""
    for line in itertools.islice(lines, _MAX_TITLE_LINES + 1):
        for delimiter in _DELIMITERS:
            cells = _column_names(
                next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            )
            if key in cells and sum(map(bool, cells)) > 1:
                return delimiter, cells
    return ",", []


def _last_cell_decimals(row: list[str]) -> int:
    return len(row[-1].partition(".")[2])


def _is_shorter_than_above(rows: list[list[str]]) -> bool:
    """Returns whether the last cell is clearly shorter than the one above it, or has none above."""
    if len(rows) < 2:
        return True
    cell_above, last_cell = rows[-2][-1], rows[-1][-1]
    usual_variation = 2 if "." in cell_above else 0  # A float is written with 15 to 17 digits.
    return len(last_cell) < len(cell_above) - usual_variation


def _looks_cut(rows: list[list[str]]) -> bool:
    """Returns whether the last cell seems to have lost digits, compared with the cells above it.

    This matters because a word error rate of 0.0953 that is cut to 0.0 would reach its target.
    """
    *earlier_rows, last_row = rows
    usual_decimals = max(map(_last_cell_decimals, earlier_rows), default=_SAFE_DECIMALS)
    return _last_cell_decimals(last_row) < usual_decimals or not last_row[-1].strip("0.")
