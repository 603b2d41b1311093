"""The `input_queue` that submissions draw from."""

import collections
from collections.abc import Generator, Iterator
from typing import Any

from algoperf import spec
from algoperf.backends.transfer.base import DeviceTransfer
from algoperf.data.pipeline.batches import nested


class InputQueue(Iterator[spec.Batch]):
    """Batches on the device. `position` counts those consumed, not those prefetched."""

    def __init__(
        self,
        blocks: Generator[Any, None, None],
        device_transfer: DeviceTransfer,
        start: int,
        has_borrowed_row: bool = False,
    ) -> None:
        self._has_borrowed_row = has_borrowed_row
        self.position = start
        self._blocks = blocks
        self._finish = device_transfer.finish
        self._ready: collections.deque[spec.Batch] = collections.deque()
        # Starting the workers and compiling `finish` are the harness's costs, not a first step's.
        self._first_block = [next(blocks)]
        if not device_transfer.is_lazy:
            self._refill()

    def __next__(self) -> spec.Batch:
        if not self._ready:
            self._refill()
        self.position += 1
        return self._ready.popleft()

    def peek(self) -> spec.Batch:
        if not self._ready:
            self._refill()
        return self._ready[0]

    def close(self) -> None:
        self._ready.clear()
        self._blocks.close()

    def _refill(self) -> None:
        batches = self._finish(self._first_block.pop() if self._first_block else next(self._blocks))
        if self._has_borrowed_row:
            batches = [{name: rows[1:] for name, rows in batch.items()} for batch in batches]
        self._ready.extend(map(nested, batches))
