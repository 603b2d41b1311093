"""The `input_queue` that submissions draw from."""

import collections
from collections.abc import Generator, Iterator

from algoperf import spec
from algoperf.backends.base import Placer
from algoperf.data.source import Arrays


class InputQueue(Iterator[spec.Batch]):
    """Batches on the device. `position` counts those consumed, not those prefetched."""

    def __init__(self, blocks: Generator[Arrays, None, None], place: Placer, start: int) -> None:
        self.position = start
        self._blocks = blocks
        self._place = place
        self._ready: collections.deque[spec.Batch] = collections.deque()
        # Starting the workers and compiling `place` are the harness's costs, not a first step's.
        self._refill()

    def __next__(self) -> spec.Batch:
        if not self._ready:
            self._refill()
        self.position += 1
        return self._ready.popleft()

    def close(self) -> None:
        self._ready.clear()
        self._blocks.close()

    def _refill(self) -> None:
        self._ready.extend(self._place(next(self._blocks)))
