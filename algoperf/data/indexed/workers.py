"""Reads a user's data set in worker processes, each of which has a copy of it.

Threads cannot read such a data set, because its transforms draw from the same global generators as
the model.
"""

import functools
import os
import pickle
from dataclasses import dataclass

import numpy as np

from algoperf.data.indexed.reader import Reader
from algoperf.data.source import Arrays, allocate


@dataclass(frozen=True)
class ReadJob:
    """Fills rows of a batch in a worker process, from the reader that is pickled at `path`."""

    path: str
    indices: np.ndarray
    seeds: np.ndarray | None

    def __call__(self, out: Arrays) -> None:
        _unpickled(self.path).fill(out, self.indices, self.seeds)


@functools.cache
def _unpickled(path: str) -> Reader:
    """Returns the worker's own reader. The file was written by the process that started it."""
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}  # Devices are the parent's.
    with open(path, "rb") as file:
        reader: Reader = pickle.load(file)
    # The first read may import PyTorch, whose generator can be seeded only from then on.
    reader.fill(allocate(reader.example_format.fields, 1), np.zeros(1, int), None)
    return reader
