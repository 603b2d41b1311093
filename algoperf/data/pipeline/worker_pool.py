"""The threads that load batches, and the processes that they can hand work to."""

import concurrent.futures
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from algoperf.data.pipeline.worker_process import Job, WorkerProcess

T = TypeVar("T")


class WorkerPool:
    """With a size of 0, the caller's thread does all the work. Nothing starts until it is used."""

    def __init__(self, size: int, transfer_threads: int = 1) -> None:
        self.size = size
        # Plans have a thread of their own, since shuffling an epoch of ImageNet would stall a step.
        self.planner = ThreadPoolExecutor(1, "algoperf-planner")
        self.threads = ThreadPoolExecutor(max(size, 1), "algoperf-loader")
        self.senders = ThreadPoolExecutor(transfer_threads, "algoperf-sender")
        self._workers: dict[int, WorkerProcess] = {}  # By the thread that each one serves.
        self._lock = threading.Lock()
        self._closed = False
        weakref.finalize(self, _close_workers, self._workers)

    def offload(self, job: Job, out: dict[str, np.ndarray]) -> None:
        """Runs a job that holds the GIL in this thread's own process."""
        if not self.size:
            return job(out)
        with self._lock:
            self._require_open()
            if (thread := threading.get_ident()) not in self._workers:
                self._workers[thread] = WorkerProcess()
        return self._workers[thread].run(job, out)

    def wait(self, future: Future[T]) -> T:
        """For a download, but not past `close`."""
        while not future.done():
            self._require_open()
            concurrent.futures.wait([future], timeout=0.2)
        return future.result()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in self._workers.values():
            worker.process.kill()
        for pool in (self.planner, self.threads, self.senders):
            pool.shutdown(cancel_futures=True)
        _close_workers(self._workers)

    def _require_open(self) -> None:
        if self._closed:
            raise concurrent.futures.CancelledError


def _close_workers(workers: dict[int, WorkerProcess]) -> None:
    for worker in workers.values():
        worker.close()
