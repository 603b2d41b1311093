"""Runs loads in worker processes.

Each worker is this module run as a program, so it imports neither the user's main script nor a
framework. A thread of the parent sends it a load over a socket and reads the reply straight into
the batch, with the GIL released. So there is no shared memory to size, to recycle or to leak.
"""

import contextlib
import math
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from algoperf.data.source import Arrays, Load
from algoperf.errors import UsageError


def usable_cores() -> int:
    """The cores that this job may use: its affinity, cut to its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):  # No such file, or a quota of "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores or 1, math.ceil(quota / period))
    return cores or 1


def default_worker_count() -> int:
    """One core is left to the training loop."""
    return max(1, usable_cores() - 1)


class WorkerPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._workers = [_Worker() for _ in range(size)]
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(size, "algoperf-loader")

    def submit(self, load: Load, out: Arrays) -> Future[None]:
        return self._threads.submit(self._run, load, out)

    def close(self) -> None:
        for worker in self._workers:
            worker.process.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.process.wait()
            worker.socket.close()

    def _run(self, load: Load, out: Arrays) -> None:
        worker = self._idle.get()
        try:
            worker.run(load, out)
        finally:
            self._idle.put(worker)


class _Worker:
    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair()
        environment = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def run(self, load: Load, out: Arrays) -> None:
        try:
            _send(self.socket, (load, {name: (a.shape, a.dtype) for name, a in out.items()}))
            error = _receive(self.socket)
            if error is None:
                for array in out.values():
                    _receive_into(self.socket, array.data.cast("B"))
        except (EOFError, OSError):
            self.process.kill()
            raise RuntimeError(
                f"Input worker {self.process.pid} died with status {self.process.wait()}. "
                "If the machine ran out of memory, lower --input_workers."
            ) from None
        if error is not None:
            raise error


def _send(channel: socket.socket, message: Any) -> None:
    data = pickle.dumps(message)
    channel.sendall(len(data).to_bytes(8, "little") + data)


def _receive(channel: socket.socket) -> Any:
    length = _receive_into(channel, memoryview(bytearray(8)))
    data = _receive_into(channel, memoryview(bytearray(int.from_bytes(length, "little"))))
    return pickle.loads(data)


def _receive_into(channel: socket.socket, buffer: memoryview) -> memoryview:
    filled = 0
    while filled < len(buffer):
        count = channel.recv_into(buffer[filled:], 0, socket.MSG_WAITALL)
        if not count:
            raise EOFError
        filled += count
    return buffer


def _serve(channel: socket.socket) -> None:
    while True:
        load, shapes = _receive(channel)
        out = {name: np.empty(*shape_and_type) for name, shape_and_type in shapes.items()}
        try:
            load(out)
        except UsageError as error:
            _send(channel, error)
        except Exception:
            _send(channel, RuntimeError(f"An input worker failed:\n{traceback.format_exc()}"))
        else:
            _send(channel, None)
            for array in out.values():
                channel.sendall(array.data)


def _exit_with_parent(parent: int) -> None:
    """An idle worker sees its socket close. This is for one that is stuck in a read."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(0)


if __name__ == "__main__":
    # A scheduler signals the whole job, and it is for the parent to decide when loading stops.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=[int(sys.argv[2])], daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(socket.socket(fileno=int(sys.argv[1])))
