"""Finds how many cores and how much memory this process may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from algoperf.distributed.env import read_launch

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and its ancestors, in cgroups v1 and v2.

    A limit that is set at any of those levels applies to the process.
    """
    yield from (CGROUPS, CGROUPS / controller)
    with contextlib.suppress(OSError, ValueError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                cgroup = Path(path.lstrip("/"))
                yield from (CGROUPS / controllers / level for level in (cgroup, *cgroup.parents))


def _read_limits(folder: Path, *names: str) -> list[int]:
    """Returns the numbers in these files, or an empty list if one is missing or sets no limit."""
    with contextlib.suppress(OSError, ValueError):
        numbers = [int(word) for name in names for word in (folder / name).read_text().split()]
        return numbers if min(numbers) > 0 else []
    return []


def _count_from_env(variable: str) -> int:
    """Returns the count in an environment variable, or 1. Slurm's `4(x2)` counts as 4."""
    digits = os.environ.get(variable, "").partition("(")[0].partition(",")[0]
    return max(1, int(digits)) if digits.isdecimal() else 1


def local_ranks() -> int:
    """Returns how many ranks of the job run on this host."""
    return max(_count_from_env("LOCAL_WORLD_SIZE"), _count_from_env("SLURM_STEP_TASKS_PER_NODE"))


def usable_cores() -> int:
    """Returns this rank's share of the cores that the CPU affinity and the cgroups allow."""
    host = os.cpu_count() or 1
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else host
    for folder in _cgroup_folders("cpu"):
        quota = _read_limits(folder, "cpu.max") or _read_limits(
            folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        )
        host = min(host, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else host
    # Under torchrun all ranks share one affinity, whereas srun gives each task its own.
    sharers = 1 if read_launch().launcher == "srun" else _count_from_env("LOCAL_WORLD_SIZE")
    return max(1, min(affinity // sharers, host // local_ranks()))


def default_worker_count() -> int:
    """Returns one worker for each usable core but one, which is left to the training loop."""
    return max(1, usable_cores() - 1)


def usable_memory_bytes() -> int:
    """Returns this rank's share of the memory that the host and the cgroups allow."""
    limits = [psutil.virtual_memory().total]
    for folder in _cgroup_folders("memory"):
        limits += _read_limits(folder, "memory.max") + _read_limits(folder, "memory.limit_in_bytes")
    return min(limits) // local_ranks()
