"""Runs jobs as Slurm job arrays."""

import collections
import functools
import math
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import logging

from algoperf.errors import UsageError
from algoperf.records.slurm_files import BatchFiles, read_tasks
from algoperf.suites.executors import slurm_client, slurm_task
from algoperf.suites.executors.base import (
    Executor,
    JobState,
    StartedJobs,
    TransientError,
    quote,
    require_program,
    with_variables,
)
from algoperf.suites.executors.slurm_task import SlurmCommand
from algoperf.suites.options import SuiteOptions, seconds_in
from algoperf.suites.plan import Job

# Jobs that an earlier release has queued look for SlurmCommand in this module.
__all__ = ["Slurm", "SlurmCommand"]

_MAX_ARRAY = 1000  # Slurm's default limit.
_WARNING_SEC = 120  # A job is told to write a checkpoint this long before its allocation ends.
_CORES_FOR_A_GPU = 8
_DAY_SEC = 86400
# sbatch's words for an array that is larger than the site allows, or than the queue has room for.
_TOO_MANY_JOBS = re.compile(r"Invalid job array|MaxSubmit|GrpSubmit|temporarily unable to accept")
# With these flags, sbatch would not simply queue the suite's jobs and return.
_REFUSED_FLAGS = ("array", "wrap", "test-only")

# The script opens the logs itself, because sbatch cannot name a file with a backslash in its path.
# Since Slurm 22.05, srun may not inherit --cpus-per-task, and would give each rank one core.
_SCRIPT = """\
#!/bin/bash
job=${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}${{SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
exec >>{folder}/"$job"_0_log.out 2>>{folder}/"$job"_0_log.err
srun --unbuffered --export=ALL ${{SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK}} \\
    {python} -c 'from {module} import main; main()' {task_file}
"""


class Slurm(Executor):
    """Submits jobs with sbatch and polls them with squeue.

    A handle is `<array>_<index>`, or the id of a job that was submitted alone.
    """

    poll_sec = 10.0
    handle_pattern = r"\d+(_\d+)?"

    def __init__(self, options: SuiteOptions, logs: Path) -> None:
        super().__init__(options, logs)
        self._folder, self._max_array = logs.absolute() / "slurm", _MAX_ARRAY

    def describe(self, jobs: Sequence[Job]) -> str:
        examples = {job.framework: job for job in jobs}.values()
        sbatch_flags = dict.fromkeys(shlex.join(self._resources(job)) for job in examples)
        return f"on Slurm, in arrays with {' or '.join(sbatch_flags)}"

    def check(self, jobs: Sequence[Job]) -> None:
        require_program("sbatch", "Run this on a login node, or pass --executor=local.")
        super().check(jobs)

    def command(self, job: Job) -> str:
        return shlex.join(["srun", f"--cpus-per-task={self._cores(job)}", *self._command(job)])

    def submit(self, jobs: Sequence[Job], running: Sequence[str]) -> Iterator[StartedJobs]:
        """Submits the jobs in arrays, so that no more than --parallel can run at once.

        Slurm can limit only each array by itself. So an array may be longer than --parallel only
        if the suite has no other job in the queue, and it then takes up all the room.
        """
        waiting_jobs, handles = list(jobs), list(running)
        while waiting_jobs:
            if files := BatchFiles.unconfirmed(self._folder):
                batch = self._recover(files, waiting_jobs, handles)
            elif room := self.room(waiting_jobs, handles):
                batch = self._submit_array(waiting_jobs[: room if handles else None])
            else:
                return
            if batch:
                self.poll_sec = 0.5
            yield batch
            started_names = {job.name for job, _ in batch}
            waiting_jobs = [job for job in waiting_jobs if job.name not in started_names]
            handles += [handle for _, handle in batch]

    def confirm(self) -> None:
        if files := BatchFiles.unconfirmed(self._folder):
            files.confirm()

    def states(self, handles: Sequence[str]) -> dict[str, JobState]:
        """Returns each job's state. A job that squeue no longer lists has ended."""
        # Polls are frequent just after jobs are submitted, and then slow down to spare Slurm.
        self.poll_sec = min(Slurm.poll_sec, 1.1 * self.poll_sec)
        return dict.fromkeys(handles, JobState.ENDED) | slurm_client.live_states(handles)

    def stop(self, handles: Sequence[str], *, at_once: bool = False) -> None:
        if handles:  # Slurm sends SIGTERM, and then SIGKILL after its own grace period.
            slurm_client.call("scancel", "--quiet", "--", *handles)

    def apply_parallel(self, handles: Sequence[str]) -> None:
        sizes = collections.Counter(h.partition("_")[0] for h in handles if "_" in h)
        room = (self.options.parallel or len(handles)) - (len(handles) - sizes.total())
        for array, size in sizes.items():
            limit = max(1, min(size, room))  # To Slurm, 0 would mean no limit.
            room -= limit
            try:
                slurm_client.call(
                    "scontrol", "update", f"JobId={array}", f"ArrayTaskThrottle={limit}"
                )
            except TransientError:
                raise
            except OSError as error:
                # Slurm sets the limit, but then objects for each of the jobs that has ended.
                if "already finished" not in str(error):
                    raise

    def log_of(self, job: Job, handle: str) -> str:
        return str(self.logs / "slurm" / f"{handle}_0_log.err")

    def _submit_array(self, jobs: Sequence[Job]) -> StartedJobs:
        """Submits the first job together with those that need the same resources.

        It returns no jobs if Slurm wants a smaller array, which the next call then submits.
        """
        files, resources = BatchFiles.new(self._folder), self._resources(jobs[0])
        jobs = [job for job in jobs if self._resources(job) == resources][: self._max_array]
        script = _SCRIPT.format(
            folder=quote(str(self._folder)),
            python=quote(sys.executable),
            module=slurm_task.__name__,
            task_file=quote(str(files.task_file)),
        )
        files.write(script, [self._task(job) for job in jobs])
        try:
            job_id = slurm_client.submit([*self._plumbing(len(jobs)), *resources], files.script)
        except OSError as error:
            is_too_many = _TOO_MANY_JOBS.search(str(error))
            if is_too_many and len(jobs) > 1:
                files.withdraw()
                self._max_array = len(jobs) // 2
                return []
            if is_too_many or isinstance(error, TransientError):
                raise TransientError(error) from None
            # The files stay unconfirmed, in case a wrapper of sbatch failed after it submitted.
            raise OSError(f"Slurm refused the jobs. {error}") from None
        return list(zip(jobs, _handles(job_id, len(jobs)), strict=True))

    def _recover(
        self, files: BatchFiles, jobs: Sequence[Job], running: Sequence[str]
    ) -> StartedJobs:
        """Returns the jobs that Slurm accepted in a call of sbatch whose outcome was not recorded.

        sbatch may have timed out after Slurm took the jobs, or the driver may have been killed.
        """
        try:
            job_id = slurm_client.find(files.script)
        except OSError as error:
            raise TransientError(error) from None
        if job_id is None:
            files.withdraw()
            return []
        tasks, batch, unwanted_handles = read_tasks(files.task_file), [], []
        jobs_by_command = {tuple(self._command(job)): job for job in jobs}
        for task, handle in zip(tasks, _handles(job_id, len(tasks)), strict=True):
            if job := jobs_by_command.get(tuple(task["command"])):
                batch.append((job, handle))
            elif handle not in running:  # The job has finished, or the suite has changed since.
                unwanted_handles.append(handle)
        self.stop(unwanted_handles)
        if batch:
            logging.info("Slurm has accepted job %s already, so it is not submitted again.", job_id)
        return batch

    def _task(self, job: Job) -> dict[str, Any]:
        """Returns the arguments of a job's `SlurmCommand`."""
        max_restarts, max_renewals = self._requeues(job)
        command = self._command(job)
        return {"command": command, "max_restarts": max_restarts, "max_renewals": max_renewals}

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

    def _allocation_sec(self) -> float:
        limit = self.options.time_limit_sec
        default_sec = limit + _WARNING_SEC if limit else _DAY_SEC
        return seconds_in(self.options.slurm_time or "") or default_sec

    def _plumbing(self, job_count: int) -> list[str]:
        """Returns the flags of sbatch that do not ask for resources."""
        log = f"{str(self._folder).replace('%', '%%')}/{'%A_%a' if job_count > 1 else '%j'}_0_log"
        flags = [
            "--job-name=algoperf",
            "--export=ALL",
            f"--signal=USR2@{min(_WARNING_SEC, math.ceil(self._allocation_sec() / 4))}",
            "--open-mode=append",
            # These get Slurm's own messages, such as the reason for which it ended a job.
            "--output=/dev/null" if "\\" in log else f"--output={log}.out",
            "--error=/dev/null" if "\\" in log else f"--error={log}.err",
        ]
        if job_count > 1:
            flags.append(f"--array=0-{job_count - 1}%{self.options.parallel or job_count}")
        return flags

    def _resources(self, job: Job) -> list[str]:
        """Returns a job's resources as sbatch flags. Jobs with equal flags can share an array."""
        options = self.options
        if not (options.slurm_partition or "").isprintable():
            raise UsageError("slurm_partition must be one line of text.")
        values = {
            "nodes": options.nodes,
            "ntasks-per-node": self.ranks(job, options.gpus or 0),
            "cpus-per-task": self._cores(job),
            "gpus-per-node": options.gpus,
            "mem": options.memory_gib and f"{options.memory_gib}G",
            "partition": options.slurm_partition,
            "time": math.ceil(self._allocation_sec() / 60),
            "requeue": True,
        } | self._extra_flags
        return [f"--{k}" if v is True else f"--{k}={v}" for k, v in values.items() if v]

    @functools.cached_property
    def _extra_flags(self) -> dict[str, str | bool]:
        """Parses --slurm_args into a mapping of sbatch's options."""
        text = self.options.slurm_args or ""
        try:
            words = [re.fullmatch(r"--([a-z][-a-z]*)(?:=(.+))?", w) for w in shlex.split(text)]
        except ValueError:
            words = [None]
        if not all(word and word[0].isprintable() for word in words):
            raise UsageError(f"slurm_args is {text!r}, but takes only --name and --name=value.")
        flags: dict[str, str | bool] = {word[1]: word[2] or True for word in words if word}
        if flags.keys() & {"cluster", "clusters"}:
            raise UsageError("slurm_args cannot name a cluster. Set SLURM_CLUSTERS instead.")
        if refused_names := [name for name in _REFUSED_FLAGS if name in flags]:
            raise UsageError(
                f"slurm_args cannot have --{refused_names[0]}, because the suite makes the arrays "
                "and waits for them itself. Leave it out."
            )
        flags.pop("wait", None)  # `suite run` waits for the jobs, and needs their ids at once.
        return flags


def _handles(job_id: str, job_count: int) -> list[str]:
    """Returns the handles of the jobs that one call of sbatch has queued."""
    return [f"{job_id}_{index}" for index in range(job_count)] if job_count > 1 else [job_id]
