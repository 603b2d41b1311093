"""Rows of varying length. A part holds their lengths in one array, and their values in another."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike


def joined(rows: Sequence[Sequence[int]], dtype: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
    """The lengths and the values."""
    lengths = np.fromiter(map(len, rows), np.int32, len(rows))
    return lengths, np.fromiter(itertools.chain.from_iterable(rows), dtype, lengths.sum())


def starts(lengths: np.ndarray) -> np.ndarray:
    """Where each row begins among the values. Each column of `lengths` is counted by itself."""
    return np.cumsum(lengths, axis=0, dtype=np.int64) - lengths


def ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The indices of so many values from each first one on, one range after another."""
    return np.arange(counts.sum()) + (firsts - starts(counts)).repeat(counts)


def fill(out: np.ndarray, values: np.ndarray, firsts: np.ndarray, counts: np.ndarray) -> None:
    """Puts a range of the values at the start of each row of `out`, and leaves the rest."""
    for row, first, count in zip(out, firsts.tolist(), counts.tolist(), strict=True):
        row[:count] = values[first : first + count]
