"""Orders for examples of varying size, in which each row of a batch is a *pack* of them."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from algoperf.data.epochs import Epoch
from algoperf.data.order import PADDING, Rows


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


class PackOrder:
    """`packs()` gives them without end. A later start plans those before it, but loads none."""

    def __init__(self, packs: Callable[[], Iterator[np.ndarray]], rows: int, most: int) -> None:
        self.batch_size = rows
        self._all_packs, self._most = packs, most
        self._packs, self._taken = packs(), 0

    def rows(self, first_batch: int, batches: int) -> Rows:
        first, count = first_batch * self.batch_size, batches * self.batch_size
        if first < self._taken:
            self._packs, self._taken = self._all_packs(), 0
        indices = np.full((count, self._most), PADDING)
        skipped = first - self._taken
        for row, pack in enumerate(itertools.islice(self._packs, skipped, skipped + count)):
            indices[row, : len(pack)] = pack
        self._taken = first + count
        return Rows(indices.reshape(batches, self.batch_size, -1), None, {})
