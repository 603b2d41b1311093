"""What the driver needs of a place where jobs run."""

import abc
import enum
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from algoperf.errors import UsageError
from algoperf.suites.options import SuiteOptions
from algoperf.suites.plan import Job

StartedJobs = list[tuple[Job, str]]  # Each with its handle.

_PACKAGES = {"pytorch": "torch", "jax": "jax", "xla": "torch_xla"}
_PRINT_MISSING_PACKAGES = (
    "import importlib.util as u, sys; print(*(n for n in sys.argv[1:] if not u.find_spec(n)))"
)


class JobState(enum.StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    ENDED = "ended"
    REFUSED = "refused"  # It ended on bad input, so that a restart would be no use.


class Executor(abc.ABC):
    """A job is known by a *handle*: text, from which another process can find it too."""

    poll_sec: float
    jobs_outlive_driver = True
    shares_file_system = True

    def __init__(self, options: SuiteOptions, logs: Path) -> None:
        self.options, self.logs = options, logs

    @abc.abstractmethod
    def describe(self, jobs: Sequence[Job]) -> str:
        """What each job gets. Raises UsageError for settings that cannot work anywhere."""

    @abc.abstractmethod
    def command(self, job: Job) -> str:
        """As a shell would take it."""

    @abc.abstractmethod
    def submit(self, jobs: Sequence[Job], running: Sequence[str]) -> Iterator[StartedJobs]:
        """Starts as many as there is room for, and yields each lot as soon as it is under way."""

    @abc.abstractmethod
    def states(self, handles: Sequence[str]) -> dict[str, JobState]:
        """Raises OSError if that cannot be found out now."""

    @abc.abstractmethod
    def stop(self, handles: Sequence[str], *, at_once: bool = False) -> None: ...

    def log_of(self, job: Job, handle: str) -> str | None:
        return None

    def check(self, jobs: Sequence[Job]) -> None:
        """That the jobs can be started from this machine."""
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
        xla_venv_python = Path(sys.prefix).with_name(".venv-xla") / "bin" / "python"
        configured_python = (job.is_xla and self.options.xla_python) or self.options.python
        return os.path.expanduser(
            configured_python
            or (str(xla_venv_python) if job.is_xla and xla_venv_python.exists() else sys.executable)
        )

    def ranks(self, job: Job, gpus: int) -> int:
        """On each node. One process of JAX or XLA drives all of a node's devices."""
        return (self.options.ranks or gpus or 1) if job.framework == "pytorch" else 1

    def environment(self, job: Job, threads: int | None) -> dict[str, str]:
        """The thread count is fixed, since it changes the last bits of a CPU's results."""
        variables = {"OMP_NUM_THREADS": str(threads)} if threads else {}
        if job.is_xla and not (self.options.tpu_type or "CPU_NUM_DEVICES" in os.environ):
            variables["CPU_NUM_DEVICES"] = "4"  # With one device there would be nothing to shard.
        return variables | dict(job.env)


def with_variables(variables: Mapping[str, str], command: Sequence[str]) -> list[str]:
    return ["env", *(f"{name}={value}" for name, value in variables.items()), *command]


def require_program(name: str, advice: str) -> None:
    if not shutil.which(name):
        raise UsageError(f"The program {name} was not found. {advice}")


def output_of(command: Sequence[str]) -> str:
    """With no input, so that a question fails and does not wait."""
    process = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        start_new_session=True,  # Ctrl-C must not cut off a job's submission halfway.
    )
    if process.returncode:
        last_lines = "\n".join((process.stdout + process.stderr).strip().splitlines()[-10:])
        raise OSError(f"`{' '.join(command[:3])}` exited with {process.returncode}:\n{last_lines}")
    return process.stdout
