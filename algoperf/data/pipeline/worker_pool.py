"""The threads that load batches, and the processes that they can hand work to."""

import concurrent.futures
import contextlib
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
from absl import logging

from algoperf.data.pipeline.worker_process import Job, WorkerDiedError, WorkerProcess
from algoperf.storage.download import Content, Download

_ATTEMPTS = 3  # A job that kills so many workers in a row would kill any.
_WATCH_PERIOD_SEC = 0.5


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
        self._closed = threading.Event()
        self._watcher = threading.Thread(
            target=_watch, args=(self._workers, self._closed), name="algoperf-workers", daemon=True
        )
        weakref.finalize(self, _close_workers, self._workers, self._closed)

    def offload(self, job: Job, out: dict[str, np.ndarray]) -> None:
        """Runs a job in the calling thread's own worker process, and waits for it to fill `out`.

        It is for work that holds the GIL. A pool of size 0 runs the job directly. If the
        worker dies, a new one runs the job again, so the batches stay the same.
        """
        if not self.size:
            return job(out)
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._run_in_worker(job, out)
            except WorkerDiedError as error:
                logging.warning("%s A new worker takes its place.", error)
        return self._run_in_worker(job, out)

    def wait(self, download: Download) -> Content:
        """Returns a download's content, or raises `CancelledError` if the pool is closed first."""
        return download.result(self._require_open)

    def close(self) -> None:
        """Kills the worker processes, drops the queued work, and waits for the threads to end."""
        with self._lock:
            self._closed.set()
        for worker in self._workers.values():
            worker.process.kill()
        for pool in (self.planner, self.threads, self.senders):
            pool.shutdown(cancel_futures=True)
        if self._watcher.is_alive():
            self._watcher.join()
        _close_workers(self._workers, self._closed)

    def _run_in_worker(self, job: Job, out: dict[str, np.ndarray]) -> None:
        """Runs a job in the calling thread's worker. It starts one first, if there is none."""
        with self._lock:
            self._require_open()
            if (thread := threading.get_ident()) not in self._workers:
                self._workers[thread] = WorkerProcess()
            if not self._watcher.is_alive():
                self._watcher.start()
        try:
            self._workers[thread].run(job, out)
        except WorkerDiedError:
            with self._lock:
                self._require_open()  # Closing the pool kills the workers too.
                self._workers.pop(thread).close()
            raise

    def _require_open(self) -> None:
        if self._closed.is_set():
            raise concurrent.futures.CancelledError


def _watch(workers: dict[int, WorkerProcess], closed: threading.Event) -> None:
    """Continues any stopped worker, which would hold up the training loop and so its signals."""
    while not closed.wait(_WATCH_PERIOD_SEC):
        for worker in list(workers.values()):
            if time.monotonic() - worker.job_began > _WATCH_PERIOD_SEC:
                with contextlib.suppress(psutil.Error):
                    _continue_if_stopped(psutil.Process(worker.process.pid))


def _continue_if_stopped(process: psutil.Process) -> None:
    if process.status() == psutil.STATUS_STOPPED:
        logging.warning("Input worker %d was stopped by a signal, and is continued.", process.pid)
        process.resume()


def _close_workers(workers: dict[int, WorkerProcess], closed: threading.Event) -> None:
    closed.set()
    for worker in workers.values():
        worker.close()
