"""Runs jobs side by side on this machine, each with cores and GPUs of its own."""

import contextlib
import functools
import os
import shlex
import signal
import socket
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
from absl import logging

from algoperf.data.pipeline.resources import usable_cores
from algoperf.distributed.env import without_rank_variables
from algoperf.errors import BAD_USAGE, UsageError
from algoperf.records import machine, suite_folder
from algoperf.suites.executors.base import Executor, JobState, StartedJobs, with_variables
from algoperf.suites.options import SuiteOptions
from algoperf.suites.plan import Job

_TORCHRUN = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]


@dataclass(frozen=True)
class Slot:
    """The cores and GPUs that one job has to itself."""

    cores: list[int]
    gpus: list[str]


class Local(Executor):
    """Runs each job as a child process. A handle is `<host> <pid> <start time> <cores>`."""

    poll_sec = 0.2
    handle_pattern = r"\S+ \d{1,9} -?\d{1,18}( \d{1,9})*"
    jobs_outlive_driver = False

    def __init__(self, options: SuiteOptions, logs: Path) -> None:
        super().__init__(options, logs)
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def describe(self, jobs: Sequence[Job]) -> str:
        if self.options.nodes > 1:
            raise UsageError(f"nodes is {self.options.nodes}, which needs --executor=slurm.")
        slot, count = self._slots[0], len(self._slots)
        devices = f"{len(slot.gpus)} GPU(s)" if slot.gpus else self.options.tpu_type or "no GPU"
        return (
            f"on this machine, {count} at a time, each with {len(slot.cores)} core(s) and {devices}"
        )

    def check(self, jobs: Sequence[Job]) -> None:
        slot, cores, gpus = self._slots[0], len(_cores()), len(_gpus())
        if len(slot.cores) > cores or len(slot.gpus) > gpus:
            raise UsageError(
                f"Each job needs {len(slot.cores)} core(s) and {len(slot.gpus)} GPU(s), but this "
                f"machine has {cores} core(s) and {gpus} GPU(s). Pass another --hardware, "
                "--cores, --gpus or --executor."
            )
        super().check(jobs)

    def command(self, job: Job) -> str:
        return shlex.join(self._command(job, self._slots[0]))

    def submit(self, jobs: Sequence[Job], running: Sequence[str]) -> Iterator[StartedJobs]:
        busy_cores = {int(core) for handle in running for core in handle.split()[3:]}
        free_slots = [slot for slot in self._slots if busy_cores.isdisjoint(slot.cores)]
        if len(free_slots) > len(jobs):  # With slots to spare, prefer the idlest cores.
            load = dict(enumerate(psutil.cpu_percent(0.1, percpu=True)))
            free_slots.sort(key=lambda slot: sum(load.get(core, 0) for core in slot.cores))
        for job, slot in zip(jobs, free_slots, strict=False):
            yield [(job, self._start(job, slot))]

    def states(self, handles: Sequence[str]) -> dict[str, JobState]:
        def state(handle: str) -> JobState:
            if child := self._children.get(handle):
                endings = {None: JobState.RUNNING, BAD_USAGE: JobState.REFUSED}
                return endings.get(child.poll(), JobState.ENDED)
            return JobState.RUNNING if _process(handle) else JobState.ENDED

        return {handle: state(handle) for handle in handles}

    def stop(self, handles: Sequence[str], *, at_once: bool = False) -> None:
        for process in filter(None, map(_process, handles)):
            with contextlib.suppress(psutil.Error):
                # torchrun would give its ranks only 30 s, so they are told directly.
                ranks = process.children() if _TORCHRUN[1] in process.cmdline() else [process]
                for member in [*process.children(True), process] if at_once else ranks or [process]:
                    member.send_signal(signal.SIGKILL if at_once else signal.SIGTERM)

    def log_of(self, job: Job, handle: str = "") -> str:
        return str(suite_folder.job_log(self.logs, job.name))

    @functools.cached_property
    def _slots(self) -> list[Slot]:
        """Divides this machine's cores and GPUs into equal slots, one for each running job.

        There is always at least one slot, even if it is larger than the machine, so that a dry run
        can plan for other hardware. `check` refuses such a slot before a real run.
        """
        options, cores, gpus = self.options, _cores(), _gpus()
        gpus_per_job = min(1, len(gpus)) if options.gpus is None else options.gpus
        jobs_by_devices = (
            1 if options.tpu_type else max(1, len(gpus) // gpus_per_job) if gpus_per_job else None
        )
        count = min(jobs_by_devices or len(cores), options.parallel or len(cores))
        cores_per_job = options.cores or max(
            len(cores) // count if jobs_by_devices else 1, options.ranks or 1
        )
        cores += range(max(cores) + 1, max(cores) + 1 + cores_per_job - len(cores))
        gpus += map(str, range(len(gpus), gpus_per_job))
        return [
            Slot(
                cores[index * cores_per_job :][:cores_per_job],
                gpus[index * gpus_per_job :][:gpus_per_job],
            )
            for index in range(min(count, len(cores) // cores_per_job))
        ]

    def _command(self, job: Job, slot: Slot) -> list[str]:
        ranks, launcher = self.ranks(job, len(slot.gpus)), []
        if ranks > 1:
            launcher = [*_TORCHRUN, "--rdzv-endpoint=127.0.0.1:0", f"--nproc-per-node={ranks}"]
        threads = 1 if slot.gpus else max(1, len(slot.cores) // ranks)
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(slot.gpus)} | self.environment(job, threads)
        return with_variables(variables, [self.python(job), *launcher, *job.arguments])

    def _start(self, job: Job, slot: Slot) -> str:
        """Starts a job pinned to its slot's cores, and returns its handle."""
        pin = getattr(os, "sched_setaffinity", None)
        with suite_folder.open_job_log(Path(self.log_of(job))) as file:
            child = subprocess.Popen(
                self._command(job, slot),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=without_rank_variables(os.environ),
                preexec_fn=pin and functools.partial(pin, 0, slot.cores),
            )
        handle = " ".join(map(str, (*_identity(psutil.Process(child.pid)), *slot.cores)))
        self._children[handle] = child
        return handle


def _identity(process: psutil.Process) -> tuple[str, int, int]:
    """Returns a process's host, id and start time, which together are never reused.

    The start is in hundredths of a second since the boot, so setting the clock does not change it.
    """
    return (
        socket.gethostname(),
        process.pid,
        round(100 * (process.create_time() - psutil.boot_time())),
    )


def _process(handle: str) -> psutil.Process | None:
    """Returns the process of a handle if it is still running on this machine, or else None."""
    host, pid, recorded_start = handle.split()[:3]
    if host != socket.gethostname():
        message = (
            "Some jobs were started on the machine %s. They cannot be seen from here, so they are "
            "treated as ended. Check there that they are not still running."
        )
        logging.log_first_n(logging.WARNING, message, 1, host)
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(int(pid))
        this_host, _, process_start = _identity(process)
        if (
            this_host == host
            and abs(process_start - int(recorded_start)) < 150
            and process.status() != "zombie"
        ):
            return process
    return None


def _cores() -> list[int]:
    """Returns the numbers of the cores that this process may use."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(usable_cores())
    return sorted(allowed)[: usable_cores()]


def _gpus() -> list[str]:
    """Returns the GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in map(str.strip, visible.split(",")) if name not in ("", "-1")]
    return list(map(str, range(machine.describe_gpus()["gpu_count"])))
