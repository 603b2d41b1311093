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
    """The threads that make batches: one planner, `size` loaders, and the senders.

    With a size of 0, the caller's thread does all the work. No thread or process starts until it is
    needed.
    """

    def __init__(self, size: int, transfer_threads: int = 1) -> None:
        self.size = size
        # Plans have a thread of their own, since shuffling an epoch of ImageNet would stall a step.
        self.planner = ThreadPoolExecutor(1, "algoperf-planner")
        self.threads = ThreadPoolExecutor(max(size, 1), "algoperf-loader")
        self.senders = ThreadPoolExecutor(transfer_threads, "algoperf-sender")
        self._workers: dict[int, WorkerProcess] = {}  # The key is the id of its loader thread.
        self._lock = threading.Lock()
        self._closed = False
        weakref.finalize(self, _close_workers, self._workers)

    def offload(self, job: Job, out: dict[str, np.ndarray]) -> None:
        """Runs a job in the calling thread's own worker process, and waits for it to fill `out`.

        It is for work that holds the GIL. A pool of size 0 runs the job directly.
        """
        if not self.size:
            return job(out)
        with self._lock:
            self._require_open()
            if (thread := threading.get_ident()) not in self._workers:
                self._workers[thread] = WorkerProcess()
        return self._workers[thread].run(job, out)

    def wait(self, future: Future[T]) -> T:
        """Returns a download's result, or raises `CancelledError` if the pool is closed first."""
        while not future.done():
            self._require_open()
            concurrent.futures.wait([future], timeout=0.2)
        return future.result()

    def close(self) -> None:
        """Kills the worker processes, drops the queued work, and waits for the threads to end."""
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
