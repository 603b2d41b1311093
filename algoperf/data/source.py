"""A source is the examples of one split, which can be loaded by index."""

import abc
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from algoperf.data.pipeline.worker_pool import WorkerPool

Arrays: TypeAlias = dict[str, np.ndarray]
Fields: TypeAlias = Mapping[str, tuple[tuple[int, ...], np.dtype]]  # Shape and type of one example.
Augment: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (inputs, seeds) -> inputs

_MAX_CHECKED_BYTES = 1 << 28


class Load(abc.ABC):
    """The work of loading some examples, which `Source.plan` has prepared and a thread runs later.

    Each kind of source has its own subclass, in the same file as the source.
    """

    @abc.abstractmethod
    def __call__(self, out: Arrays, pool: WorkerPool) -> None:
        """Fills the arrays in `out`, which start as zeros, with one example in each row."""


class Source(abc.ABC):
    fields: Fields
    needs_decoding = False  # If so, loads run ahead, in the loaders' threads.
    is_mapped = False  # From disk. Such loads run ahead too, since they may have to wait for it.
    examples_ahead = 0  # How early they must be planned, for their downloads to be in time.
    shard_ends: np.ndarray | None = None  # Where the examples are best read a shard at a time.

    @abc.abstractmethod
    def __len__(self) -> int: ...

    def checksum(self) -> int:
        """Tells data sets of one size apart, wherever they lie, without decoding an example."""
        return 0

    @abc.abstractmethod
    def plan(self, indices: np.ndarray, seeds: np.ndarray | None) -> Load:
        """A load of these examples, which at most starts to download them until it is called.

        Training gives each example a seed for its augmentation. None asks for the eval transform.
        """

    def select(self, indices: np.ndarray) -> "Source":
        return Selection(self, indices)

    def at_most(self, count: int) -> "Source":
        """Evenly spaced examples, so that a source sorted by class keeps its mix of classes."""
        if count >= len(self):
            return self
        return self.select(np.arange(count) * len(self) // count)

    def collate(self, block: Arrays, first_row: int) -> Arrays:
        """Finishes loaded batches, whose rows start at `first_row` of those that a step sees."""
        return block


def checksum_of(*arrays: np.ndarray) -> int:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, checksum)
    return checksum


def allocate(fields: Fields, rows: int) -> Arrays:
    return {name: np.zeros((rows, *shape), dtype) for name, (shape, dtype) in fields.items()}


class ArraySource(Source):
    """Examples in memory: `ArraySource({"inputs": x, "targets": y})`."""

    def __init__(self, arrays: Mapping[str, np.ndarray], augment: Augment | None = None) -> None:
        lengths = {name: len(array) for name, array in arrays.items()}
        if len(set(lengths.values())) != 1:
            raise ValueError(f"Each array needs one row per example, but they have {lengths}.")
        self._arrays = dict(arrays)
        self._augment = augment
        self.fields = {name: (array.shape[1:], array.dtype) for name, array in arrays.items()}

    def __len__(self) -> int:
        return len(next(iter(self._arrays.values())))

    def checksum(self) -> int:
        strides = (1 + array.nbytes // _MAX_CHECKED_BYTES for array in self._arrays.values())
        pairs = zip(self._arrays.values(), strides, strict=True)
        return checksum_of(*(array[::stride] for array, stride in pairs))

    def plan(self, indices: np.ndarray, seeds: np.ndarray | None) -> Load:
        return _ArrayLoad(self._arrays, self._augment, indices, seeds)


@dataclass
class _ArrayLoad(Load):
    """Copies rows of arrays that are in memory, and augments them if they are for training."""

    arrays: Arrays
    augment: Augment | None
    indices: np.ndarray
    seeds: np.ndarray | None

    def __call__(self, out: Arrays, pool: WorkerPool) -> None:
        for name, array in self.arrays.items():
            out[name][:] = array[self.indices]
        if self.augment is not None and self.seeds is not None:
            out["inputs"][:] = self.augment(out["inputs"], self.seeds)


class Selection(Source):
    """Chosen examples of another source."""

    def __init__(self, source: Source, indices: np.ndarray) -> None:
        self._source = source
        self._indices = indices
        self.fields = source.fields
        self.needs_decoding = source.needs_decoding
        self.examples_ahead = source.examples_ahead
        if source.shard_ends is not None and (np.diff(indices) > 0).all():
            self.shard_ends = np.searchsorted(indices, source.shard_ends)
            self.examples_ahead = source.examples_ahead * len(indices) // len(source)

    def __len__(self) -> int:
        return len(self._indices)

    def checksum(self) -> int:
        return checksum_of(np.array(self._source.checksum()), self._indices)

    def plan(self, indices: np.ndarray, seeds: np.ndarray | None) -> Load:
        return self._source.plan(self._indices[indices], seeds)


@dataclass(frozen=True, kw_only=True)
class Splits:
    """A data set as it was found."""

    train: Source
    validation: Source
    test: Source | None = None
    unofficial: tuple[str, ...] = ()  # How it differs from the benchmark's, sizes aside.
    facts: Mapping[str, str] = field(default_factory=dict)  # How it is read, for the records.
