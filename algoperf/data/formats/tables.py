"""Reads the prepared form of a data set: arrays in files that are mapped from disk.

`index.json` lists the *parts* of each split. A part is one file of raw little-endian arrays, and
the index has the type, shape and offset of each array. A *table* is a source whose examples are the
rows of some parts. `prepare/tables.py` writes this format.
"""

import abc
import copy
import itertools
import json
import math
import mmap
import os
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from algoperf.data.options import DataOptions
from algoperf.data.pipeline.request import Ready, Request
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.data.source import Arrays, Load, Source, Splits, checksum_of
from algoperf.errors import UsageError, require_format
from algoperf.storage.bucket import Download, ObjectInfo
from algoperf.storage.paths import BucketPath, Location, require_folder
from algoperf.storage.spill import SpillFile

FORMAT_VERSION = 1
FOLDER, INDEX_FILE = "prepared", "index.json"

_MAX_INDEX_BYTES = 64 << 20
_PART_NAME = re.compile(r"\w[\w.-]*\.bin")
_MIN_ROWS_AHEAD = 1024
REPAIR_ADVICE = "Copy it again, or delete its folder and run `algoperf data prepare`."


class Part(abc.ABC):
    """Some named arrays that together hold `rows` consecutive examples of a split."""

    rows: int
    checksum: int
    shapes: Mapping[str, tuple[int, ...]]
    is_remote = False

    @abc.abstractmethod
    def request(self) -> Request[Arrays]:
        """Asks for all of the part's arrays. In a bucket, this starts the file's download."""

    @abc.abstractmethod
    def request_rows(self, name: str, rows: range | None = None) -> Request[np.ndarray]:
        """Asks for consecutive rows of one array, or for all its rows. Nothing else is read."""

    def problem(self) -> str | None:
        """Returns a message if the part is unreadable or fails its checksum, and otherwise None."""
        return None


class MemoryPart(Part):
    """A part whose arrays are in memory, as those of fake data are."""

    def __init__(self, rows: int, arrays: Arrays) -> None:
        self.rows, self.checksum, self._arrays = rows, checksum_of(*arrays.values()), arrays
        self.shapes = {name: array.shape for name, array in arrays.items()}

    def request(self) -> Request[Arrays]:
        return Ready(self._arrays)

    def request_rows(self, name: str, rows: range | None = None) -> Request[np.ndarray]:
        array = self._arrays[name]
        return Ready(array if rows is None else array[rows.start : rows.stop])


class FilePart(Part):
    """A part in a file, on disk or in a bucket. `entry` is its description in the index.

    The file is mapped anew for each load, so a run keeps neither the file nor its pages open.
    """

    def __init__(self, folder: Location, entry: Mapping[str, Any], info: ObjectInfo | None) -> None:
        if not _PART_NAME.fullmatch(entry["file"]):
            raise ValueError(f"{entry['file']!r} is not a valid file name for a part")
        self.path, self._info = folder / entry["file"], info
        self.is_remote = isinstance(folder, BucketPath)
        self.rows, self.checksum, self._size = (
            int(entry[key]) for key in ("rows", "crc32", "bytes")
        )
        arrays = entry["arrays"].items()
        self.shapes = {name: tuple(map(int, array["shape"])) for name, array in arrays}
        self._layouts = {
            name: (np.dtype(array["dtype"]), int(array["offset"])) for name, array in arrays
        }
        if self.rows < 1 or all(shape[:1] != (self.rows,) for shape in self.shapes.values()):
            raise ValueError(f"{entry['file']} has no array of {self.rows} rows")
        for name, (dtype, offset) in self._layouts.items():
            end = offset + dtype.itemsize * math.prod(self.shapes[name])
            if dtype.kind not in "iufc" or not 0 <= offset <= end <= self._size:
                raise ValueError(f"{entry['file']} cannot hold its array {name}")

    def require_whole(self) -> None:
        """Raises `UsageError` unless the file exists and has the size that the index gives."""
        if isinstance(self.path, Path):
            self._require_size(
                self.path.stat().st_size if self.path.is_file() else None, self._size
            )
        else:
            self._require_size(self._info and self._info.size, self._size)

    def request(self) -> Request[Arrays]:
        return _ArraysRequest(self, self._start_download())

    def request_rows(self, name: str, rows: range | None = None) -> Request[np.ndarray]:
        (dtype, offset), (count, *shape) = self._layouts[name], self.shapes[name]
        rows, row_bytes = range(count) if rows is None else rows, dtype.itemsize * math.prod(shape)
        span = range(offset + rows.start * row_bytes, offset + rows.stop * row_bytes)
        return _RowsRequest(self, self._start_download(span), span, dtype, (len(rows), *shape))

    def problem(self) -> str | None:
        try:
            if zlib.crc32(self.content(self._start_download(), WorkerPool(0))) != self.checksum:
                return f"{self.path} has changed since it was prepared. {REPAIR_ADVICE}"
        except UsageError as error:
            return str(error)
        return None

    def content(
        self, download: Download | None, pool: WorkerPool, span: range | None = None
    ) -> bytes | mmap.mmap:
        """Returns the file's bytes, or those in `span`, from the disk or from their download."""
        if isinstance(self.path, Path):
            return self._read(self.path, self._size, span)
        assert download is not None
        content = pool.wait(download)
        if isinstance(content, Path):  # The disk cache has a file with exactly these bytes.
            return self._read(content, self._size if span is None else len(span))
        if isinstance(content, SpillFile):
            return mmap.mmap(content.fileno(), 0, access=mmap.ACCESS_READ)
        return content

    def arrays_in(self, content: bytes | mmap.mmap) -> Arrays:
        """Returns each array as a view of the whole file's content, without copying it."""
        arrays = {}
        for name, (dtype, offset) in self._layouts.items():
            shape = self.shapes[name]
            arrays[name] = np.frombuffer(content, dtype, math.prod(shape), offset).reshape(shape)
        return arrays

    def _start_download(self, span: range | None = None) -> Download | None:
        """Starts to download the file, or the bytes in `span`. A local file gives None."""
        if isinstance(self.path, Path):
            return None
        self.require_whole()
        assert self._info is not None
        return self.path.start_download(self._info, span)

    def _read(self, path: Path, size: int, span: range | None = None) -> bytes | mmap.mmap:
        """Maps a local file that must have this size, or reads only the bytes in `span`."""
        try:
            with path.open("rb") as file:
                self._require_size(file.seek(0, 2), size)
                if span is not None:
                    return os.pread(file.fileno(), len(span), span.start)
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise UsageError(
                f"{self.path} cannot be read: {error.strerror}. {REPAIR_ADVICE}"
            ) from None

    def _require_size(self, size: int | None, expected: int) -> None:
        if size != expected:
            problem = "is missing" if size is None else f"has {size:,} bytes, not {expected:,}"
            raise UsageError(f"{self.path} {problem}. {REPAIR_ADVICE}")


@dataclass
class _ArraysRequest(Request[Arrays]):
    """All the arrays in a part's file."""

    part: FilePart
    download: Download | None

    def wait(self, pool: WorkerPool) -> Arrays:
        return self.part.arrays_in(self.part.content(self.download, pool))


@dataclass
class _RowsRequest(Request[np.ndarray]):
    """Consecutive rows of one array in a part's file."""

    part: FilePart
    download: Download | None
    span: range  # The bytes of the file that hold those rows.
    dtype: np.dtype
    shape: tuple[int, ...]

    def wait(self, pool: WorkerPool) -> np.ndarray:
        content = self.part.content(self.download, pool, self.span)
        return np.frombuffer(content, self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Prepared:
    """A prepared data set that has been opened, with the parts of each of its splits."""

    folder: Location
    splits: Mapping[str, Sequence[Part]]
    unofficial: tuple[str, ...]  # How `data prepare` found the raw files to be unofficial.

    def as_splits(
        self, train: Source, validation: Source, test: Source | None, *remarks: str
    ) -> Splits:
        """Returns the sources as `Splits`. `remarks` are further reasons for being unofficial."""
        facts = {"layout": "prepared tables", "folder": str(self.folder.absolute())}
        remarks = (*self.unofficial, *remarks)
        return Splits(
            train=train, validation=validation, test=test, unofficial=remarks, facts=facts
        )


def open_prepared(data: DataOptions, dataset: str, splits: Mapping[str, set[str]]) -> Prepared:
    """Finds a prepared data set in --data_dir, and checks that none of its files is missing.

    `splits` gives the names of the arrays that each split's parts must have.
    """
    root = data.data_dir
    data_dir_flag = f" --data_dir={root}" if isinstance(root, Path) else ""
    command = f"algoperf data prepare --{dataset}{data_dir_flag}"
    advice = f"Run `{command}` (see docs/data.md), or pass --fake_data."
    candidates = (root / dataset / FOLDER, root / FOLDER, root)
    if (
        folder := next(
            (candidate for candidate in candidates if (candidate / INDEX_FILE).is_file()), None
        )
    ) is None:
        require_folder(root, "--data_dir", advice)
        raise UsageError(f"--data_dir {root} holds no prepared {dataset}. {advice}")
    parts, unofficial = _read_index(folder, dataset, splits)
    for part in () if data.inputs.verifying else itertools.chain(*parts.values()):
        part.require_whole()
    return Prepared(folder, parts, unofficial)


def _read_index(
    folder: Location, dataset: str, splits: Mapping[str, set[str]]
) -> tuple[dict[str, list[FilePart]], tuple[str, ...]]:
    """Returns the parts of each split, and the index's reasons why the data is unofficial."""
    path = folder / INDEX_FILE
    listing = folder.listing() if isinstance(folder, BucketPath) else {}
    try:
        with path.open("rb") as file:
            index = json.loads(file.read(_MAX_INDEX_BYTES))
        require_format(path, index["format_version"], FORMAT_VERSION)
        if index["dataset"] != dataset:
            raise UsageError(f"{folder} holds {index['dataset']}, not {dataset}. Check --data_dir.")
        parts_by_split = {
            split: [
                FilePart(folder, entry, listing.get(entry["file"]))
                for entry in index["splits"][split]
            ]
            for split in splits
        }
        for split, parts in parts_by_split.items():
            if not parts or any(part.shapes.keys() != splits[split] for part in parts):
                raise ValueError(f"the split {split} lacks parts or arrays")
        unofficial = tuple(map(str, index.get("unofficial", ())))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged ({error!r:.200}). {REPAIR_ADVICE}") from None
    return parts_by_split, unofficial


class Table(Source):
    """A source whose examples are rows of some parts.

    The rows are held as *spans*, which are runs of consecutive rows in one part. So a table of
    billions of rows takes almost no memory, and neither does a section of it.
    """

    is_mapped = True

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self._set_spans(np.array([(n, 0, part.rows) for n, part in enumerate(parts)], np.int64))
        if parts[0].is_remote:
            self.examples_ahead = max(_MIN_ROWS_AHEAD, *(part.rows for part in parts))

    def __len__(self) -> int:
        return int(self.span_ends[-1])

    def checksum(self) -> int:
        return checksum_of(np.array([part.checksum for part in self.parts]), self._spans)

    def at_most(self, count: int) -> Self:
        """Returns a table of the first `count` examples, since a table's stored order matters."""
        return self.section(0, count)

    def select(self, indices: np.ndarray) -> Self:
        return self._with_spans(np.stack([*self.locate(indices), np.ones_like(indices)], axis=1))

    def section(self, start: int, stop: int) -> Self:
        """Returns a table of the examples from `start` up to `stop`."""
        numbers, firsts, counts = self._spans.T
        starts = self.span_ends - counts
        low, high = (np.clip(edge - starts, 0, counts) for edge in (start, stop))
        return self._with_spans(np.stack([numbers, firsts + low, high - low], axis=1)[high > low])

    def with_spans_in(self, order: np.ndarray) -> Self:
        """Returns a table with the spans in this order. A new table has one span for each part."""
        return self._with_spans(self._spans[order])

    def repeated_to(self, count: int) -> Self:
        """Returns a table that repeats these examples until it has `count` of them."""
        return self._with_spans(np.tile(self._spans, (count // len(self) + 1, 1))).at_most(count)

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the number of each example's part, and its row in that part."""
        spans = np.searchsorted(self.span_ends, indices, side="right")
        numbers, firsts, counts = self._spans[spans].T
        return numbers, firsts + counts + indices - self.span_ends[spans]

    def problems(self, advance: Callable[[int], None]) -> Iterator[str]:
        """Yields a message for each damaged part, and reports the rows checked to `advance`."""
        for number, _, count in self._spans.tolist():
            yield from filter(None, [self.parts[number].problem()])
            advance(count)

    def _with_spans(self, spans: np.ndarray) -> Self:
        table = copy.copy(self)
        table._set_spans(spans)
        return table

    def _set_spans(self, spans: np.ndarray) -> None:
        self._spans = spans  # Each row has a part's number, a first row in it, and a count.
        self.span_ends = np.cumsum(spans[:, 2])


class RowTable(Table):
    """A table whose examples all have the same size, so that runs of rows load as slices."""

    @abc.abstractmethod
    def load(self, arrays: Arrays, rows: slice, seeds: np.ndarray | None, out: Arrays) -> None:
        """Fills `out` from consecutive rows of one part."""

    def plan(self, indices: np.ndarray, seeds: np.ndarray | None) -> Load:
        runs = [(self.parts[n].request(), rows, place) for n, rows, place in self._runs(indices)]
        return _RowLoad(self, runs, seeds)

    def _runs(self, indices: np.ndarray) -> Iterator[tuple[int, slice, slice]]:
        """Yields each run of consecutive rows: its part, its rows there, and its output rows."""
        breaks = (np.flatnonzero(np.diff(indices) != 1) + 1).tolist()
        for position, stop in itertools.pairwise([0, *breaks, len(indices)]):
            while position < stop:
                span = np.searchsorted(self.span_ends, indices[position], side="right")
                number, first, count = self._spans[span].tolist()
                rows_left = int(self.span_ends[span] - indices[position])
                row, length = first + count - rows_left, min(rows_left, stop - position)
                yield number, slice(row, row + length), slice(position, position + length)
                position += length


@dataclass
class _RowLoad(Load):
    """Has a table load each run of consecutive rows, once the run's part has arrived."""

    table: RowTable
    runs: Sequence[tuple[Request[Arrays], slice, slice]]  # A part, its rows, and the rows of `out`.
    seeds: np.ndarray | None

    def __call__(self, out: Arrays, pool: WorkerPool) -> None:
        for request, part_rows, out_rows in self.runs:
            seeds = None if self.seeds is None else self.seeds[out_rows]
            views = {name: array[out_rows] for name, array in out.items()}
            self.table.load(request.wait(pool), part_rows, seeds, views)
