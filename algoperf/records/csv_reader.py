"""Reads columns of numbers from a CSV, as a program wrote it or as a spreadsheet saved it again."""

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
_SAFE_DECIMALS = 8
_NO_VALUE = re.compile(r"(?i)|-+|na|n/a|null|none|#[\w/]+[!?]?")
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{group}\d{{3}})+(\{mark}\d*)?")
    for mark, group in (".,", ",.")
}


@dataclass(frozen=True)
class Sheet:
    origin: str
    header: list[str]  # In lower case.
    cells: list[str]  # Row after row, each as long as the header.
    delimiter: str
    flaws: list[str]

    def numbers(self, names: Sequence[str], last_row_only: bool = False) -> np.ndarray:
        """[names, rows], with NaN for an empty cell and for a column that is not there."""
        width = len(self.header) or 1
        chosen = self.cells[-width:] if last_row_only else self.cells
        cells = [
            chosen[self.header.index(name) :: width]
            if name in self.header
            else ["nan"] * (len(chosen) // width)
            for name in map(str.lower, names)
        ]
        if self.delimiter == ",":  # With any other, 1.234 could be a thousand and more.
            with contextlib.suppress(ValueError):
                values = np.fromiter(map(float, itertools.chain(*cells)), float)
                return values.reshape(len(names), len(cells[0]))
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
    needed = [name.lower() for name in needed]
    try:
        return _as_written(text, origin, needed) or _as_saved(text, origin, needed)
    except csv.Error as error:
        raise UsageError(f"{origin} is not a CSV file ({error}). Restore or remove it.") from None


def _as_written(text: str, origin: str, needed: list[str]) -> Sheet | None:
    """A whole, plain and rectangular file needs only splitting, which is twice as fast."""
    if not text.endswith("\n") or '"' in text or "\r" in text:
        return None
    first, *lines, _ = text.split("\n")
    header, commas = first.split(","), first.count(",")
    if (
        first != first.lower()
        or any(header.count(name) != 1 for name in needed)
        or set(map(str.count, lines, itertools.repeat(","))) != {commas}
        or "," * commas in lines
        or first in lines
    ):
        return None
    return Sheet(origin, header, ",".join(lines).split(","), ",", [])


def _as_saved(text: str, origin: str, needed: list[str]) -> Sheet:
    text = text.rstrip("\0\x1a")  # What a crash and an old editor leave at the end.
    lines = io.StringIO(text, newline=None)
    delimiter, header = _header(lines, needed[0])
    if wrong := [name for name in needed if header.count(name) != 1]:
        if len(text.strip().splitlines()) < 2:  # Killed in its first line.
            return Sheet(origin, [], [], delimiter, [])
        raise UsageError(
            f"{origin} must have one column named {wrong[0]}, but has {header.count(wrong[0])}. "
            "Restore the file, or remove it."
        )
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    filled = [row for row in rows if "".join(row).strip() and _names(row) != header]
    if text.count('"') % 2 and filled and "\n" in filled[-1][-1].strip():
        raise UsageError(f"{origin} has a quotation mark that is never closed. Remove it.")

    width = max(at for at, name in enumerate(header) if name) + 1
    if len(filled) > 1 and max(map(header.index, needed)) < len(filled[0]):
        width = min(width, len(filled[0]))  # Someone added a heading, and no cells below it.
    whole = [row for row in filled if len(row) >= width and not any(row[len(header) :])]
    cut = len(filled) - len(whole)
    flaws = [f"has {cut} cut or ragged row(s), left out"] if cut else []

    # A spreadsheet may leave out the last newline. Our writers never do, unless they are killed.
    is_ours = delimiter == "," and "\r" not in text and '"' not in text
    unended = whole and whole[-1] is filled[-1] and not text.endswith(("\n", "\r"))
    if unended and header[-1] in needed and _decimals(whole[-1]) < _SAFE_DECIMALS:
        if is_ours and _looks_cut(whole):
            whole.pop()
            flaws.append("may be cut in its last row, left out; if it is whole, add a newline")
        elif is_ours or _looks_cut(whole):
            flaws.append(f"ends in {whole[-1][-1]!r:.40} with no newline, which is taken as whole")
    cells = [cell for row in whole for cell in row[:width]]
    return Sheet(origin, header[:width], cells, delimiter, flaws)


def _names(cells: list[str]) -> list[str]:
    return [cell.strip(" \xa0\ufeff").lower() for cell in cells]


def _header(lines: Iterator[str], key: str) -> tuple[str, list[str]]:
    for line in itertools.islice(lines, _MAX_TITLE_LINES + 1):
        for delimiter in _DELIMITERS:
            cells = _names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            if key in cells and sum(map(bool, cells)) > 1:
                return delimiter, cells
    return ",", []


def _decimals(row: list[str]) -> int:
    return len(row[-1].partition(".")[2])


def _looks_cut(rows: list[list[str]]) -> bool:
    """A word error rate of 0.0953 that is cut to 0.0 would be a hit."""
    *earlier, last = rows
    usual = max(map(_decimals, earlier), default=_SAFE_DECIMALS)
    return _decimals(last) < usual or not last[-1].strip("0.")
