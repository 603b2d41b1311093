"""Loads the batches that an order plans."""

import collections
import itertools
import math
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from algoperf.data.pipeline.samplers import PADDING, Sampler
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.data.source import Arrays, Load, Source, allocate

T = TypeVar("T")

_EXAMPLES_PER_CHUNK = 64
_BYTES_PER_BLOCK = 1 << 19
_BYTES_WORTH_A_THREAD = 1 << 21
_MAX_BATCHES_PER_BLOCK = 32


def batches_per_block(source: Source, batch_size: int) -> int:
    """Small batches are made many at a time, since most of their cost is per call."""
    if _runs_ahead(source):
        return 1
    fitting = _BYTES_PER_BLOCK // (_bytes_per_example(source) * batch_size)
    return max(1, min(_MAX_BATCHES_PER_BLOCK, fitting))


def read_ahead(items: Iterator[T], count: int) -> Iterator[T]:
    """Gives out each once `count` more have been drawn, which is what starts their work."""
    waiting = collections.deque(itertools.islice(items, count))
    for item in items:
        waiting.append(item)
        yield waiting.popleft()
    while waiting:
        yield waiting.popleft()


def _runs_ahead(source: Source) -> bool:
    return source.needs_decoding or source.is_mapped


def _bytes_per_example(source: Source) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in source.fields.values())


class _Plan(NamedTuple):
    shape: tuple[int, ...]  # Batches and rows.
    loads: list[tuple[Load, slice]]
    extras: Arrays


@dataclass(frozen=True, kw_only=True)
class Stream:
    """Blocks of batches from number `start` on, each array [batches, rows, ...].

    What a batch holds depends on the source, the order and its number alone. Of each global
    batch, a process loads the contiguous share that `process_index` names.
    """

    source: Source
    order: Sampler
    start: int = 0
    stop: int | None = None
    block_batches: int = 1  # More than 1 only for an order with no padding.
    process_index: int = 0
    process_count: int = 1
    is_spmd: bool = False  # Whether a step sees the whole batch, and not that share alone.
    borrows_row: bool = False  # Puts the row before that share in front of it, cyclically.

    def blocks(
        self,
        loaders: WorkerPool | None = None,
        prefetch: int = 2,
        send: Callable[[Arrays], Any] = lambda block: block,
    ) -> Generator[Any, None, None]:
        """Yields `send(block)`. With loaders, blocks that take long are made `prefetch` ahead."""
        loaders = loaders or WorkerPool(0)
        is_large = _bytes_per_example(self.source) * self.order.batch_size > _BYTES_WORTH_A_THREAD
        first_row = self.is_spmd * self.process_index * self.order.batch_size // self.process_count

        def deliver(block: Arrays) -> Any:
            return send(self.source.collate(block, first_row))

        if loaders.size and (_runs_ahead(self.source) or is_large):
            yield from self._prefetched(loaders, prefetch, deliver)
            return
        for plan in self._plans(chunk_size=None):
            block, chunks = self._allocate(plan)
            for load, out in chunks:
                load(out, loaders)
            yield deliver(block)

    def _prefetched(
        self, loaders: WorkerPool, prefetch: int, send: Callable[[Arrays], Any]
    ) -> Iterator[Any]:
        share = math.ceil(self.order.batch_size / self.process_count / loaders.size)
        chunk_size = min(share, _EXAMPLES_PER_CHUNK) if self.source.needs_decoding else share
        plans, abandoned = self._plans(chunk_size), threading.Event()

        def run(load: Load, out: Arrays) -> None:
            if not abandoned.is_set():
                load(out, loaders)

        def start() -> tuple[Arrays, list[Future[None]]]:
            block, chunks = self._allocate(next(plans))
            return block, [loaders.threads.submit(run, *chunk) for chunk in chunks]

        def finish(started: Future[tuple[Arrays, list[Future[None]]]]) -> Any:
            block, loads = started.result()
            for load in loads:
                load.result()
            return None if abandoned.is_set() else send(block)

        # Whichever thread is done first, blocks leave this queue in the order of their numbers.
        queued = (
            loaders.senders.submit(finish, loaders.planner.submit(start)) for _ in self._starts()
        )
        try:
            for ready in read_ahead(queued, prefetch):
                yield ready.result()
        finally:
            abandoned.set()

    def _starts(self) -> Iterator[int]:
        if self.stop is None:
            return itertools.count(self.start, self.block_batches)
        return iter(range(self.start, self.stop, self.block_batches))

    def _plans(self, chunk_size: int | None) -> Iterator[_Plan]:
        """A plan starts its downloads and keeps them alive, so planning ahead is reading ahead."""
        plans = (self._plan(first, chunk_size) for first in self._starts())
        return read_ahead(plans, math.ceil(self.source.examples_ahead / self.order.batch_size))

    def _plan(self, first: int, chunk_size: int | None) -> _Plan:
        rows = self.order.rows(first, self.block_batches)
        share = self.order.batch_size // self.process_count
        start = self.process_index * share
        ours = np.s_[:, np.arange(start - self.borrows_row, start + share)]
        indices = rows.indices[ours]
        seeds = None if rows.seeds is None else rows.seeds[ours].ravel()
        are_packs = indices.ndim == 3  # Even an empty one is loaded: it has padding of its own.
        real = np.concatenate(indices) if are_packs else indices[indices != PADDING]
        chunk_size = chunk_size or indices.size
        loads = []
        for start in range(0, len(real), chunk_size):
            part = slice(start, min(start + chunk_size, len(real)))
            loads.append(
                (self.source.plan(real[part], None if seeds is None else seeds[part]), part)
            )
        return _Plan(indices.shape[:2], loads, {name: a[ours] for name, a in rows.extras.items()})

    def _allocate(self, plan: _Plan) -> tuple[Arrays, list[tuple[Load, Arrays]]]:
        """An empty block, and each load with the rows that it is to fill."""
        arrays = allocate(self.source.fields, math.prod(plan.shape))
        chunks = [
            (load, {name: a[part] for name, a in arrays.items()}) for load, part in plan.loads
        ]
        block = {name: a.reshape(*plan.shape, *a.shape[1:]) for name, a in arrays.items()}
        return block | plan.extras, chunks
