"""Runs jobs as Slurm job arrays, which it submits through submitit."""

import itertools
import math
import os
import re
import shlex
import signal
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any

from algoperf.errors import STOPPED, UsageError, require_packages
from algoperf.suites.executors.base import (
    Executor,
    JobState,
    StartedJobs,
    output_of,
    require_program,
    with_variables,
)
from algoperf.suites.options import seconds_in
from algoperf.suites.plan import Job

_MAX_ARRAY = 1000  # Slurm's default limit.
_WARNING_SEC = 120  # A job is told to write a checkpoint this long before its allocation ends.
_CORES_FOR_A_GPU = 8
_DAY_SEC = 86400
_RUNNING = ("RUNNING", "COMPLETING")


class Slurm(Executor):
    """Submits jobs with sbatch and polls them with squeue. A handle is `<array>_<index>`."""

    poll_sec = 10.0
    handle_pattern = r"\d+(_\d+)?"

    def describe(self, jobs: Sequence[Job]) -> str:
        sbatch_flags = dict.fromkeys(
            self._sbatch(job) for job in {j.framework: j for j in jobs}.values()
        )
        return f"on Slurm, in arrays with {' or '.join(sbatch_flags)}"

    def check(self, jobs: Sequence[Job]) -> None:
        require_packages("--executor=slurm", "submitit")
        require_program("sbatch", "Run this on a login node, or pass --executor=local.")
        if "%" in str(self.logs.absolute()):
            raise UsageError(f"Slurm would expand the % in {self.logs}. Pass another --output_dir.")
        super().check(jobs)

    def command(self, job: Job) -> str:
        return shlex.join(["srun", *self._command(job)])

    def submit(self, jobs: Sequence[Job], running: Sequence[str]) -> Iterator[StartedJobs]:
        # Without this setting, importing submitit closes all of this process's log handlers.
        os.environ.setdefault("SUBMITIT_LOG_LEVEL", "NOCONFIG")
        import submitit

        for _, group in itertools.groupby(sorted(jobs, key=self._sbatch), self._sbatch):
            similar_jobs = list(group)
            for array_jobs in (
                similar_jobs[start : start + _MAX_ARRAY]
                for start in range(0, len(similar_jobs), _MAX_ARRAY)
            ):
                array = submitit.SlurmExecutor(self.logs / "slurm")
                array.update_parameters(**self._parameters(array_jobs[0]))
                tasks = [
                    SlurmCommand(self._command(job), *self._requeues(job)) for job in array_jobs
                ]
                try:
                    slurm_jobs = array.submit_array(tasks)
                except submitit.core.utils.FailedJobError as error:
                    raise OSError(f"Slurm refused the jobs. {error}") from None
                yield [
                    (job, slurm_job.job_id)
                    for job, slurm_job in zip(array_jobs, slurm_jobs, strict=True)
                ]
        self.poll_sec = 0.5

    def states(self, handles: Sequence[str]) -> dict[str, JobState]:
        """Returns each job's state. A job that squeue no longer lists has ended.

        It does not ask sacct, which works only on clusters that have accounting turned on.
        """
        # Polls are frequent just after jobs are submitted, and then slow down to spare Slurm.
        self.poll_sec = min(Slurm.poll_sec, 1.1 * self.poll_sec)
        squeue = ["squeue", "--noheader", "--all", "--array", f"--user={os.getuid()}"]
        slurm_states = dict(
            line.split() for line in output_of([*squeue, "--format=%i %T"]).splitlines()
        )
        states = {
            handle: JobState.RUNNING if state in _RUNNING else JobState.QUEUED
            for handle, state in slurm_states.items()
        }
        return {handle: states.get(handle, JobState.ENDED) for handle in handles}

    def stop(self, handles: Sequence[str], *, at_once: bool = False) -> None:
        if handles:  # Slurm sends SIGTERM, and then SIGKILL after its own grace period.
            output_of(["scancel", "--quiet", "--", *handles])

    def log_of(self, job: Job, handle: str) -> str:
        return str(self.logs / "slurm" / f"{handle}_0_log.err")

    def _requeues(self, job: Job) -> tuple[int, int]:
        """Returns a job's `max_restarts` and `max_renewals`, for its `SlurmCommand`.

        A job that needs several allocations is requeued after each, so those requeues are allowed
        on top of --max_restarts.
        """
        options = self.options
        limit, allocation = options.time_limit_sec, seconds_in(options.slurm_time or "")
        if limit and not allocation:  # Then the end of the allocation is the time limit.
            return options.max_restarts, 0
        renewals = int((limit or 2 * (job.budget_sec or 0)) // (allocation or _DAY_SEC))
        return options.max_restarts + renewals, options.max_restarts + renewals

    def _cores(self, job: Job) -> int:
        """Returns the number of cores for each of a job's Slurm tasks."""
        ranks, gpus = self.ranks(job, self.options.gpus or 0), self.options.gpus or 0
        return max(1, (self.options.cores or _CORES_FOR_A_GPU * gpus) // ranks)

    def _command(self, job: Job) -> list[str]:
        variables = self.environment(job, 1 if self.options.gpus else self._cores(job))
        return with_variables(variables, [self.python(job), *job.arguments])

    def _parameters(self, job: Job) -> dict[str, Any]:
        """Returns the resources to request for a job, as submitit's parameters."""
        options = self.options
        limit = options.time_limit_sec
        seconds = seconds_in(options.slurm_time or "") or (
            limit + _WARNING_SEC if limit else _DAY_SEC
        )
        parameters = {
            "job_name": "algoperf",
            "nodes": options.nodes,
            "ntasks_per_node": self.ranks(job, options.gpus or 0),
            "cpus_per_task": self._cores(job),
            "gpus_per_node": options.gpus,
            "mem": options.memory_gib and f"{options.memory_gib}G",
            "partition": options.slurm_partition,
            "time": math.ceil(seconds / 60),
            "signal_delay_s": min(_WARNING_SEC, math.ceil(seconds / 4)),
            "array_parallelism": options.parallel or _MAX_ARRAY,
            "additional_parameters": {"requeue": True} | self._extra_parameters(),
        }
        if not (options.slurm_partition or "").isprintable():
            raise UsageError("slurm_partition must be one line of text.")
        return {name: value for name, value in parameters.items() if value}

    def _extra_parameters(self) -> dict[str, str | bool]:
        """Parses --slurm_args into a mapping of sbatch's options."""
        text = self.options.slurm_args or ""
        try:
            words = [re.fullmatch(r"--([a-z][-a-z]*)(?:=(.+))?", w) for w in shlex.split(text)]
        except ValueError:
            words = [None]
        if not all(word and word[0].isprintable() for word in words):
            raise UsageError(f"slurm_args is {text!r}, but takes only --name and --name=value.")
        if re.search(r"--clusters?\b", text):
            raise UsageError("slurm_args cannot name a cluster. Set SLURM_CLUSTERS instead.")
        return {word[1]: word[2] or True for word in words if word}

    def _sbatch(self, job: Job) -> str:
        """Returns a job's resources as sbatch flags. Jobs with equal flags can share an array."""
        parameters = self._parameters(job)
        parameters |= parameters.pop("additional_parameters")
        flags = {k.replace("_", "-"): v for k, v in parameters.items()}
        hidden_flags = ("job-name", "signal-delay-s", "array-parallelism")
        words = (
            f"--{k}" if v is True else f"--{k}={v}"
            for k, v in flags.items()
            if k not in hidden_flags
        )
        return shlex.join(words)


class SlurmCommand:
    """What srun starts for each rank: it runs the job's command, and passes signals on to it.

    When an allocation is about to end, it lets the job write a checkpoint and then requeues it, as
    long as there have been fewer than `max_renewals` restarts. After more than `max_restarts`, it
    refuses to run. The command is a list, so no shell ever interprets it.
    """

    def __init__(self, command: list[str], max_restarts: int, max_renewals: int) -> None:
        self._command, self._max_restarts, self._max_renewals = command, max_restarts, max_renewals

    def __call__(self) -> None:
        import submitit

        restarts, signals = int(os.environ.get("SLURM_RESTART_COUNT", 0)), []
        if restarts > self._max_restarts:
            raise SystemExit(
                f"error: Slurm has restarted this job {restarts} times, which is more than "
                "--max_restarts allows."
            )
        run = subprocess.Popen(self._command, stdin=subprocess.DEVNULL)

        # submitit's own handlers would ignore SIGTERM, and requeue before a checkpoint is whole.
        def pass_on(number: int, frame: object) -> None:
            signals.append(number)
            run.send_signal(signal.SIGTERM)

        for number in (signal.SIGTERM, signal.SIGUSR2):
            signal.signal(number, pass_on)
        status, job = run.wait(), submitit.JobEnvironment()
        out_of_time = set(signals) == {signal.SIGUSR2} and status in (STOPPED, -signal.SIGUSR2)
        if out_of_time and job.global_rank == 0 and restarts < self._max_renewals:
            output_of(["scontrol", "requeue", job.job_id])
        elif status and not out_of_time:
            raise SystemExit(status if status > 0 else 128 - status)
