"""Copies a user's data set into a file, from which worker processes load it.

It uses cloudpickle, which also takes classes and functions that were defined in a notebook.
"""

import contextlib
import functools
import mmap
import pickle
import sys
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import cloudpickle
import numpy as np

from algoperf.data.indexed.reader import Reader
from algoperf.data.indexed.workers import ReadJob

MAX_COPY_BYTES = 256 << 20
# A file that the runner has imported is a module of this package, which no worker could import.
_USER_PACKAGE = "_algoperf_user"
_TOO_LARGE = f"it holds over {MAX_COPY_BYTES >> 20} MiB in memory, and each would need a copy"


class PickledReader:
    """Keeps a reader in a temporary file for as long as this object lives.

    Attributes:
        job: A function from indices and seeds to the job that loads them in a worker.
    """

    def __init__(self, reader: Reader) -> None:
        file = tempfile.NamedTemporaryFile(prefix="algoperf-data-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        self.job = functools.partial(ReadJob, file.name)
        with _user_files_by_value():
            _Pickler(_LimitedFile(file)).dump(reader)
        file.flush()


@contextlib.contextmanager
def _user_files_by_value() -> Iterator[None]:
    """Has cloudpickle copy the classes and functions of the user's files, and not name them."""
    with contextlib.ExitStack() as undo:
        if package := sys.modules.get(_USER_PACKAGE):
            cloudpickle.register_pickle_by_value(package)
            undo.callback(cloudpickle.unregister_pickle_by_value, package)
        yield


@dataclass
class _LimitedFile:
    """Refuses to write more than `MAX_COPY_BYTES` to a file."""

    file: IO[bytes]

    def write(self, data: Any) -> int:
        if self.file.tell() + memoryview(data).nbytes > MAX_COPY_BYTES:
            raise pickle.PicklingError(_TOO_LARGE)
        return self.file.write(data)


class _Pickler(cloudpickle.Pickler):
    """Pickles a memory-mapped array as its place in its file, and reads no large array."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            whole = value
            while isinstance(whole.base, np.ndarray):
                whole = whole.base
            if isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap):
                start = whole.offset + value.ctypes.data - whole.ctypes.data
                return _mapped, (whole.filename, value.shape, value.dtype, start, value.strides)
        if hasattr(type(value), "__dlpack__") and value.nbytes > MAX_COPY_BYTES:
            raise pickle.PicklingError(_TOO_LARGE)
        return super().reducer_override(value)


def _mapped(
    path: str, shape: tuple[int, ...], dtype: np.dtype, start: int, strides: tuple[int, ...]
) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), start, strides)
