"""Makes the sources of a user's data sets, and checks a sample of each before training."""

import contextlib
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from absl import logging

from algoperf.data.indexed.data_sets import Columns, DataSet
from algoperf.data.indexed.examples import IGNORED, ExampleFormat
from algoperf.data.indexed.reader import Reader, seeded_examples
from algoperf.data.pipeline import rng
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.data.source import Arrays, ArraySource, Load, Source, Splits, allocate, checksum_of
from algoperf.errors import UsageError

if TYPE_CHECKING:
    from algoperf.data.indexed.pickling import PickledReader

# So many examples of a split are checked before training, and identify it. A list has more, because
# its examples are in memory already.
SAMPLE_SIZE, SAMPLE_SIZE_OF_A_LIST = 128, 4096
_CHUNK = 8  # The sample is read so many examples at a time.


class IndexedSource(Source):
    """Loads the examples of a user's data set by index, with their random transforms seeded.

    Making one reads a sample of the examples, and never the whole of a large data set.

    Attributes:
        is_repeatable: Whether an example is the same each time that it is read with one seed.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader, data_set = reader, reader.data_set
        self.fields = reader.example_format.fields
        self.is_thread_safe = reader.takes_batches
        self.is_mapped = isinstance(data_set, Columns) and data_set.is_mapped
        self._pickled: PickledReader | None = None
        self._class_count: int | None = None
        self._sample = sample_indices(data_set)
        self._first_chunk = self.read(self._sample[:_CHUNK])
        self.is_repeatable = self._equals_first_chunk(self.read(self._sample[:_CHUNK]))
        checksums, self._extreme_labels = [], []
        for indices, arrays in self._sample_chunks():
            checksums.append(checksum_of(*arrays.values()))
            self._extreme_labels += _extreme_labels(arrays, indices)
        if isinstance(data_set, Columns) and data_set.takes_batches and not data_set.is_mapped:
            checksums.append(ArraySource(data_set.columns).checksum())
        self._checksum = checksum_of(np.array(checksums)) if self.is_repeatable else 0

    def __len__(self) -> int:
        return len(self._reader.data_set)

    def checksum(self) -> int:
        """Returns a checksum of the sample, and of arrays that are in memory."""
        return self._checksum

    def plan(self, indices: np.ndarray, seeds: np.ndarray | None) -> Load:
        return _IndexedLoad(self, indices, seeds)

    def read(self, indices: np.ndarray) -> Arrays:
        """Returns some examples as an eval would see them."""
        arrays = allocate(self.fields, len(indices))
        self._reader.fill(arrays, indices, None)
        return arrays

    def fill(
        self, out: Arrays, indices: np.ndarray, seeds: np.ndarray | None, pool: WorkerPool
    ) -> None:
        """Loads examples into `out`, in a worker process if they can be."""
        if self._pickled and pool.size:
            pool.offload(self._pickled.job(indices, seeds), out)
        else:
            self._reader.fill(out, indices, seeds)
        if self._class_count is not None:
            self._check_labels(_extreme_labels(out, indices))

    def require_labels_below(self, class_count: int) -> None:
        """Refuses a label that is no class of the model: in the sample now, and in later loads.

        On an accelerator, such a label would give a wrong loss or an obscure crash.
        """
        self._class_count = class_count
        self._check_labels(self._extreme_labels)

    def move_to_workers(self, pool: WorkerPool) -> None:
        """Has worker processes load from now on, if one in `pool` reads what this process does."""
        if isinstance(self._reader.data_set, list | tuple) or self._reader.takes_batches:
            return  # There is nothing to compute.
        from algoperf.data.indexed.pickling import PickledReader  # Few runs need cloudpickle.

        indices = self._sample[:_CHUNK]
        try:
            pickled, arrays = PickledReader(self._reader), allocate(self.fields, len(indices))
            pool.offload(pickled.job(indices, None), arrays)
            if self.is_repeatable and not self._equals_first_chunk(arrays):
                raise pickle.PicklingError("a copy of it gives other examples")
        except Exception as error:  # Pickling runs the user's code, which may raise anything.
            logging.warning(
                "Worker processes cannot read the %s data set (%s). The training loop reads it "
                "instead, which gives the same batches but may be slower.",
                *(self._reader.split, str(error).strip().rpartition("\n")[2]),
            )
        else:
            self._pickled, self.needs_decoding, self.is_thread_safe = pickled, True, True

    def _sample_chunks(self) -> Iterator[tuple[np.ndarray, Arrays]]:
        for indices in np.split(self._sample, range(_CHUNK, len(self._sample), _CHUNK)):
            yield indices, self.read(indices)

    def _equals_first_chunk(self, arrays: Arrays) -> bool:
        return checksum_of(*arrays.values()) == checksum_of(*self._first_chunk.values())

    def _check_labels(self, labels: list[tuple[int, int]]) -> None:
        for label, index in labels:
            if self._class_count is not None and not 0 <= label < self._class_count:
                raise UsageError(
                    f"Example {index} of {self._reader.split} has the label {label}, but the model "
                    f"has outputs for the labels 0 to {self._class_count - 1}. Number the classes "
                    f"from 0, or use {IGNORED} for a label that does not count."
                )


@dataclass
class _IndexedLoad(Load):
    """Loads some examples of a user's data set."""

    source: IndexedSource
    indices: np.ndarray
    seeds: np.ndarray | None

    def __call__(self, out: Arrays, pool: WorkerPool) -> None:
        self.source.fill(out, self.indices, self.seeds, pool)


def open_sources(data_sets: Mapping[str, DataSet], loss: str | None) -> dict[str, IndexedSource]:
    """Returns a source for each data set. `loss` is None for a function of the user's."""
    train = data_sets["train"]
    examples = list(seeded_examples(train, "train", sample_indices(train)[:_CHUNK]))
    try:
        example_format = ExampleFormat.of(examples, loss)
    except UsageError as error:
        raise UsageError(f"An example of train cannot be used. {error}") from None
    if example_format.predicts_next_token:
        logging.info("The target at each position of an example is its next token.")
    return {
        split: IndexedSource(Reader(data_set, split, example_format))
        for split, data_set in data_sets.items()
    }


def open_splits(data_sets: Mapping[str, DataSet], loss: str | None, *, use_workers: bool) -> Splits:
    """Returns the sources as a task's splits, with a note on any whose examples do not repeat."""
    sources = open_sources(data_sets, loss)
    if use_workers:
        with contextlib.closing(WorkerPool(1)) as pool:
            for source in sources.values():
                source.move_to_workers(pool)
    unofficial = tuple(
        f"the {split} data set draws from a random generator of its own, so runs and resumes do "
        "not repeat"
        for split, source in sources.items()
        if not source.is_repeatable
    )
    return Splits(
        train=sources["train"],
        validation=sources["validation"],
        test=sources.get("test"),
        unofficial=unofficial,
    )


def sample_indices(data_set: DataSet) -> np.ndarray:
    """Returns the indices of a fixed sample: the first example, the last, and random others."""
    size = SAMPLE_SIZE_OF_A_LIST if isinstance(data_set, list | tuple) else SAMPLE_SIZE
    random_indices = rng.order(rng.derive_seed("sample"), len(data_set))[: min(size, len(data_set))]
    return np.array(list(dict.fromkeys([0, len(data_set) - 1, *random_indices.tolist()])))


def _extreme_labels(arrays: Arrays, indices: np.ndarray) -> list[tuple[int, int]]:
    """Returns the lowest and the highest label that counts, each with its example's index."""
    if "targets" not in arrays or arrays["targets"].dtype.kind != "i":
        return []
    labels = np.where(arrays["targets"] == IGNORED, 0, arrays["targets"]).ravel()
    labels_per_row = len(labels) // len(indices)
    places = labels.argmin(), labels.argmax()
    return [(int(labels[place]), int(indices[place // labels_per_row])) for place in places]
