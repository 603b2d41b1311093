"""Reads examples of a user's data set into the rows of a batch, in any process."""

import contextlib
import threading
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np

from algoperf.data.indexed.data_sets import Columns, DataSet
from algoperf.data.indexed.examples import ExampleFormat
from algoperf.data.pipeline import global_generators, rng
from algoperf.data.source import Arrays
from algoperf.errors import UsageError

_EVAL_SEED = rng.derive_seed("eval transforms")
_GENERATORS_LOCK = threading.Lock()


def seeded_examples(
    data_set: DataSet, split: str, indices: np.ndarray, seeds: np.ndarray | None = None
) -> Generator[Any, None, None]:
    """Yields examples as the data set gives them, with the global generators seeded for each.

    Without `seeds`, an example's seed follows from its index, so that every eval sees the same. The
    generators are put back once the last example has been taken, or the iterator is closed.
    """
    seeds = rng.hashes(_EVAL_SEED, indices) if seeds is None else seeds
    generator_seeds = rng.hashes(seeds[:, None], np.arange(global_generators.COUNT))
    with _GENERATORS_LOCK, global_generators.untouched():
        for index, example_seeds in zip(indices.tolist(), generator_seeds.tolist(), strict=True):
            global_generators.seed(example_seeds)
            try:
                example = data_set[index]
            except Exception as error:
                raise UsageError(
                    f"Reading example {index} of {split} failed: {type(error).__name__}: {error}"
                ) from error
            yield example


@dataclass(frozen=True)
class Reader:
    """Fills the rows of a batch from one split's data set."""

    data_set: DataSet
    split: str
    example_format: ExampleFormat

    @property
    def takes_batches(self) -> bool:
        """Tells whether the data is plain arrays, so that reading runs none of the user's code."""
        return isinstance(self.data_set, Columns) and self.data_set.takes_batches

    def fill(self, out: Arrays, indices: np.ndarray, seeds: np.ndarray | None) -> None:
        if self.takes_batches:
            self._copy(self.data_set[indices], indices[0], out, slice(None), indices.shape)
            return
        # Each example is copied before the next is read, as a data set may reuse its buffers.
        examples = seeded_examples(self.data_set, self.split, indices, seeds)
        with contextlib.closing(examples):
            for row, example in enumerate(examples):
                self._copy(example, indices[row], out, row, ())

    def _copy(
        self, example: Any, index: int, out: Arrays, rows: int | slice, batch_shape: tuple[int, ...]
    ) -> None:
        try:
            arrays = self.example_format.arrays(example, batch_shape)
        except UsageError as error:
            raise UsageError(f"Example {index} of {self.split} cannot be used. {error}") from None
        for name, array in arrays.items():
            out[name][rows] = array
