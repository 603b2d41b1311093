"""Loads the batches that an order plans."""

import collections
import itertools
import math
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from algoperf.data.order import PADDING, Order
from algoperf.data.source import Arrays, Load, Source, allocate
from algoperf.data.workers import WorkerPool

_EXAMPLES_PER_CHUNK = 16
_BYTES_PER_BLOCK = 1 << 19
_MAX_BATCHES_PER_BLOCK = 32


def batches_per_block(source: Source, batch_size: int) -> int:
    """Small batches are made many at a time, since most of their cost is per call."""
    if source.needs_decoding:
        return 1
    example = sum(math.prod(shape) * dtype.itemsize for shape, dtype in source.fields.values())
    return max(1, min(_MAX_BATCHES_PER_BLOCK, _BYTES_PER_BLOCK // (example * batch_size)))


@dataclass(frozen=True, kw_only=True)
class Stream:
    """Blocks of batches from number `start` on, each array [batches, rows, ...].

    What a batch holds depends on the source, the order and its number alone. Of each global
    batch, a process loads the contiguous share that `process_index` names.
    """

    source: Source
    order: Order
    start: int = 0
    stop: int | None = None
    block_batches: int = 1  # More than 1 only for an order with no padding.
    process_index: int = 0
    process_count: int = 1

    def blocks(
        self, pool: WorkerPool | None = None, prefetch: int = 2
    ) -> Generator[Arrays, None, None]:
        """With a pool, a source that needs decoding is loaded `prefetch` blocks ahead."""
        if pool is not None and self.source.needs_decoding:
            yield from self._blocks_from(pool, prefetch)
            return
        for first in self._block_starts():
            block, chunks = self._plan(first, chunk_size=None)
            for load, out in chunks:
                load(out)
            yield block

    def _blocks_from(self, pool: WorkerPool, prefetch: int) -> Iterator[Arrays]:
        def submit(first: int) -> tuple[Arrays, list[Future[None]]]:
            share = math.ceil(self.order.batch_size / self.process_count / pool.size)
            block, chunks = self._plan(first, min(share, _EXAMPLES_PER_CHUNK))
            return block, [pool.submit(load, out) for load, out in chunks]

        starts = self._block_starts()
        # Plans are made in a thread, since shuffling an epoch of ImageNet would stall a step.
        with ThreadPoolExecutor(1, "algoperf-planner") as planner:
            pending = collections.deque(
                planner.submit(submit, first) for first in itertools.islice(starts, prefetch)
            )
            try:
                while pending:
                    block, loads = pending[0].result()
                    pending.extend(planner.submit(submit, n) for n in itertools.islice(starts, 1))
                    for load in loads:
                        load.result()
                    pending.popleft()
                    yield block
            finally:
                for planned in pending:
                    # A plan fails if the pool was closed first, and then has nothing to cancel.
                    for load in [] if planned.exception() else planned.result()[1]:
                        load.cancel()

    def _block_starts(self) -> Iterator[int]:
        if self.stop is None:
            return itertools.count(self.start, self.block_batches)
        return iter(range(self.start, self.stop, self.block_batches))

    def _plan(self, first: int, chunk_size: int | None) -> tuple[Arrays, list[tuple[Load, Arrays]]]:
        """An empty block, and the loads that fill it, each with the rows that it is to fill."""
        rows = self.order.rows(first, self.block_batches)

        def ours(array: np.ndarray) -> np.ndarray:
            return np.split(array, self.process_count, axis=1)[self.process_index]

        indices = ours(rows.indices)
        seeds = None if rows.seeds is None else ours(rows.seeds).ravel()
        arrays = allocate(self.source.fields, indices.size)
        real = indices[indices != PADDING]
        chunk_size = chunk_size or indices.size
        chunks = []
        for start in range(0, len(real), chunk_size):
            part = slice(start, min(start + chunk_size, len(real)))
            load = self.source.plan(real[part], None if seeds is None else seeds[part])
            chunks.append((load, {name: array[part] for name, array in arrays.items()}))
        block = {name: a.reshape(*indices.shape, *a.shape[1:]) for name, a in arrays.items()}
        return block | {name: ours(extra) for name, extra in rows.extras.items()}, chunks
