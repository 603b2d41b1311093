"""Calls functions in a child process, so that a crash or a hang costs only that one call.

A framework reads its environment variables once, when it starts. A child process is therefore also
the only way to try it with other variables.
"""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil
from absl import flags, logging

import algoperf
from algoperf.errors import UsageError

T = TypeVar("T")

ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "PJRT_DEVICE": "CPU"}
_LAUNCHER_PREFIXES = "SLURM_", "TORCHELASTIC_", "LOCAL_", "RANK", "WORLD_SIZE"
# libtpu needs these variables, but a child on the CPU would conclude that it is one of many ranks.
_TPU_SLICE_PREFIXES = "TPU_WORKER_", "MEGASCALE_"


class CallError(Exception):
    """Reports that a called function raised an error or that its process died, and where."""


def environment(overrides: Mapping[str, str]) -> dict[str, str]:
    """Returns the environment for a child process that can import all that this process can.

    The variables of torchrun and Slurm are dropped, or the child would think that it is a rank of
    this process's job.
    """
    dropped = _LAUNCHER_PREFIXES + (
        _TPU_SLICE_PREFIXES if overrides.items() >= ON_THE_CPU.items() else ()
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    folders = dict.fromkeys([str(Path(algoperf.__file__).parents[1]), *filter(None, sys.path)])
    return env | {"PYTHONPATH": os.pathsep.join(folders)} | dict(overrides)


def kill_with_children(process: "subprocess.Popen[bytes]") -> None:
    """Kills a process and all its descendants, even those that torchrun put in another group."""
    if process.poll() is None:
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
    process.wait()


class Worker:
    """Runs functions in one child process, which starts at the first call.

    A call that fails ends the process, and the next call starts a new one.
    """

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.variables = variables
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(self, function: Callable[..., T], *arguments: Any, timeout_sec: float) -> T:
        """Calls the function in the child process, and returns its result.

        A UsageError is raised again here. Any other error, or the death of the process, raises a
        CallError. A call that takes over `timeout_sec` raises a TimeoutError.
        """
        process = self._process or self._start()
        try:
            self._connection.send((function, arguments))
            if not self._connection.poll(max(timeout_sec, 0)):
                raise TimeoutError(f"it did not finish within {timeout_sec:.0f} s")
            result, error = self._connection.recv()
        except (EOFError, ConnectionError):
            status = process.wait()
            self._output.seek(0)
            last_lines = " ".join(self._output.read().strip().splitlines()[-3:])[-600:]
            result, error = None, CallError(f"The process died with status {status}. {last_lines}")
        except BaseException:
            self.close()
            raise
        if error is not None:
            self.close()
            raise error
        return result

    def close(self) -> None:
        """Kills the child process, if there is one, and all that it has started."""
        if self._process is not None:
            kill_with_children(self._process)
            self._process = None
            self._connection.close()
            self._output.close()

    def _start(self) -> "subprocess.Popen[bytes]":
        self._connection, child_end = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        program = f"from {__name__} import serve; serve({child_end.fileno()})"
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                env=environment(self.variables),
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[child_end.fileno()],
            )
        return self._process


def serve(descriptor: int) -> None:
    """Runs in the child process, and answers calls until the parent closes the connection."""
    flags.FLAGS.mark_as_parsed()
    logging.set_verbosity(logging.WARNING)
    connection = Connection(descriptor)
    while True:
        function, arguments = connection.recv()
        try:
            connection.send((function(*arguments), None))
        except (UsageError, CallError) as error:
            connection.send((None, error))
        except (Exception, SystemExit) as error:
            connection.send((None, CallError(describe(error))))


def describe(error: BaseException) -> str:
    """Returns the error's type, its first line, and its innermost location outside a library."""
    frames = traceback.extract_tb(error.__traceback__)
    libraries = ("-packages/torch", "-packages/jax", "-packages/flax", "/lib/python3.", "<")
    non_library = [
        frame
        for frame in frames
        if "/algoperf/" in frame.filename or not any(part in frame.filename for part in libraries)
    ]
    candidates = [
        frame for frame in non_library if "/diagnose/" not in frame.filename
    ] or non_library
    location = (
        f" (at {Path(candidates[-1].filename).name}, line {candidates[-1].lineno})"
        if non_library
        else ""
    )
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:400]}{location}"
