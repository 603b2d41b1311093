"""Orders for examples of varying size, in which each row of a batch is a *pack* of them."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from algoperf.data.pipeline.samplers import PADDING, Epoch, Rows


def greedy_packs(
    examples: Epoch, sizes: np.ndarray, room: Sequence[int], most: int
) -> Iterator[np.ndarray]:
    """A pack takes examples in order, until the next would be one too many or would not fit.

    `sizes` has a row for each example, and a column for each measure in `room`.
    """
    at, limits = 0, np.array(room)
    while len(following := examples[at : at + most]):
        count = np.count_nonzero((sizes[following].cumsum(axis=0) <= limits).all(axis=1))
        if not count:
            raise ValueError(f"An example of size {sizes[following[0]]} exceeds a pack's {limits}.")
        yield following[:count]
        at += int(count)


def windowed_packs(
    examples: Epoch, sizes: np.ndarray, room: int, windows_at_once: int, first: int = 0
) -> Iterator[np.ndarray]:
    """Greedy packs from number `first` on, where every `room`-th example also closes one.

    So windows do not depend on one another, and many are planned side by side. `examples` has no
    end, and `sizes` has a column for each side, all of which have that much room.
    """
    at_once = windows_at_once * room
    for start in itertools.count(0, at_once):
        chosen = examples[start : start + at_once]
        by_place = np.ascontiguousarray(sizes[chosen].reshape(-1, room, sizes.shape[1]).T)
        used, opens = np.full_like(by_place[:, 0], room + 1), np.empty(by_place.shape[1:], bool)
        for place in range(room):
            opens[place] = (used + by_place[:, place] > room).any(axis=0)
            used = used * ~opens[place] + by_place[:, place]
        edges = np.append(np.flatnonzero(opens.T), at_once)
        yield from (chosen[a:b] for a, b in itertools.pairwise(edges[first:].tolist()))
        first = max(first - (len(edges) - 1), 0)


class PackSampler:
    """`packs(first)` gives them from that number on, without end. It plans, and loads nothing."""

    def __init__(self, packs: Callable[[int], Iterator[np.ndarray]], rows: int, most: int) -> None:
        self.batch_size = rows
        self._packs_from, self._most = packs, most
        self._packs, self._next = packs(0), 0

    def rows(self, first_batch: int, batches: int) -> Rows:
        first, count = first_batch * self.batch_size, batches * self.batch_size
        if first != self._next:
            self._packs = self._packs_from(first)
        indices = np.full((count, self._most), PADDING)
        for row, pack in enumerate(itertools.islice(self._packs, count)):
            indices[row, : len(pack)] = pack
        self._next = first + count
        return Rows(indices.reshape(batches, self.batch_size, -1), None, {})
