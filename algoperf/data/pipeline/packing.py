"""Orders for examples of varying size, in which each row of a batch is a *pack* of them."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from algoperf.data.pipeline.samplers import PADDING, Epoch, Rows


def greedy_packs(
    examples: Epoch, sizes: np.ndarray, capacity: Sequence[int], max_examples: int
) -> Iterator[np.ndarray]:
    """A pack takes examples in order, until the next would be one too many or would not fit.

    `sizes` has a row for each example, and a column for each measure in `room`.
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
    """Greedy packs from number `first` on, where every `room`-th example also closes one.

    So windows do not depend on one another, and many are planned side by side. `examples` has no
    end, and `sizes` has a column for each side, all of which have that much room.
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
    """`packs(first)` gives them from that number on, without end. It plans, and loads nothing."""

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
