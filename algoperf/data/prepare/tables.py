"""Writes the prepared form that `data/tables.py` reads."""

import fcntl
import itertools
import json
import shutil
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from algoperf.data.formats.tables import FORMAT_VERSION, INDEX_FILE, FilePart
from algoperf.data.prepare.common import Advance, Meter, require_room, size_of
from algoperf.errors import UsageError
from algoperf.storage.files import drafted, sync, write_json

_ALIGNMENT = 64
_PROGRESS = ".progress"

Entries: TypeAlias = dict[str, list[dict[str, Any]]]  # The parts of each split, as in the index.


class NewPart(NamedTuple):
    split: str
    name: str  # A split's parts are in the order of their names.
    # Names and arrays. Those that follow one another under one name are joined, so that a part
    # need not fit in memory. The first name has a row for each example.
    arrays: Iterable[tuple[str, np.ndarray]]


@dataclass(frozen=True, kw_only=True)
class Unit:
    """Raw files that are converted in one go. A later try skips the units that were finished."""

    name: str
    files: Sequence[Path]
    growth: float  # About how many bytes each of theirs becomes.
    convert: Callable[[Advance], Iterator[NewPart]]  # It advances by the bytes that it has read.

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    @property
    def stamp(self) -> list[Any]:
        stats = ((path.name, path.stat()) for path in self.files)
        return [FORMAT_VERSION, *([name, stat.st_size, stat.st_mtime_ns] for name, stat in stats)]


def is_whole(folder: Path) -> bool:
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
) -> None:
    """The index comes last, and only if `check` has passed it. So no run takes a part for all.

    With `then`, the parts of `units` are only scratch, from which it makes the units that count.
    """
    require_room({folder: int(sum(unit.growth * unit.size for unit in units)) - size_of(folder)})
    (folder / _PROGRESS).mkdir(parents=True, exist_ok=True)
    with (folder / _PROGRESS / "lock").open("w") as lock:
        _lock(lock, folder)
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
        write_json(folder / INDEX_FILE, index | ({"unofficial": unofficial} if unofficial else {}))
    shutil.rmtree(folder / _PROGRESS)


def _lock(lock: IO[str], folder: Path) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UsageError(f"Another command is preparing {folder}. Wait for it to end.") from None
    except OSError:
        pass  # Some network file systems have no locks.


def _convert_all(
    folder: Path, units: Sequence[Unit], threads: int, show_progress: Advance
) -> Entries:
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
