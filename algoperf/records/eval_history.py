"""Stores the eval rows that all of a trial's checkpoints share, so that each is stored only once.

The rows are lines of JSON in evals.jsonl. A checkpoint holds only a `mark`: how many rows it has,
and their checksum. eval_measurements.csv has the same rows, so either file can mend the other.
"""

import contextlib
import csv
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import logging

from algoperf.records.csv_writer import Row, as_text, table_lines
from algoperf.records.evals import FILE_NAME as CSV_FILE
from algoperf.records.kept_file import KeptFile
from algoperf.storage.files import replacing_bytes

FILE_NAME = "evals.jsonl"


class EvalHistory:
    """Collects a trial's eval rows, and appends them to evals.jsonl when a checkpoint is made."""

    def __init__(self, folder: Path, earlier_rows: Iterable[Row]) -> None:
        self.file = KeptFile(folder / FILE_NAME)
        self._unwritten_lines: list[bytes] = []
        self._count, self._digest = 0, hashlib.sha256()
        self._names: dict[str, None] = {}
        for row in earlier_rows:
            self.add(row)

    def add(self, row: Row) -> None:
        self._unwritten_lines.append(line := _line(row))
        self._count += 1
        self._digest.update(line)
        self._names |= dict.fromkeys(row)

    def mark(self) -> dict[str, Any]:
        """Puts all rows on the disk, and returns what `read_rows` needs to get them back."""
        if self.file.is_started:
            self.file.append(b"".join(self._unwritten_lines))
            self.file.sync()
        else:
            self.file.start(self._unwritten_lines)
        self._unwritten_lines.clear()
        return {"rows": self._count, "sha256": self._digest.hexdigest(), "names": list(self._names)}


def read_rows(folder: Path, mark: Mapping[str, Any]) -> list[Row] | None:
    """Returns the rows up to a mark, or None if neither of the trial's two files has them whole."""
    for all_rows in (_json_rows(folder), _csv_rows(folder, mark["names"])):
        with contextlib.suppress(FileNotFoundError, ValueError, csv.Error, RecursionError):
            rows = list(itertools.islice(all_rows, mark["rows"]))
            if hashlib.sha256(b"".join(map(_line, rows))).hexdigest() == mark["sha256"]:
                return rows
    return None


def mend_csv(folder: Path, rows: Sequence[Row]) -> None:
    """Writes a finished trial's eval_measurements.csv again, unless it has just these rows."""
    path, content = folder / CSV_FILE, b"".join(table_lines(rows))
    if rows and not (path.is_file() and path.read_bytes() == content):
        with replacing_bytes(path) as file:
            file.write(content)
        logging.warning("%s was changed or removed, and is restored from the checkpoint.", path)


def _line(row: Row) -> bytes:
    return f"{json.dumps(row)}\n".encode()


def _json_rows(folder: Path) -> Iterator[Row]:
    with (folder / FILE_NAME).open("rb") as file:
        yield from map(json.loads, file)


def _csv_rows(folder: Path, names: Sequence[str]) -> Iterator[Row]:
    """Yields the rows of eval_measurements.csv with the types and the order of keys they had."""
    with (folder / CSV_FILE).open(encoding="utf-8", errors="replace", newline="") as file:
        for cells in csv.DictReader(file):
            texts = {name: cells.get(str(as_text(name))) for name in names}
            yield {
                name: int(text) if text.lstrip("-").isdecimal() else float(text)
                for name, text in texts.items()
                if text
            }
