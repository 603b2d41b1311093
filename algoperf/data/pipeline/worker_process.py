"""A worker process, which does the decoding that would hold the GIL in a thread.

A worker is this module run as a program, so it imports neither the user's main script nor a
framework. A thread of the parent sends it a job over a socket, and reads the resulting arrays
straight into the batch, with the GIL released. So there is no shared memory to size, to recycle or
to leak.
"""

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeAlias

import numpy as np

from algoperf.errors import UsageError

# A job fills the arrays that it is given. It must be picklable.
Job: TypeAlias = Callable[[dict[str, np.ndarray]], None]


class WorkerDiedError(RuntimeError):
    """Says that a worker process has ended before it finished its job."""


class WorkerProcess:
    """Starts one worker process, and is the parent's end of the connection to it."""

    def __init__(self) -> None:
        self.job_began = math.inf  # The monotonic time at which the present job was sent, if any.
        self._socket, worker_end = socket.socketpair()
        self._messages = Connection(os.dup(self._socket.fileno()))
        environment = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }
        with worker_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(worker_end.fileno()), str(os.getpid())],
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[worker_end.fileno()],
                start_new_session=True,
            )

    def run(self, job: Job, out: dict[str, np.ndarray]) -> None:
        """Has the worker run `job`, and fills `out` with its results or raises its error."""
        self.job_began = time.monotonic()
        try:
            shapes = {name: (array.shape, array.dtype) for name, array in out.items()}
            self._messages.send((job, shapes))
            error = self._messages.recv()
            if error is None:
                for array in out.values():
                    _receive_into(self._socket, array.data.cast("B"))
        except (EOFError, OSError):
            self.process.kill()
            raise WorkerDiedError(
                f"Input worker {self.process.pid} died with status {self.process.wait()}. "
                "If the machine ran out of memory, lower --input_workers."
            ) from None
        finally:
            self.job_began = math.inf
        if error is not None:
            raise error

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._messages.close()
        self._socket.close()


def _receive_into(channel: socket.socket, buffer: memoryview) -> None:
    """Fills `buffer` from the socket. `Connection` would copy the bytes while holding the GIL."""
    filled = 0
    while filled < len(buffer):
        count = channel.recv_into(buffer[filled:], 0, socket.MSG_WAITALL)
        if not count:
            raise EOFError
        filled += count


def _serve(channel: socket.socket) -> None:
    """Runs jobs in the worker. Each reply is an error, or else None and then the raw arrays."""
    messages = Connection(os.dup(channel.fileno()))
    while True:
        job, shapes = messages.recv()
        out = {name: np.empty(*shape_and_type) for name, shape_and_type in shapes.items()}
        try:
            job(out)
        except UsageError as error:
            messages.send(error)
        except Exception:
            messages.send(RuntimeError(f"An input worker failed:\n{traceback.format_exc()}"))
        else:
            messages.send(None)
            for array in out.values():
                channel.sendall(array.data)


def _exit_with_parent(parent: int) -> None:
    """Ends the worker once its parent has died, even if it is stuck in reading a file.

    An idle worker does not need this, because it sees its socket close.
    """
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(0)


if __name__ == "__main__":
    # A scheduler signals every process of a job, but only the parent decides when loading stops.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=[int(sys.argv[2])], daemon=True).start()
    with contextlib.suppress(EOFError, OSError):
        _serve(socket.socket(fileno=int(sys.argv[1])))
