"""Eval crops are decoded once, and then kept: in memory up to a budget, and past that on disk."""

import functools
import os
import shutil
import tempfile
import threading
import weakref
from pathlib import Path
from typing import IO

import numpy as np
from absl import logging

from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.data.source import Arrays, Load, Source
from algoperf.storage.disk_cache import KEEP_FREE_BYTES


class EvalCache:
    """The budget that the splits of one data set share. Its file has no name, so none is left."""

    def __init__(self, memory_bytes: int, folder: Path) -> None:
        self._room = memory_bytes
        self._folder = folder
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._end = 0

    def keep(self, arrays: Arrays) -> Load | None:
        """A load that gives these arrays again, or None if there is no room for them."""
        size = sum(array.nbytes for array in arrays.values())
        with self._lock:
            if fits := size <= self._room:
                self._room -= size
        if fits:
            return functools.partial(_copy, {name: a.copy() for name, a in arrays.items()})
        try:
            return self._spill(arrays, size)
        except OSError as error:
            message = "Some eval crops are decoded at each eval, for want of room in %s: %s"
            logging.log_first_n(logging.WARNING, message, 1, self._folder, error)
            return None

    def _spill(self, arrays: Arrays, size: int) -> Load:
        with self._lock:
            if self._file is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            file, offset = self._file.fileno(), self._end
            self._end += size
        names = list(arrays)
        has_room = shutil.disk_usage(self._folder).free > size + KEEP_FREE_BYTES
        if not has_room or os.pwritev(file, [a.data for a in arrays.values()], offset) < size:
            raise OSError("the disk is nearly full")

        def load(out: Arrays, _: WorkerPool) -> None:
            if os.preadv(file, [out[name].data for name in names], offset) != size:
                raise OSError(f"The eval crops that were kept in {self._folder} are gone.")

        return load


def _copy(kept: Arrays, out: Arrays, _: WorkerPool) -> None:
    for name, array in kept.items():
        out[name][:] = array


class CachedSource(Source):
    """Keeps each chunk as it was asked for. Evals ask for the same chunks every time."""

    def __init__(self, source: Source, shelf: EvalCache) -> None:
        self._source = source
        self._shelf = shelf
        self._loads: dict[bytes, Load] = {}
        self.fields, self.needs_decoding = source.fields, source.needs_decoding
        self.examples_ahead = source.examples_ahead

    def __len__(self) -> int:
        return len(self._source)

    def plan(self, indices: np.ndarray, seeds: np.ndarray | None) -> Load:
        if seeds is not None:
            return self._source.plan(indices, seeds)
        key = indices.tobytes()
        return self._loads.get(key) or functools.partial(
            self._first, self._source.plan(indices, None), key
        )

    def _first(self, load: Load, key: bytes, out: Arrays, loaders: WorkerPool) -> None:
        load(out, loaders)
        if key not in self._loads and (again := self._shelf.keep(out)):
            self._loads[key] = again
