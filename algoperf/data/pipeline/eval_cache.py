"""Caches decoded eval images, in memory up to a budget and then on disk, for later evals."""

import contextlib
import functools
import os
import shutil
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from absl import logging

from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.data.source import Arrays, Load, Source
from algoperf.storage.disk_cache import KEEP_FREE_BYTES


class EvalCache:
    """Holds decoded chunks for all the splits of one data set, which share its memory budget.

    Chunks over the budget go to a temporary file. That file has no name, so even a killed process
    leaves nothing behind.
    """

    def __init__(self, memory_bytes: int, folder: Path) -> None:
        self._free_memory_bytes = memory_bytes
        self.folder = folder
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._end = 0

    def keep(self, arrays: Arrays, plan_again: Callable[[], Load]) -> Load | None:
        """Stores a copy of the arrays and returns a load of it, or None if there is no room.

        That load falls back on `plan_again` if it finds the copy damaged.
        """
        size = sum(array.nbytes for array in arrays.values())
        with self._lock:
            if fits := size <= self._free_memory_bytes:
                self._free_memory_bytes -= size
        if fits:
            return _MemoryLoad({name: array.copy() for name, array in arrays.items()})
        try:
            return self._spill(arrays, size, plan_again)
        except OSError as error:
            message = (
                "Some eval images will be decoded again at each eval, because they cannot be "
                "cached in %s (%s). Raise --eval_cache_gib, or choose another --cache_dir."
            )
            logging.log_first_n(logging.WARNING, message, 1, self.folder, error)
            return None

    def _spill(self, arrays: Arrays, size: int, plan_again: Callable[[], Load]) -> Load:
        """Appends the arrays to the temporary file, and returns a load that reads them back."""
        with self._lock:
            if self._file is None:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            file, offset = self._file.fileno(), self._end
            self._end += size
        buffers = [array.data for array in arrays.values()]
        has_room = shutil.disk_usage(self.folder).free > size + KEEP_FREE_BYTES
        if not has_room or os.pwritev(file, buffers, offset) < size:
            raise OSError("the disk is nearly full")
        return _DiskLoad(self, file, offset, list(arrays), _checksum(buffers), plan_again)


@dataclass
class _MemoryLoad(Load):
    """Copies a chunk that the cache holds in memory."""

    arrays: Arrays

    def __call__(self, out: Arrays, pool: WorkerPool) -> None:
        for name, array in self.arrays.items():
            out[name][:] = array


@dataclass
class _DiskLoad(Load):
    """Reads a chunk back from the cache's temporary file, or makes it again if it is damaged."""

    cache: EvalCache  # The file stays open for as long as the cache is referenced.
    descriptor: int
    offset: int
    names: list[str]  # The arrays' names, in the order in which they were written.
    checksum: int
    plan_again: Callable[[], Load]

    def __call__(self, out: Arrays, pool: WorkerPool) -> None:
        buffers = [out[name].data for name in self.names]
        with contextlib.suppress(OSError):
            os.preadv(self.descriptor, buffers, self.offset)
        if _checksum(buffers) != self.checksum:
            message = "Some eval images in the cache in %s are damaged, and are decoded again."
            logging.log_first_n(logging.WARNING, message, 1, self.cache.folder)
            for array in out.values():
                array.fill(0)
            self.plan_again()(out, pool)
            with contextlib.suppress(OSError):
                os.pwritev(self.descriptor, buffers, self.offset)


def _checksum(buffers: Iterable[memoryview]) -> int:
    return functools.reduce(lambda crc, buffer: zlib.crc32(buffer, crc), buffers, 0)


class CachedSource(Source):
    """Wraps a source so that each chunk of an eval is decoded only once.

    A chunk is cached under its exact indices, since every eval asks for the same chunks. Loads for
    training are not cached.
    """

    def __init__(self, source: Source, cache: EvalCache) -> None:
        self._source = source
        self._cache = cache
        self._loads: dict[bytes, Load] = {}
        self.fields, self.needs_decoding = source.fields, source.needs_decoding
        self.examples_ahead = source.examples_ahead

    def __len__(self) -> int:
        return len(self._source)

    def plan(self, indices: np.ndarray, seeds: np.ndarray | None) -> Load:
        if seeds is not None:
            return self._source.plan(indices, seeds)
        cached_load = self._loads.get(indices.tobytes())
        return cached_load or _FirstLoad(self, self._source.plan(indices, None), indices)

    def remember(self, indices: np.ndarray, chunk: Arrays) -> None:
        """Caches a chunk that has just been loaded, if it is new and there is room for it."""
        key, plan_again = indices.tobytes(), functools.partial(self._source.plan, indices, None)
        if key not in self._loads and (cached_load := self._cache.keep(chunk, plan_again)):
            self._loads[key] = cached_load


@dataclass
class _FirstLoad(Load):
    """Loads a chunk that is not cached yet, and then caches it."""

    source: CachedSource
    load: Load
    indices: np.ndarray

    def __call__(self, out: Arrays, pool: WorkerPool) -> None:
        self.load(out, pool)
        self.source.remember(self.indices, out)
