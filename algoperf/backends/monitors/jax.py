"""Observes the devices of this process under JAX."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from algoperf.backends.monitors.base import Compilation, DeviceMonitor
from algoperf.distributed.group import ControlGroup


def memory_stats(device: Any) -> dict[str, int]:
    """Returns what the device says of its memory. A CPU or a Pathways device says nothing."""
    try:
        return device.memory_stats() or {}
    except jax.errors.JaxRuntimeError:
        return {}


class JaxMonitor(DeviceMonitor):
    """Reads the devices' memory counters, follows the compiler's events, and runs jax.profiler."""

    def __init__(self, group: ControlGroup) -> None:
        self._group = group
        self._compilations: list[tuple[float, Compilation]] = []  # Each with its starting time.
        self._has_hit_cache = False

    @contextlib.contextmanager
    def watching_compilations(self) -> Iterator[None]:
        jax.monitoring.register_event_listener(self._on_event)
        jax.monitoring.register_event_time_span_listener(self._on_span)
        try:
            yield
        finally:
            jax.monitoring.unregister_event_listener(self._on_event)
            jax.monitoring.unregister_event_time_span_listener(self._on_span)

    def take_compilations(self) -> list[Compilation]:
        compilations, self._compilations = self._compilations, []
        return [compilation for _, compilation in compilations]

    def compile_cache_folder(self) -> str | None:
        settings = jax.config.values
        is_enabled = settings["jax_enable_compilation_cache"]
        return settings["jax_compilation_cache_dir"] if is_enabled else None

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

    def _on_event(self, event: str, **_: str | int) -> None:
        if event == "/jax/compilation_cache/cache_hits":
            self._has_hit_cache = True

    def _on_span(self, event: str, start_time: float, end_time: float, **labels: str | int) -> None:
        """Notes a span of tracing, lowering or compiling, in place of any that it encloses."""
        if not event.startswith("/jax/core/compile/"):
            return
        was_cached, self._has_hit_cache = self._has_hit_cache, False
        while self._compilations and self._compilations[-1][0] >= start_time:
            was_cached |= self._compilations.pop()[1].was_cached
        compilation = Compilation(str(labels.get("fun_name")), end_time - start_time, was_cached)
        self._compilations.append((start_time, compilation))
