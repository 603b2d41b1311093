"""Defines a source: the examples of one split of a data set, which can be loaded by index.

A workload of your own usually needs only `ArraySource` and `Splits`.
"""

import abc
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from algoperf.data.pipeline.worker_pool import WorkerPool

__all__ = ["ArraySource", "Splits"]

Arrays: TypeAlias = dict[str, np.ndarray]
# For each array of a batch, the shape and the type of one example.
Fields: TypeAlias = Mapping[str, tuple[tuple[int, ...], np.dtype]]
Augment: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (inputs, seeds) -> inputs

_MAX_CHECKED_BYTES = 1 << 28


class Load(abc.ABC):
    """The work of loading some examples, which `Source.plan` has prepared and a thread runs later.

    Each kind of source has its own subclass, in the same file as the source.
    """

    @abc.abstractmethod
    def __call__(self, out: Arrays, pool: WorkerPool) -> None:
        """Fills the arrays in `out`, with one example in each row.

        They start as zeros, unless the source says that it `overwrites_rows`.
        """


class Source(abc.ABC):
    """The examples of one split, which are loaded by index in two steps.

    `plan` is quick and starts any downloads. The `Load` that it returns does the reading and
    decoding, usually later and in another thread.
    """

    fields: Fields
    # A source that decodes its examples, or maps them from disk, is slow to load. If either flag is
    # set, its loads run ahead of the training loop, in the worker pool's threads.
    needs_decoding = False
    is_mapped = False
    # If this is false, loads run only in the thread that trains, however slow they are.
    is_thread_safe = True
    # If this is true, a load sets every byte of its rows, so they need not start as zeros.
    overwrites_rows = False
    # Loads are planned this many examples early, so that their downloads finish in time.
    examples_ahead = 0
    # If the examples are best read one shard at a time, this has the index at which each one ends.
    shard_ends: np.ndarray | None = None

    @abc.abstractmethod
    def __len__(self) -> int: ...

    def checksum(self) -> int:
        """Returns a number that tells data sets of the same size apart.

        It does not depend on where the data is stored, and no example is decoded to compute it.
        """
        return 0

    @abc.abstractmethod
    def plan(self, indices: np.ndarray, seeds: np.ndarray | None) -> Load:
        """Returns a load of these examples. Nothing but their downloads starts until it is called.

        For training, `seeds` has a seed for each example's augmentation. None asks for the eval
        transform.
        """

    def select(self, indices: np.ndarray) -> "Source":
        """Returns a source that has only these examples, in this order."""
        return Selection(self, indices)

    def at_most(self, count: int) -> "Source":
        """Returns a source with no more than `count` of the examples.

        They are evenly spaced, so that a source that is sorted by class keeps its mix of classes.
        """
        if count >= len(self):
            return self
        return self.select(np.arange(count) * len(self) // count)

    def collate(self, block: Arrays, first_row: int) -> Arrays:
        """Returns a loaded block of batches in its final form on the host.

        `first_row` is the position of the block's first row in the batch that a step sees. It is 0
        unless several processes each load a share of that batch.
        """
        return block


def checksum_of(*arrays: np.ndarray) -> int:
    """Returns the CRC-32 of the arrays' bytes, taken one array after another."""
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, checksum)
    return checksum


def allocate(fields: Fields, rows: int) -> Arrays:
    """Returns an array of zeros for each field, with room for `rows` examples."""
    return {name: np.zeros((rows, *shape), dtype) for name, (shape, dtype) in fields.items()}


class ArraySource(Source):
    """One split of a data set that is held in memory, as arrays with a row for each example.

    Args:
        arrays: The arrays of a batch by name, usually `inputs` and `targets`.
        augment: A function `augment(inputs, seeds)` that returns new inputs, for training only.
            It gets a uint64 seed for each example, and must take all its randomness from those.

    Example:
        >>> source = ArraySource({"inputs": np.zeros((100, 8)), "targets": np.arange(100)})
        >>> len(source)
        100
    """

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
        """Returns a checksum of the arrays. Of a large array, only evenly spaced rows are read."""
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
    """A source that presents chosen examples of another source."""

    def __init__(self, source: Source, indices: np.ndarray) -> None:
        self._source = source
        self._indices = indices
        self.fields = source.fields
        self.needs_decoding = source.needs_decoding
        self.is_thread_safe = source.is_thread_safe
        self.overwrites_rows = source.overwrites_rows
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
    """The splits of a data set, as a task's `open_splits` returns them.

    Args:
        train: The examples to train on.
        validation: The examples on which the validation target is measured.
        test: The test examples, if there are any.
        unofficial: A phrase for each way in which the data differs from the benchmark's. The
            splits' sizes are checked separately, and need no mention.
        facts: Details of how the data is read, such as its folder, for the trial's records.

    Example:
        >>> inputs, targets = np.zeros((100, 8)), np.arange(100)
        >>> splits = Splits(
        ...     train=ArraySource({"inputs": inputs[:80], "targets": targets[:80]}),
        ...     validation=ArraySource({"inputs": inputs[80:], "targets": targets[80:]}),
        ... )
        >>> len(splits.train), len(splits.validation)
        (80, 20)
    """

    train: Source
    validation: Source
    test: Source | None = None
    unofficial: tuple[str, ...] = ()
    facts: Mapping[str, str] = field(default_factory=dict)
