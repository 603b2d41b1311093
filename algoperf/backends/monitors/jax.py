"""Observes the devices of this process under JAX."""

import contextlib
from pathlib import Path
from typing import Any

import jax

from algoperf.backends.monitors.base import DeviceMonitor
from algoperf.distributed.group import ControlGroup


def memory_stats(device: Any) -> dict[str, int]:
    """Returns what the device says of its memory. A CPU or a Pathways device says nothing."""
    try:
        return device.memory_stats() or {}
    except jax.errors.JaxRuntimeError:
        return {}


class JaxMonitor(DeviceMonitor):
    """Reads the devices' memory counters, and runs jax.profiler."""

    def __init__(self, group: ControlGroup) -> None:
        self._group = group

    def trace(self, folder: Path) -> contextlib.AbstractContextManager[object]:
        if self._group.size > 1:
            folder /= f"rank_{self._group.rank}"
        return jax.profiler.trace(folder)

    def peak_memory_bytes(self) -> int | None:
        """Returns the peak since the process began, because JAX cannot reset its count."""
        # A TPU counts a program's temporaries apart from the arrays, as reserved.
        keys = "peak_bytes_in_use", "peak_bytes_reserved"
        all_stats = map(memory_stats, jax.local_devices())
        return max(sum(stats.get(key, 0) for key in keys) for stats in all_stats) or None
