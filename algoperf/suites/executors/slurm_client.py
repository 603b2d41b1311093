"""Calls Slurm's commands, in an environment that cannot change what they mean."""

import functools
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from absl import logging

from algoperf.distributed.env import without_rank_variables
from algoperf.suites.executors.base import JobState, TransientError, output_of

_TIMEOUT_SEC = 180  # sbatch itself retries for two minutes while the queue is full.

# The first three filter or reformat what a command acts on. The others would make sbatch block,
# make an array of a single job, or forbid its requeue. Any other SBATCH_ variable, such as the
# account, is a default that a site or a user has chosen, and our own flags take precedence over it.
_ALWAYS_DROPPED = re.compile(
    r"(SQUEUE|SCANCEL|SCONTROL)_.*|SLURM_BITSTR_LEN|SBATCH_(WAIT|ARRAY_INX|NO_REQUEUE)"
)
# Inside an allocation these describe that allocation, and a new job would inherit them.
_OF_AN_ALLOCATION = re.compile(
    r"(SLURMD?|SRUN|PMIX?)_.*|SBATCH_MEM_BIND.*|TMPDIR"
    r"|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
)
_OF_THE_SITE = re.compile(r"SLURM_(CONF|CONF_SERVER|CLUSTERS|JWT|SACK_.*|HINT|MPI_TYPE)")
_RUNNING = ("RUNNING", "COMPLETING")
# Slurm accepts such a job, but does not start it until somebody steps in.
_LASTING_REASON = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config)|\w+PerJob\w*|Invalid(Account|QOS)|BadConstraints"
    r"|DependencyNeverSatisfied|JobHeldAdmin|JobHoldMaxRequeue|.*requeued.held.*"
)


def call(*command: str) -> str:
    """Runs one of Slurm's commands and returns its output, or raises OSError if it fails."""
    return output_of(command, env=_environment(), timeout_sec=_TIMEOUT_SEC)


def submit(flags: Sequence[str], script: Path) -> str:
    """Submits a batch script, and returns the id of the job or the array."""
    output = call("sbatch", "--parsable", *flags, str(script))
    if not (match := re.search(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?$", output, re.MULTILINE)):
        raise TransientError(f"sbatch printed no job id: {output[-500:]!r}")
    return match[1]


def find(script: Path) -> str | None:
    """Returns the id of the job or array that Slurm has made of a script, even if it has ended."""
    rows = _squeue(f"--user={os.getuid()}", "--states=all", "--format=%F %o")
    # A row is an id and a path, in which a newline can come before the script's own name.
    for job_id, path in re.findall(r"^(\d+) (/.*(?:\n(?!\d+ ).*)*)", rows, re.MULTILINE):
        if script.name in path:
            return str(job_id)
    return None


def live_states(handles: Collection[str]) -> dict[str, JobState]:
    """Returns the states of those of the jobs that have not ended.

    It does not ask sacct, which works only on clusters that have accounting turned on.
    """
    rows = _rows(f"--user={os.getuid()}")
    # Asking by id costs Slurm more, but it also finds the jobs of a suite that a colleague began.
    if job_ids := sorted({h.partition("_")[0] for h in handles if h not in rows}):
        # squeue fails for a single id that it has forgotten, but not for a list.
        rows |= _rows(f"--jobs={','.join([*job_ids, job_ids[0]])}")
    states = {}
    for handle in filter(rows.__contains__, handles):
        state, reason = rows[handle]
        states[handle] = JobState.RUNNING if state in _RUNNING else JobState.QUEUED
        if _LASTING_REASON.fullmatch(reason):
            _warn_once(handle.partition("_")[0], reason)
    return states


def _rows(selection: str) -> dict[str, tuple[str, str]]:
    """Returns Slurm's state of each selected job that is in the queue, and its reason for that."""
    rows = {}
    for line in filter(str.strip, _squeue(selection, "--array", "--format=%i %T %r").splitlines()):
        if match := re.fullmatch(r"(\d[\d_+]*) ([A-Z_]+) ?(.*)", line.strip()):
            rows[match[1]] = match[2], match[3]
        elif not line.startswith("CLUSTER: "):  # An answer that is not understood ends no job.
            raise OSError(f"squeue printed {line[:200]!r} in place of a job and its state.")
    return rows


@functools.cache
def _warn_once(job_id: str, reason: str) -> None:
    logging.warning(
        "Slurm will not start job %s as it is, and gives the reason %s. Change or release it with "
        "scontrol, or cancel the suite and run it with another --slurm_time, --slurm_partition or "
        "--slurm_args.",
        job_id,
        reason,
    )


def _squeue(*flags: str) -> str:
    return call("squeue", "--noheader", "--all", *flags)


def _environment() -> dict[str, str]:
    """Returns the environment for Slurm's commands, which sbatch also hands to the jobs."""
    is_in_allocation = "SLURM_JOB_ID" in os.environ

    def is_dropped(name: str) -> bool:
        is_inherited = _OF_AN_ALLOCATION.fullmatch(name) and not _OF_THE_SITE.fullmatch(name)
        return bool(_ALWAYS_DROPPED.fullmatch(name) or (is_in_allocation and is_inherited))

    variables = {k: v for k, v in without_rank_variables(os.environ).items() if not is_dropped(k)}
    if cluster := variables.get("SBATCH_CLUSTERS"):  # squeue must look where sbatch submits.
        variables["SLURM_CLUSTERS"] = cluster
    return variables
