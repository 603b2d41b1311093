"""Converts Criteo's click logs from text: counts become logarithms, and categories are hashed."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import logging

from algoperf.data.datasets import criteo
from algoperf.data.prepare import delimited_text
from algoperf.data.prepare.common import Advance
from algoperf.data.prepare.tables import NewPart, Unit
from algoperf.errors import UsageError
from algoperf.storage.paths import names_in

ROWS = {"train": criteo.TRAIN_ROWS, "last_day": criteo.TEST_ROWS + criteo.VALIDATION_ROWS}
ROWS_PER_PART = 5_000_000  # This is the size of the benchmark's files, which training shuffles.

_LAST_DAY = 23
_RAW_NAME = re.compile(r"day_(1?\d|2[0-3])(?:_(\d+))?(\.gz)?")
_K = 0x9AE16A3B2F90404F  # FarmHash calls this constant k2.


def fingerprint(first: np.ndarray, suffix: bytes) -> np.ndarray:
    """Returns FarmHash's Fingerprint64 of many strings of 9 to 15 bytes that end alike.

    `first` holds each string's first 8 bytes as a little-endian uint64, and `suffix` is the rest.
    """

    def rotated(x: np.ndarray, bits: int) -> np.ndarray:
        return x >> bits | x << 64 - bits

    def mixed(x: np.ndarray) -> np.ndarray:
        return x ^ x >> 47

    m, extra = np.uint64(_K + 2 * (8 + len(suffix))), 8 * len(suffix)
    last = first >> extra | np.uint64(int.from_bytes(suffix, "little") << 64 - extra)
    a = first + np.uint64(_K)
    c, d = rotated(last, 37) * m + a, (rotated(a, 25) + last) * m
    return mixed((d ^ mixed((c ^ d) * m)) * m) * m


def _log_count(column: Any) -> np.ndarray:
    """Returns log(1 + count), where a missing or negative count is taken as 0."""
    return np.log1p(np.maximum(column.fill_null(0).to_numpy(), 0))


def _hash_category(number: int, column: Any) -> np.ndarray:
    """Returns the ids of the categorical feature `number`, hashed as the benchmark hashes them."""
    import pyarrow

    padded = column.fill_null(b"00000000").cast(pyarrow.binary(8))
    digits = np.frombuffer(padded.buffers()[1], np.uint8, 8 * len(padded), 8 * padded.offset)
    # Any other spelling, such as upper case, would silently hash to a different id.
    if not ((digits - ord("0") < 10) | (digits - ord("a") < 6)).all():
        raise ValueError("a category is not in lower-case hexadecimal")
    return fingerprint(digits.view("<u8"), b"%d" % number) % np.uint64(criteo.ID_COUNTS[number])


_TEXT_FORMAT = delimited_text.TextFormat(
    "\t",
    [
        delimited_text.whole_numbers(0, 1),
        *[delimited_text.ColumnType("int64", "a whole number", _log_count)] * criteo.NUMBERS,
        *(
            delimited_text.ColumnType(
                "binary", "8 lower-case hexadecimal digits", functools.partial(_hash_category, n)
            )
            for n in range(criteo.CATEGORIES)
        ),
    ],
    missing=("", "-1"),
)


def find(folder: Path) -> list[Unit]:
    """Returns a unit of work for each day in a folder.

    A day is one file, or the numbered pieces that the reference cuts it into.
    """
    matches = [match for name in names_in(folder) if (match := _RAW_NAME.fullmatch(name))]
    days = sorted({int(match[1]) for match in matches})
    if days and (len(days) < 2 or _LAST_DAY not in days):
        raise UsageError(
            f"{folder} has only day {', '.join(map(str, days))}. It needs day_{_LAST_DAY}, which "
            "is test and validation, and an earlier one to train on."
        )
    if days and (absent_days := [day for day in range(_LAST_DAY) if day not in days]):
        message = "%s lacks day %s. Days cannot be added later, so stop now if more are to come."
        logging.warning(message, folder, ", ".join(map(str, absent_days)))
    units = []
    for day in days:
        files = _files_of([match for match in matches if int(match[1]) == day], folder)
        growth = 2.1 if files[0].suffix == ".gz" else 0.7
        convert = functools.partial(_parts, day, files)
        units.append(Unit(name=f"day_{day}", files=files, growth=growth, convert=convert))
    return units


def _files_of(matches: Sequence[re.Match[str]], folder: Path) -> list[Path]:
    """Returns one day's whole file if it is there, and otherwise its pieces in order."""
    # A gzipped file sorts after its plain copy and replaces it here, because only gzip can show
    # that a file is complete.
    pieces = {match[2] and int(match[2]): folder / match[0] for match in matches}
    if None in pieces:
        return [pieces[None]]
    for number in range(len(pieces)):
        if number not in pieces:
            raise UsageError(f"{folder} lacks day_{matches[0][1]}_{number:02}. Restore it.")
    return [pieces[number] for number in range(len(pieces))]


def _parts(day: int, files: Sequence[Path], advance: Advance) -> Iterator[NewPart]:
    """Yields one day's rows as parts of at most ROWS_PER_PART rows."""
    split = "last_day" if day == _LAST_DAY else "train"
    numbered = _with_part_numbers(rows for path in files for rows in _rows(path, advance))
    for number, chunks in itertools.groupby(numbered, lambda pair: pair[0]):
        yield NewPart(split, f"{day:02}-{number:04}", (("rows", rows) for _, rows in chunks))


def _rows(path: Path, advance: Advance) -> Iterator[np.ndarray]:
    """Yields a file's converted rows, a block at a time."""
    with path.open("rb") as file:
        bytes_read = 0
        for columns in delimited_text.read_columns(file, path, _TEXT_FORMAT):
            # Ids above 2^24 lose their low bits here, as the benchmark's do.
            yield np.array(columns, np.float32).T
            advance(file.tell() - bytes_read)
            bytes_read = file.tell()
    if not bytes_read:
        raise UsageError(f"{path} has no rows. Get it again.")


def _with_part_numbers(blocks: Iterator[np.ndarray]) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each block of rows with the number of its part, cutting it where a part ends."""
    count = 0
    for rows in blocks:
        while len(rows):
            number, filled = divmod(count, ROWS_PER_PART)
            head, rows = np.split(rows, [ROWS_PER_PART - filled])
            count += len(head)
            yield number, head
