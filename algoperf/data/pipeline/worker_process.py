"""A worker process, for decoding that would hold the GIL.

Each is this module run as a program, so it imports neither the user's main script nor a framework.
A thread of the parent sends it a job over a socket and reads the reply straight into the batch,
with the GIL released. So there is no shared memory to size, to recycle or to leak.
"""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from algoperf.errors import UsageError

Job: TypeAlias = Callable[[dict[str, np.ndarray]], None]  # Can be pickled, and fills the arrays.


class WorkerProcess:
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

    def run(self, job: Job, out: dict[str, np.ndarray]) -> None:
        try:
            _send(self.socket, (job, {name: (a.shape, a.dtype) for name, a in out.items()}))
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
        job, shapes = _receive(channel)
        out = {name: np.empty(*shape_and_type) for name, shape_and_type in shapes.items()}
        try:
            job(out)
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
