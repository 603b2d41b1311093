"""Writes prepared tables, which `data/formats/tables.py` reads.

A table is a folder of binary files, called parts, with an index that lists the arrays in each. The
work is divided into units, which run in parallel and are not repeated after an interruption.
"""

import itertools
import json
import shutil
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from algoperf.data.formats.tables import FORMAT_VERSION, INDEX_FILE, FilePart
from algoperf.data.prepare.common import Advance, Meter, locked, require_room, size_of
from algoperf.errors import UsageError
from algoperf.storage.files import drafted, sync, write_json

_ALIGNMENT = 64
_PROGRESS = ".progress"

Entries: TypeAlias = dict[str, list[dict[str, Any]]]  # The parts of each split, as in the index.


class NewPart(NamedTuple):
    """The content of one part that is about to be written."""

    split: str
    name: str  # A split's parts are in the order of their names.
    # Consecutive arrays with the same name are joined, so a part need not fit in memory. The first
    # name's arrays must have one row for each example.
    arrays: Iterable[tuple[str, np.ndarray]]


@dataclass(frozen=True, kw_only=True)
class Unit:
    """A unit of work: raw files that are converted together. A later try skips finished units."""

    name: str
    files: Sequence[Path]
    growth: float  # This estimates the bytes written for each byte of the raw files.
    convert: Callable[[Advance], Iterator[NewPart]]  # It reports progress in raw bytes read.

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    @property
    def stamp(self) -> list[Any]:
        """Returns a value that changes if any raw file does, so that stale work is not kept."""
        stats = ((path.name, path.stat()) for path in self.files)
        return [FORMAT_VERSION, *([name, stat.st_size, stat.st_mtime_ns] for name, stat in stats)]


def is_whole(folder: Path) -> bool:
    """Returns whether a folder holds a finished table."""
    return (folder / INDEX_FILE).is_file()


def write(
    folder: Path,
    dataset: str,
    units: Sequence[Unit],
    check: Callable[[Entries], None],
    threads: int,
    meter: Meter,
    second_stage: Callable[[Sequence[FilePart]], Sequence[Unit]] | None = None,
    unofficial: Sequence[str] = (),
    sources: Sequence[object] = (),
) -> None:
    """Converts the units into parts in `folder`, and then writes the index.

    The index comes last, and only if `check` accepts the splits, so that no run reads an unfinished
    table. With a `second_stage`, the parts of `units` are temporary, and that function turns them
    into the units whose parts are kept. `sources` says where the raw files came from. It goes into
    the index for people to read, and is no part of the data's identity.
    """
    require_room({folder: int(sum(unit.growth * unit.size for unit in units)) - size_of(folder)})
    with locked(folder, folder / _PROGRESS / "lock"):
        if second_stage:
            scratch = folder / _PROGRESS / "scratch"
            (scratch / _PROGRESS).mkdir(parents=True, exist_ok=True)
            show_progress = meter(f"Reading {dataset}", sum(unit.size for unit in units), "bytes")
            entries = itertools.chain(
                *_convert_all(scratch, units, threads, show_progress).values()
            )
            units = second_stage([FilePart(scratch, entry, None) for entry in entries])
        show_progress = meter(f"Preparing {dataset}", sum(unit.size for unit in units), "bytes")
        splits = _convert_all(folder, units, threads, show_progress)
        check(splits)
        sync(folder)
        index = {"format_version": FORMAT_VERSION, "dataset": dataset, "splits": splits}
        remarks = {"unofficial": unofficial, "sources": sources}
        write_json(
            folder / INDEX_FILE, index | {key: item for key, item in remarks.items() if item}
        )
    shutil.rmtree(folder / _PROGRESS)


def _convert_all(
    folder: Path, units: Sequence[Unit], threads: int, show_progress: Advance
) -> Entries:
    """Converts the units in parallel, and returns the index entries of each split.

    When one unit fails, the others stop the next time that they report progress.
    """
    has_failed, lock = threading.Event(), threading.Lock()

    def advance(count: int) -> None:
        if has_failed.is_set():
            raise CancelledError
        with lock:
            show_progress(count)

    with ThreadPoolExecutor(threads) as pool:
        try:
            futures = [pool.submit(_convert, folder, unit, advance) for unit in units]
            entries = [entry for future in as_completed(futures) for entry in future.result()]
        finally:
            has_failed.set()
    splits: Entries = {}
    for entry in sorted(entries, key=lambda entry: entry["file"]):
        splits.setdefault(entry.pop("split"), []).append(entry)
    return splits


def _convert(folder: Path, unit: Unit, advance: Advance) -> list[dict[str, Any]]:
    """Converts one unit unless an earlier try finished it, and returns its index entries."""
    advance(0)
    progress_file, stamp = folder / _PROGRESS / f"{unit.name}.json", unit.stamp
    if (entries := _finished_parts(progress_file, stamp)) is not None:
        advance(unit.size)
        return entries
    progress_file.unlink(missing_ok=True)
    try:
        entries = [_write_part(folder, part) for part in unit.convert(advance)]
    except OSError as error:
        raise UsageError(
            f"{unit.files[0]} cannot be converted into {folder}: {error}. Mend that, and run the "
            "command again: it goes on where it stopped."
        ) from None
    write_json(progress_file, {"stamp": stamp, "parts": entries})
    return entries


def _finished_parts(progress_file: Path, stamp: list[Any]) -> list[dict[str, Any]] | None:
    """Returns the index entries from an earlier try at a unit, or None if they are not valid."""
    try:
        progress = json.loads(progress_file.read_bytes())
        parts = (
            (progress_file.parents[1] / part["file"], part["bytes"]) for part in progress["parts"]
        )
        is_current = progress["stamp"] == stamp and all(
            path.stat().st_size == size for path, size in parts
        )
    except (OSError, ValueError, KeyError):
        return None
    return progress["parts"] if is_current else None


def _write_part(folder: Path, part: NewPart) -> dict[str, Any]:
    """Writes the arrays of a part to one file, each aligned, and returns its index entry."""
    path, checksum = folder / f"{part.split}-{part.name}.bin", 0
    arrays: dict[str, dict[str, Any]] = {}
    with drafted(path) as file:
        for name, chunks in itertools.groupby(part.arrays, lambda pair: pair[0]):
            file.write(gap := bytes(-file.tell() % _ALIGNMENT))
            checksum, offset, rows = zlib.crc32(gap, checksum), file.tell(), 0
            for _, chunk in chunks:
                array = np.ascontiguousarray(chunk, chunk.dtype.newbyteorder("<"))
                file.write(content := array.reshape(-1).view(np.uint8).data)
                checksum, rows = zlib.crc32(content, checksum), rows + len(array)
                shape = [rows, *array.shape[1:]]
                arrays[name] = {"dtype": array.dtype.str, "shape": shape, "offset": offset}
        size = file.tell()
    examples = next(iter(arrays.values()))["shape"][0]
    entry = {"split": part.split, "file": path.name, "rows": examples, "bytes": size}
    return entry | {"crc32": checksum, "arrays": arrays}
