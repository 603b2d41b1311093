"""Packs examples of varying size, such as sentences or graphs, several to a row of a batch.

A pack is an array with the indices of the examples that share one row.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from algoperf.data.pipeline.samplers import PADDING, Epoch, Rows


def greedy_packs(
    examples: Epoch, sizes: np.ndarray, capacity: Sequence[int], max_examples: int
) -> Iterator[np.ndarray]:
    """Yields packs, each of which takes examples in order until the next one does not fit.

    `capacity` has a pack's limit for each kind of size, such as nodes and edges. `sizes` has a row
    for each example, and a column for each of those limits.
    """
    position, limits = 0, np.array(capacity)
    while len(candidates := examples[position : position + max_examples]):
        count = np.count_nonzero((sizes[candidates].cumsum(axis=0) <= limits).all(axis=1))
        if not count:
            raise ValueError(
                f"An example of size {sizes[candidates[0]]} exceeds a pack's {limits}."
            )
        yield candidates[:count]
        position += int(count)


def windowed_packs(
    examples: Epoch, sizes: np.ndarray, capacity: int, windows_at_once: int, first: int = 0
) -> Iterator[np.ndarray]:
    """Yields greedy packs without end, starting with pack number `first`.

    The examples are cut into windows of `capacity` examples, and no pack crosses the end of a
    window. So the windows are independent, and NumPy packs `windows_at_once` of them side by side.
    `examples` must be endless. `sizes` has a column for each side of an example, such as the two
    languages of a sentence pair, and `capacity` is also the limit of each side in a pack.
    """
    span = windows_at_once * capacity
    for start in itertools.count(0, span):
        indices = examples[start : start + span]
        by_place = np.ascontiguousarray(sizes[indices].reshape(-1, capacity, sizes.shape[1]).T)
        used, opens = np.full_like(by_place[:, 0], capacity + 1), np.empty(by_place.shape[1:], bool)
        for place in range(capacity):
            opens[place] = (used + by_place[:, place] > capacity).any(axis=0)
            used = used * ~opens[place] + by_place[:, place]
        edges = np.append(np.flatnonzero(opens.T), span)
        yield from (indices[begin:end] for begin, end in itertools.pairwise(edges[first:].tolist()))
        first = max(first - (len(edges) - 1), 0)


class PackSampler:
    """A sampler whose batches have one pack in each of their `rows`.

    `packs(first)` must yield the packs from number `first` on, without end. A pack of fewer than
    `max_examples` is filled up with `PADDING`.
    """

    def __init__(
        self, packs: Callable[[int], Iterator[np.ndarray]], rows: int, max_examples: int
    ) -> None:
        self.batch_size = rows
        self._packs_from, self._max_examples = packs, max_examples
        self._packs, self._next = packs(0), 0

    def rows(self, first_batch: int, batches: int) -> Rows:
        first, count = first_batch * self.batch_size, batches * self.batch_size
        if first != self._next:
            self._packs = self._packs_from(first)
        indices = np.full((count, self._max_examples), PADDING)
        for row, pack in enumerate(itertools.islice(self._packs, count)):
            indices[row, : len(pack)] = pack
        self._next = first + count
        return Rows(indices.reshape(batches, self.batch_size, -1), None, {})
