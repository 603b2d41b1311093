"""Opens the queue of training batches at a given position, so that a trial can resume."""

import itertools
from collections.abc import Iterator
from typing import Any

from absl import logging

from algoperf import spec
from algoperf.backends.input_queue import InputQueue
from algoperf.workloads.base import Workload


class CountedQueue(Iterator[spec.Batch]):
    """Wraps a queue of the user's own making, and counts the batches that are drawn from it.

    Such a queue cannot seek, so it reaches `start` by drawing and dropping all the batches before.
    """

    def __init__(self, queue: Iterator[spec.Batch], start: int) -> None:
        self._queue = queue
        self.position = start
        if start:
            logging.warning(
                "This workload has an input queue of its own, which cannot seek, so the resume is "
                "replaying %d batches.",
                start,
            )
        self._replayed_batch: Any = (
            next(itertools.islice(queue, start - 1, None)) if start else None
        )

    def __next__(self) -> spec.Batch:
        self.position += 1
        return next(self._queue)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)

    def peek(self) -> spec.Batch:
        """Returns a batch without moving on: the last one that was replayed to reach the start."""
        return self._replayed_batch


def open_queue(
    workload: spec.Workload, rng: spec.RandomState, data_dir: str, batch_size: int, start: int
) -> InputQueue | CountedQueue:
    """Returns the workload's training queue, whose next batch is number `start`, from 0."""
    if type(workload)._build_input_queue is Workload._build_input_queue:
        assert isinstance(workload, Workload)
        return workload._build_input_queue(rng, "train", data_dir, batch_size, start=start)
    return CountedQueue(workload._build_input_queue(rng, "train", data_dir, batch_size), start)
