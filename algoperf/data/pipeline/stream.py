"""Joins a source and a sampler into a stream of batches, which it can load ahead of time."""

import collections
import itertools
import math
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from algoperf.data.pipeline.recycling import Recycler
from algoperf.data.pipeline.samplers import PADDING, Sampler
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.data.source import Arrays, Fields, Load, Source, allocate

T = TypeVar("T")

_EXAMPLES_PER_CHUNK = 64
_BYTES_PER_BLOCK = 1 << 19
_BYTES_WORTH_A_THREAD = 1 << 21
_MAX_BATCHES_PER_BLOCK = 32


def batches_per_block(source: Source, batch_size: int) -> int:
    """Returns how many batches to load together as one block.

    Small batches are made many at a time, because most of their cost is the overhead of each call.
    """
    if _runs_ahead(source):
        return 1
    batches_that_fit = _BYTES_PER_BLOCK // (_bytes_per_example(source) * batch_size)
    return max(1, min(_MAX_BATCHES_PER_BLOCK, batches_that_fit))


def read_ahead(items: Iterator[T], count: int) -> Iterator[T]:
    """Yields the items in order, while staying `count` items ahead in `items`.

    It is for iterators in which producing an item starts work in the background.
    """
    queue = collections.deque(itertools.islice(items, count))
    for item in items:
        queue.append(item)
        yield queue.popleft()
    while queue:
        yield queue.popleft()


def _runs_ahead(source: Source) -> bool:
    """Tells whether a source is slow enough to be loaded ahead of the training loop."""
    return source.needs_decoding or source.is_mapped


def _bytes_per_example(source: Source) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in source.fields.values())


class _BlockPlan(NamedTuple):
    """Everything that is needed to make one block, before any of it is loaded."""

    shape: tuple[int, ...]  # The number of batches, and of rows in each.
    fields: Fields
    loads: list[tuple[Load, slice]]  # Each load, with the rows that it fills.
    extras: Arrays
    recycler: Recycler | None

    def empty_block(self) -> tuple[Arrays, list[tuple[Load, Arrays]]]:
        """Returns a new block, and each load with a view of the rows that it must fill."""
        if self.recycler and self.loads:
            arrays = self.recycler.allocate(
                self.fields, math.prod(self.shape), self.loads[-1][1].stop
            )
        else:
            arrays = allocate(self.fields, math.prod(self.shape))
        chunks = [
            (load, {name: array[rows] for name, array in arrays.items()})
            for load, rows in self.loads
        ]
        block = {
            name: array.reshape(*self.shape, *array.shape[1:]) for name, array in arrays.items()
        }
        return block | self.extras, chunks


@dataclass(frozen=True, kw_only=True)
class Stream:
    """The batches that `sampler` takes from `source`, from number `start` to `stop`.

    They come in blocks of `block_batches`, so each array is [batches, rows, ...]. What a batch
    holds depends only on the source, the sampler and the batch's number. Each process loads one
    contiguous share of every global batch, which `process_index` selects.
    """

    source: Source
    sampler: Sampler
    start: int = 0
    stop: int | None = None
    block_batches: int = 1  # It may be more than 1 only if the sampler never pads.
    process_index: int = 0
    process_count: int = 1
    is_spmd: bool = False  # Whether a step sees the whole global batch, not only this share.
    # Whether to load the row before this share too. Mixup blends each row with the one before it.
    borrows_row: bool = False

    def blocks(
        self,
        pool: WorkerPool | None = None,
        prefetch: int = 2,
        send: Callable[[Arrays], Any] = lambda block: block,
    ) -> Generator[Any, None, None]:
        """Yields `send(block)` for each block. `send` usually copies it to the device.

        If the pool has workers, blocks that are slow to load are made `prefetch` blocks ahead.
        """
        pool = pool or WorkerPool(0)
        is_large = _bytes_per_example(self.source) * self.sampler.batch_size > _BYTES_WORTH_A_THREAD
        if pool.size and self.source.is_thread_safe and (_runs_ahead(self.source) or is_large):
            yield from _Prefetcher(self, pool, send).blocks(prefetch)
            return
        for plan in self.plans(chunk_size=None):
            block, chunks = plan.empty_block()
            for load, out in chunks:
                load(out, pool)
            yield send(self.collate(block))

    def collate(self, block: Arrays) -> Arrays:
        """Lets the source finish a loaded block, and tells it where this process's rows start."""
        share_start = self.process_index * self.sampler.batch_size // self.process_count
        return self.source.collate(block, share_start if self.is_spmd else 0)

    def block_starts(self) -> Iterator[int]:
        """Yields the number of each block's first batch."""
        if self.stop is None:
            return itertools.count(self.start, self.block_batches)
        return iter(range(self.start, self.stop, self.block_batches))

    def plans(self, chunk_size: int | None) -> Iterator[_BlockPlan]:
        """Yields each block's plan, with at most `chunk_size` examples in each of its loads.

        A plan starts its downloads and keeps them alive, so planning ahead is what reads ahead.
        """
        recycler = Recycler() if self.source.overwrites_rows else None
        plans = (self._plan(first, chunk_size, recycler) for first in self.block_starts())
        return read_ahead(plans, math.ceil(self.source.examples_ahead / self.sampler.batch_size))

    def _plan(self, first: int, chunk_size: int | None, recycler: Recycler | None) -> _BlockPlan:
        """Plans this process's share of the block that starts with batch number `first`."""
        rows = self.sampler.rows(first, self.block_batches)
        share = self.sampler.batch_size // self.process_count
        start = self.process_index * share
        own_rows = np.s_[:, np.arange(start - self.borrows_row, start + share)]
        indices = rows.indices[own_rows]
        seeds = None if rows.seeds is None else rows.seeds[own_rows].ravel()
        # Even an empty pack is loaded, because its source writes padding of its own.
        are_packs = indices.ndim == 3
        real_indices = np.concatenate(indices) if are_packs else indices[indices != PADDING]
        chunk_size = chunk_size or indices.size
        loads = []
        for start in range(0, len(real_indices), chunk_size):
            part = slice(start, min(start + chunk_size, len(real_indices)))
            loads.append(
                (self.source.plan(real_indices[part], None if seeds is None else seeds[part]), part)
            )
        extras = {name: array[own_rows] for name, array in rows.extras.items()}
        return _BlockPlan(indices.shape[:2], self.source.fields, loads, extras, recycler)


class _Prefetcher:
    """Makes a stream's blocks ahead of time, in the three stages of a worker pool."""

    def __init__(self, stream: Stream, pool: WorkerPool, send: Callable[[Arrays], Any]) -> None:
        self._stream, self._pool, self._send = stream, pool, send
        chunk_size = math.ceil(stream.sampler.batch_size / stream.process_count / pool.size)
        if stream.source.needs_decoding:
            chunk_size = min(chunk_size, _EXAMPLES_PER_CHUNK)
        self._plans = stream.plans(chunk_size)
        self._abandoned = threading.Event()

    def blocks(self, prefetch: int) -> Iterator[Any]:
        """Yields the sent blocks in order, whichever thread finishes first."""
        futures = (
            self._pool.senders.submit(self._finish, self._pool.planner.submit(self._start))
            for _ in self._stream.block_starts()
        )
        try:
            for future in read_ahead(futures, prefetch):
                yield future.result()
        finally:
            self._abandoned.set()

    def _start(self) -> tuple[Arrays, list[Future[None]]]:
        """Allocates the next block and queues its loads. It runs in the planner thread."""
        block, chunks = next(self._plans).empty_block()
        return block, [self._pool.threads.submit(self._load, *chunk) for chunk in chunks]

    def _load(self, load: Load, out: Arrays) -> None:
        """Fills one chunk of a block. It runs in a loader thread."""
        if not self._abandoned.is_set():
            load(out, self._pool)

    def _finish(self, start: Future[tuple[Arrays, list[Future[None]]]]) -> Any:
        """Waits for a block's loads, then collates and sends it. It runs in a sender thread."""
        block, loads = start.result()
        for load in loads:
            load.result()
        return None if self._abandoned.is_set() else self._send(self._stream.collate(block))
