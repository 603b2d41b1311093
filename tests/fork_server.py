"""Starts `algoperf run` in a fork of a process that has imported the frameworks already.

A new interpreter spends about five seconds on those imports. A fork is still a process of its own,
with a fresh state, its own environment and a real process ID that can be signalled. A command gets
a new interpreter whenever a fork could differ from one: see `can_fork`.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
from multiprocessing.reduction import DupFd
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "submission_runner.py"

# Variables with these prefixes may be read when Python starts or a framework is imported.
_READ_EARLY = ("JAX_", "OMP_", "MKL_", "PYTHON", "TORCH", "CXX", "CUDA_", "LD_")
_DEVICE_COUNT = "JAX_NUM_CPU_DEVICES"  # A fork can still set this one, through jax.config.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preloaded"])
_first_environment = dict(os.environ)


def can_fork(command, env):
    """Returns whether a fork would do just what a new interpreter does with this command."""
    names = {name for name in {*env, *_first_environment} if name.startswith(_READ_EARLY)}
    names -= {_DEVICE_COUNT, "TORCHINDUCTOR_CACHE_DIR"}  # Inductor sets that one by itself.
    is_a_plain_run = [*map(str, command[:2])] == [sys.executable, str(SCRIPT)]
    return is_a_plain_run and all(env.get(name) == _first_environment.get(name) for name in names)


class ForkedProcess:
    """Runs a command for which `can_fork` holds, and has the methods of a `subprocess.Popen`."""

    def __init__(self, command, *, env, cwd, stdout, stderr):
        self.args = command
        streams = _OpenFile(stdout.fileno()), _OpenFile(stderr.fileno())
        self._process = _CONTEXT.Process(target=_run, args=(command[1:], env, cwd, streams))
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


class _OpenFile:
    """A file descriptor that multiprocessing passes on to the fork, where it is `detach()`ed."""

    def __init__(self, descriptor):
        self._descriptor = descriptor

    def __reduce__(self):
        return _itself, (DupFd(self._descriptor),)


def _itself(value):
    return value


def _run(arguments, env, cwd, streams):
    for number, stream in enumerate(streams, 1):
        os.dup2(stream.detach(), number)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    if _DEVICE_COUNT in env:
        sys.modules["jax"].config.update("jax_num_cpu_devices", int(env[_DEVICE_COUNT]))
    sys.argv = [str(argument) for argument in arguments]
    runpy.run_path(sys.argv[0], run_name="__main__")
