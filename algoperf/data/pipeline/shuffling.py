"""Partial shuffles, which keep much of the stored order, as the benchmark's targets assume."""

from collections.abc import Sequence

import numpy as np

from algoperf.data.pipeline import rng
from algoperf.data.pipeline.samplers import Epochs, Rows


def shuffle_buffer(indices: np.ndarray, window: int, seed: int) -> np.ndarray:
    """Returns the indices in the order in which a shuffle buffer of `window` slots gives them.

    Such a buffer repeatedly gives out a random slot, and refills that slot with the next index. So
    each draw gets whatever the previous draw of the same slot let in. One sort finds that for all
    the draws at once, with no loop.
    """
    window = min(window, len(indices))
    refills = len(indices) - window
    refill_slots = rng.hashes(seed, np.arange(refills)) % np.uint64(window)
    drain_slots = rng.permutation(rng.derive_seed(seed, "drain"), window)
    slots = np.concatenate([refill_slots.astype(np.int64), drain_slots])
    times = np.argsort(slots.astype(np.min_scalar_type(window)), kind="stable")
    was_refilled = slots[times[1:]] == slots[times[:-1]]
    slots[times[1:][was_refilled]] = window + times[:-1][was_refilled]
    return indices[slots]


def interleaved(examples: int, files: int, block: int, seed: int) -> np.ndarray:
    """Cuts the indices into equal files, shuffles the files, and interleaves their blocks."""
    file_indices = equal_files(examples, files)
    return in_turns([file_indices[n] for n in rng.permutation(seed, files)], block)


def equal_files(examples: int, files: int) -> list[np.ndarray]:
    """Cuts the examples' indices into `files` consecutive runs of nearly equal length."""
    starts = [round(number * examples / files) for number in range(1, files)]
    return np.split(np.arange(examples), starts)


def in_turns(files: Sequence[np.ndarray], block: int) -> np.ndarray:
    """Takes `block` indices from each file in turn, until all the files are used up."""
    rounds = np.concatenate([np.arange(len(file)) // block for file in files])
    return np.concatenate(files)[np.argsort(rounds, kind="stable")]


class ShuffledFiles:
    """An epoch that takes the files in a random order, and reads each from start to end.

    `ends` has the index of the example at which each file ends. The epoch's indices are never all
    listed, since there may be billions.
    """

    def __init__(self, ends: np.ndarray, seed: int) -> None:
        order = rng.permutation(seed, len(ends))
        counts = np.diff(ends, prepend=0)[order]
        self._edges = np.concatenate([[0], np.cumsum(counts)])
        self._shifts = ends[order] - self._edges[1:]

    def __getitem__(self, positions: slice) -> np.ndarray:
        counts = np.diff(np.clip(self._edges, positions.start, positions.stop))
        return np.arange(positions.start, positions.stop) + np.repeat(self._shifts, counts)


class EpochSampler:
    """Cuts an endless sequence of epochs into batches.

    With `example_seed`, each example gets a seed of its own, which is the same in every epoch.
    """

    def __init__(self, epochs: Epochs, batch_size: int, example_seed: int | None = None) -> None:
        self.batch_size = batch_size
        self._epochs, self._example_seed = epochs, example_seed

    def rows(self, first_batch: int, batches: int) -> Rows:
        start = first_batch * self.batch_size
        indices = self._epochs[start : start + batches * self.batch_size].reshape(batches, -1)
        seeds = None if self._example_seed is None else rng.hashes(self._example_seed, indices)
        return Rows(indices, seeds, {})
