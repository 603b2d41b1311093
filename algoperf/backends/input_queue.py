"""Provides the `input_queue` from which a submission draws its batches."""

import collections
from collections.abc import Generator, Iterator
from typing import Any

from algoperf import spec
from algoperf.backends.transfer.base import DeviceTransfer
from algoperf.data.pipeline.batches import nested


class InputQueue(Iterator[spec.Batch]):
    """Yields batches that are already on the device.

    Args:
        blocks: The stream's blocks, each as `device_transfer.send` returned it.
        device_transfer: What turns a block into batches.
        start: The number of the first batch in the stream.
        has_borrowed_row: Whether each batch begins with an extra row from the neighbouring process,
            which mixup needs. That row is dropped here.

    Attributes:
        position: The number of the next batch. Prefetched batches do not count.
    """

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
        # The first block is fetched now, so that starting the workers and compiling `finish` are
        # charged to the harness and not to the submission's first step.
        self._first_block = [next(blocks)]
        if not device_transfer.is_lazy:
            self._refill()

    def __next__(self) -> spec.Batch:
        if not self._ready:
            self._refill()
        self.position += 1
        return self._ready.popleft()

    def peek(self) -> spec.Batch:
        """Returns the next batch without consuming it."""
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
