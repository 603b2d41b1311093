"""Training orders that keep much of the stored order, as the benchmark's targets assume."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from algoperf.data import draws
from algoperf.data.order import Rows


class Epoch(Protocol):
    """The indices of one pass. It need not hold them all."""

    def __getitem__(self, positions: slice, /) -> np.ndarray: ...


def through_window(indices: np.ndarray, window: int, seed: int) -> np.ndarray:
    """What a shuffle buffer makes of them. It gives out a random slot, and puts the next there.

    So a draw gets what the previous draw of its slot let in, which one sort finds for all at once.
    """
    window = min(window, len(indices))
    refills = len(indices) - window
    drawn = draws.hashes(seed, np.arange(refills)) % np.uint64(window)
    draining = draws.permutation(draws.derive_seed(seed, "drain"), window)
    slots = np.concatenate([drawn.astype(np.int64), draining])
    times = np.argsort(slots.astype(np.min_scalar_type(window)), kind="stable")
    was_refilled = slots[times[1:]] == slots[times[:-1]]
    slots[times[1:][was_refilled]] = window + times[:-1][was_refilled]
    return indices[slots]


def interleaved(examples: int, files: int, block: int, seed: int) -> np.ndarray:
    """Cuts them into equal files, shuffles those, and takes a block from each in turn."""
    cut = equal_files(examples, files)
    return in_turns([cut[n] for n in draws.permutation(seed, files)], block)


def equal_files(examples: int, files: int) -> list[np.ndarray]:
    starts = [round(number * examples / files) for number in range(1, files)]
    return np.split(np.arange(examples), starts)


def in_turns(files: Sequence[np.ndarray], block: int) -> np.ndarray:
    rounds = np.concatenate([np.arange(len(file)) // block for file in files])
    return np.concatenate(files)[np.argsort(rounds, kind="stable")]


class ShuffledFiles:
    """An epoch that reads each file from start to end. `ends` counts examples."""

    def __init__(self, ends: np.ndarray, seed: int) -> None:
        order = draws.permutation(seed, len(ends))
        counts = np.diff(ends, prepend=0)[order]
        self._edges = np.concatenate([[0], np.cumsum(counts)])
        self._shifts = ends[order] - self._edges[1:]

    def __getitem__(self, positions: slice) -> np.ndarray:
        counts = np.diff(np.clip(self._edges, positions.start, positions.stop))
        return np.arange(positions.start, positions.stop) + np.repeat(self._shifts, counts)


class Epochs:
    """One epoch after another, each cut to `length`. `make` gets each one's own seed."""

    def __init__(self, make: Callable[[int], Epoch], length: int, seed: int) -> None:
        self._make, self._length, self._seed = make, length, seed
        self._latest: dict[int, Epoch] = {}

    def __getitem__(self, positions: slice) -> np.ndarray:
        numbers = range(positions.start // self._length, (positions.stop - 1) // self._length + 1)
        self._latest = {n: self._epoch(n) for n in numbers}
        pieces = []
        for number, epoch in self._latest.items():
            start, stop = (
                edge - number * self._length for edge in (positions.start, positions.stop)
            )
            pieces.append(epoch[max(start, 0) : min(stop, self._length)])
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _epoch(self, number: int) -> Epoch:
        if number in self._latest:
            return self._latest[number]
        return self._make(draws.derive_seed(self._seed, "epoch", number))


class EpochOrder:
    """Cuts epochs into batches. With `example_seed`, an example has one seed in all of them."""

    def __init__(self, epochs: Epochs, batch_size: int, example_seed: int | None = None) -> None:
        self.batch_size = batch_size
        self._epochs, self._example_seed = epochs, example_seed

    def rows(self, first_batch: int, batches: int) -> Rows:
        start = first_batch * self.batch_size
        indices = self._epochs[start : start + batches * self.batch_size].reshape(batches, -1)
        seeds = None if self._example_seed is None else draws.hashes(self._example_seed, indices)
        return Rows(indices, seeds, {})
