"""Defines the interface between the driver and an executor, and what executors share."""

import abc
import enum
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from algoperf.errors import UsageError
from algoperf.suites.options import SuiteOptions
from algoperf.suites.plan import Job

StartedJobs = list[tuple[Job, str]]  # Each job comes with its handle.

_PACKAGES = {"pytorch": "torch", "jax": "jax", "xla": "torch_xla"}
_PRINT_MISSING_PACKAGES = (
    "import importlib.util as u, sys; print(*(n for n in sys.argv[1:] if not u.find_spec(n)))"
)
# Slurm, kubectl and gcloud use these words for a failure that lies in the network or in a busy or
# restarting server, and not in the request.
_TRANSIENT_CAUSE = re.compile(
    r"(?i)timed out|i/o timeout|handshake timeout|deadline exceeded|temporarily|temporary failure"
    r"|try again|unable to (contact|connect)|connection (failure|refused|reset)|was refused"
    r"|standby mode|zero bytes were|unexpected message|service ?unavailable|transport endpoint"
    r"|protocol authentication|communication .*failure"
)


class TransientError(OSError):
    """Reports that a scheduler could not serve a request now, but may well do so later."""


class JobState(enum.StrEnum):
    """What an executor knows about a job that it has started."""

    QUEUED = "queued"
    RUNNING = "running"
    ENDED = "ended"
    REFUSED = "refused"  # The job rejected its input, so a restart would not help.


class Executor(abc.ABC):
    """Starts, polls and stops jobs in one kind of place, such as a Slurm cluster.

    A started job is known by its *handle*: a string with which any process can find the job again.
    """

    poll_sec: float  # How long the driver waits between calls of `states`.
    handle_pattern: str  # A regular expression that every handle matches.
    jobs_outlive_driver = True  # Whether jobs keep running after `suite run` is stopped.
    shares_file_system = True  # Whether jobs see this machine's files, such as the data.

    def __init__(self, options: SuiteOptions, logs: Path) -> None:
        self.options, self.logs = options, logs

    @abc.abstractmethod
    def describe(self, jobs: Sequence[Job]) -> str:
        """Returns a phrase that says where the jobs run, and with what resources.

        It raises UsageError for settings that could not work on any machine.
        """

    @abc.abstractmethod
    def command(self, job: Job) -> str:
        """Returns the shell command that starts a job, for dry runs and for suite.json."""

    @abc.abstractmethod
    def submit(self, jobs: Sequence[Job], running: Sequence[str]) -> Iterator[StartedJobs]:
        """Starts as many jobs as there is room for, and yields each batch once it has started.

        The caller records each batch, which may be empty, and calls `confirm` before it goes on.
        After a TransientError it can be called again, and then starts no job a second time.
        """

    def confirm(self) -> None:  # noqa: B027 - most need nothing
        """Notes that the last batch is recorded, so that no later `submit` yields it again."""

    @abc.abstractmethod
    def states(self, handles: Sequence[str]) -> dict[str, JobState]:
        """Returns the state of each handle's job, or raises OSError if it cannot tell now."""

    @abc.abstractmethod
    def stop(self, handles: Sequence[str], *, at_once: bool = False) -> None:
        """Tells jobs to write a checkpoint and stop. With `at_once`, local jobs are killed."""

    def apply_parallel(self, handles: Sequence[str]) -> None:  # noqa: B027 - most need nothing
        """Holds the jobs that an earlier invocation has queued to a changed --parallel."""

    def log_of(self, job: Job, handle: str) -> str | None:
        """Returns the path of a job's log, or None if the log is not on this machine."""
        return None

    def check(self, jobs: Sequence[Job]) -> None:
        """Raises UsageError if this machine lacks a program or package to start the jobs."""
        packages_by_python: dict[str, set[str]] = {}
        for job in jobs:
            package = _PACKAGES[job.framework.partition("_")[0]]
            packages_by_python.setdefault(self.python(job), {"algoperf"}).add(package)
        for python, packages in packages_by_python.items():
            require_program(python, "Give --python or --xla_python a Python interpreter.")
            if missing_packages := output_of(
                [python, "-c", _PRINT_MISSING_PACKAGES, *sorted(packages)]
            ).split():
                raise UsageError(
                    f"{python} lacks {' and '.join(missing_packages)}. Install it there, pass "
                    "other "
                    "--frameworks, or name another interpreter in --python or --xla_python."
                )

    def python(self, job: Job) -> str:
        """Returns the Python interpreter that runs a job."""
        xla_venv_python = Path(sys.prefix).with_name(".venv-xla") / "bin" / "python"
        configured_python = (job.is_xla and self.options.xla_python) or self.options.python
        return os.path.expanduser(
            configured_python
            or (str(xla_venv_python) if job.is_xla and xla_venv_python.exists() else sys.executable)
        )

    def ranks(self, job: Job, gpus: int) -> int:
        """Returns the number of processes that a job has on each node.

        Only PyTorch needs several: one process of JAX or XLA drives all of a node's devices.
        """
        return (self.options.ranks or gpus or 1) if job.framework == "pytorch" else 1

    def room(self, jobs: Sequence[Job], running: Sequence[str]) -> int:
        """Returns how many of the jobs --parallel allows beside those that are started already."""
        return max(0, self.options.parallel - len(running)) if self.options.parallel else len(jobs)

    def environment(self, job: Job, threads: int | None) -> dict[str, str]:
        """Returns the environment variables to set for a job.

        The number of threads is fixed, because it changes the last bits of results on a CPU.
        """
        variables = {"OMP_NUM_THREADS": str(threads)} if threads else {}
        if job.is_xla and not (self.options.tpu_type or "CPU_NUM_DEVICES" in os.environ):
            variables["CPU_NUM_DEVICES"] = "4"  # With one device there would be nothing to shard.
        return variables | dict(job.env)


def with_variables(variables: Mapping[str, str], command: Sequence[str]) -> list[str]:
    """Returns the command with `env NAME=value ...` in front of it."""
    return ["env", *(f"{name}={value}" for name, value in variables.items()), *command]


def quote(word: str) -> str:
    """Quotes a word for bash, in a form that sbatch, YAML and Kubernetes also leave unchanged.

    Kubernetes would expand `$(NAME)` even inside quotes, and sbatch refuses some line endings, so
    such characters are written as escapes.
    """
    if word.isascii() and word.isprintable() and "$" not in word:
        return shlex.quote(word)
    safe_byte = re.compile(rb"[-\w ./=:,]")
    parts = (chr(b) if safe_byte.match(bytes([b])) else f"\\x{b:02x}" for b in os.fsencode(word))
    return f"$'{''.join(parts)}'"


def require_program(name: str, advice: str) -> None:
    if not shutil.which(name):
        raise UsageError(f"The program {name} was not found. {advice}")


def output_of(
    command: Sequence[str], *, env: Mapping[str, str] | None = None, timeout_sec: float = 900
) -> str:
    """Runs a command and returns its standard output, or raises OSError if it fails.

    That is a TransientError if the command hangs, is killed or cannot reach its server. The command
    gets no input, so that one that asks a question fails and does not hang.
    """
    name = " ".join(itertools.takewhile(lambda word: not word.startswith("-"), command[:3]))
    try:
        process = subprocess.run(
            command,
            env=env,
            timeout=timeout_sec,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C must not cut off a job's submission halfway.
        )
    except subprocess.TimeoutExpired:
        raise TransientError(f"`{name}` gave no answer in {timeout_sec:g} s.") from None
    # A site's wrapper around a command may lose its exit status, which leaves only the complaint.
    is_unanswered = not process.stdout and _TRANSIENT_CAUSE.search(process.stderr)
    if process.returncode or is_unanswered:
        last_lines = "\n".join((process.stdout + process.stderr).strip().splitlines()[-10:])
        is_transient = process.returncode < 0 or _TRANSIENT_CAUSE.search(last_lines)
        error_type = TransientError if is_transient else OSError
        raise error_type(f"`{name}` exited with {process.returncode}:\n{last_lines}")
    return process.stdout
