"""Works with rows of varying length, stored as one array of lengths and one of all the values."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike


def joined(rows: Sequence[Sequence[int]], dtype: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows' lengths, and all of their values in one array."""
    lengths = np.fromiter(map(len, rows), np.int32, len(rows))
    return lengths, np.fromiter(itertools.chain.from_iterable(rows), dtype, lengths.sum())


def starts(lengths: np.ndarray) -> np.ndarray:
    """Returns where each row begins among the values. Each column of `lengths` is summed apart."""
    return np.cumsum(lengths, axis=0, dtype=np.int64) - lengths


def ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns `arange(first, first + count)` for each first and count, concatenated."""
    return np.arange(counts.sum()) + (firsts - starts(counts)).repeat(counts)


def fill(out: np.ndarray, values: np.ndarray, firsts: np.ndarray, counts: np.ndarray) -> None:
    """Copies one range of `values` to the start of each row of `out`, and leaves the rest as is."""
    for row, first, count in zip(out, firsts.tolist(), counts.tolist(), strict=True):
        row[:count] = values[first : first + count]
