"""Starts algoperf's processes as forks of one that has imported the frameworks already.

A new interpreter spends about five seconds on those imports. A fork is still a process of its own,
with a fresh state, its own environment, and a real process ID that can be signalled. The tests put
`ForkingPopen` in the place of `subprocess.Popen`, so this also serves the processes that a suite or
`algoperf check` starts. A command gets a new interpreter wherever a fork could differ from one.
"""

import contextlib
import fcntl
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import subprocess
import sys
from multiprocessing.reduction import DupFd
from pathlib import Path

ROOT = Path(__file__).parents[1]
SCRIPT = ROOT / "submission_runner.py"

_FORKABLE = (
    str(SCRIPT),
    "-m algoperf ",
    "-m algoperf.diagnose.",
    "-P -c from algoperf.diagnose.",
)
# Variables with these prefixes may be read when Python starts or a framework is imported.
_READ_EARLY = ("JAX_", "MKL_", "PYTHON", "TORCH", "CXX", "CUDA_", "LD_")
# A fork can still apply these, through jax.config. Each has the type of its value.
_JAX_SETTINGS = {
    "JAX_NUM_CPU_DEVICES": int,
    "JAX_COMPILATION_CACHE_DIR": str,
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": float,
}
# PYTHONPATH is checked apart, and Inductor sets its variable by itself.
_HARMLESS = {*_JAX_SETTINGS, "PYTHONPATH", "TORCHINDUCTOR_CACHE_DIR"}
_FIRST_ENVIRONMENT, _FIRST_PATH = dict(os.environ), [str(ROOT), *sys.path]

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preloaded"])


def start_server():
    """Starts the server before a test can change the working folder, from which it imports."""
    with contextlib.chdir(ROOT):
        multiprocessing.forkserver.ensure_running()


class ForkingPopen(subprocess.Popen):
    """Makes a `ForkedProcess` where that is the same as a new interpreter, and else a `Popen`."""

    def __new__(cls, args, *positional, **options):
        words = [str(word) for word in args] if isinstance(args, list) else []
        env = dict(options.get("env") or os.environ)
        if words[:1] == ["env"]:  # A suite puts a job's variables in front of its command.
            while "=" in words[1]:
                env.update([words.pop(1).split("=", 1)])
            del words[0]
        writes_to_files = all(hasattr(options.get(name), "fileno") for name in ("stdout", "stderr"))
        if writes_to_files and not positional and _can_fork(words, env):
            return ForkedProcess(words, **options | {"env": env})
        return super().__new__(cls)


def _can_fork(words, env):
    names = {name for name in {*env, *_FIRST_ENVIRONMENT} if name.startswith(_READ_EARLY)}
    return (
        words[:1] == [sys.executable]
        and " ".join(words[1:]).startswith(_FORKABLE)
        and all(env.get(name) == _FIRST_ENVIRONMENT.get(name) for name in names - _HARMLESS)
        and {"", *_FIRST_PATH}.issuperset(env.get("PYTHONPATH", "").split(os.pathsep))
    )


class ForkedProcess:
    """Runs a Python command in a fork of the server, with the methods of a `subprocess.Popen`."""

    def __init__(self, args, *, env, stdin, stdout, stderr, cwd=None, pass_fds=(), preexec_fn=None):
        assert stdin == subprocess.DEVNULL  # That is what multiprocessing gives a child.
        self.args = args
        descriptors = {1: stdout.fileno(), 2: stderr.fileno(), **{fd: fd for fd in pass_fds}}
        files = {number: _PassedFile(fd) for number, fd in descriptors.items()}
        arguments = args[1:], env, cwd or os.getcwd(), _FIRST_PATH, files, preexec_fn
        self._process = _CONTEXT.Process(target=_run, args=arguments)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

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


class _PassedFile:
    """Passes a file descriptor to the fork, where it arrives as its number in that process."""

    def __init__(self, descriptor):
        self._descriptor = descriptor

    def __reduce__(self):
        return _receive, (DupFd(self._descriptor),)


def _receive(passed):
    """Returns the descriptor, moved out of the range of numbers that `_run` will assign."""
    moved = fcntl.fcntl(descriptor := passed.detach(), fcntl.F_DUPFD_CLOEXEC, 900)
    os.close(descriptor)
    return moved


def _run(arguments, env, cwd, path, files, preexec_fn):
    """Does in the fork what starting an interpreter with these arguments would do."""
    for number, descriptor in files.items():
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    sys.path[:] = path  # multiprocessing has passed on the test's, with its submissions' folders.
    if preexec_fn:
        preexec_fn()
    if "OMP_NUM_THREADS" in env:
        sys.modules["torch"].set_num_threads(int(env["OMP_NUM_THREADS"]))
    for name in _JAX_SETTINGS.keys() & env.keys():
        sys.modules["jax"].config.update(name.lower(), _JAX_SETTINGS[name](env[name]))
    match arguments:
        case ["-P", "-c", code]:
            exec(code, {})
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case _:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
