"""The cores and the memory that this process may use."""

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
    """Ours and each one above it, in both versions of cgroups: a limit at any level binds."""
    yield from (CGROUPS, CGROUPS / controller)
    with contextlib.suppress(OSError, ValueError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                cgroup = Path(path.lstrip("/"))
                yield from (CGROUPS / controllers / level for level in (cgroup, *cgroup.parents))


def _read_limits(folder: Path, *names: str) -> list[int]:
    """None of them if a file is absent or says that there is no limit."""
    with contextlib.suppress(OSError, ValueError):
        numbers = [int(word) for name in names for word in (folder / name).read_text().split()]
        return numbers if min(numbers) > 0 else []
    return []


def _count_from_env(variable: str) -> int:
    """Slurm writes a count such as 4(x2)."""
    digits = os.environ.get(variable, "").partition("(")[0].partition(",")[0]
    return max(1, int(digits)) if digits.isdecimal() else 1


def local_ranks() -> int:
    return max(_count_from_env("LOCAL_WORLD_SIZE"), _count_from_env("SLURM_STEP_TASKS_PER_NODE"))


def usable_cores() -> int:
    """This rank's share of the job's affinity and quota."""
    host = os.cpu_count() or 1
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else host
    for folder in _cgroup_folders("cpu"):
        quota = _read_limits(folder, "cpu.max") or _read_limits(
            folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        )
        host = min(host, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else host
    # torchrun's ranks inherit one affinity, and srun has given each task its own already.
    sharers = 1 if read_launch().launcher == "srun" else _count_from_env("LOCAL_WORLD_SIZE")
    return max(1, min(affinity // sharers, host // local_ranks()))


def default_worker_count() -> int:
    """One core is left to the training loop."""
    return max(1, usable_cores() - 1)


def usable_memory_bytes() -> int:
    limits = [psutil.virtual_memory().total]
    for folder in _cgroup_folders("memory"):
        limits += _read_limits(folder, "memory.max") + _read_limits(folder, "memory.limit_in_bytes")
    return min(limits) // local_ranks()
