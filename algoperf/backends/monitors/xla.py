"""Observes torch_xla, and warns when a submission makes it compile again and again."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch_xla.debug.metrics as met
import torch_xla.debug.profiler as xp
from absl import logging

from algoperf.backends.monitors.base import Compilation
from algoperf.backends.monitors.pytorch import PyTorchMonitor

# Any submission compiles in its first steps: its state is created, and its learning rate leaves
# 0, which XLA treats as a constant.
_SETTLING_STEPS = 3
# After those, this many steps that compile earn a warning.
_COMPILES_IN_A_ROW, _COMPILES_IN_ALL = 3, 10


def _compile_count() -> int:
    return met.counter_value("UncachedCompile") or 0


class XlaMonitor(PyTorchMonitor):
    """Reads torch_xla's counters, and runs its profiler."""

    def watching_compilations(self) -> contextlib.AbstractContextManager[object]:
        self._compiles_seen = self._nanoseconds_seen = self._cache_hits = 0  # A trial clears them.
        return contextlib.nullcontext()

    def take_compilations(self) -> list[Compilation]:
        """Returns one entry for all that was compiled, because torch_xla names no programs."""
        hits = met.counter_value("PersistentCacheHit") or 0
        if (count := _compile_count() + hits) == self._compiles_seen:
            return []
        _, nanoseconds, _ = met.metric_data("CompileTime") or (0, 0, ())
        seconds, was_cached = (nanoseconds - self._nanoseconds_seen) / 1e9, hits > self._cache_hits
        self._compiles_seen, self._nanoseconds_seen, self._cache_hits = count, nanoseconds, hits
        return [Compilation("XLA", seconds, was_cached)]

    def compile_cache_folder(self) -> str | None:
        # torch_xla.runtime.initialize_cache sets this variable too.
        return os.environ.get("XLA_PERSISTENT_CACHE_PATH")

    @contextlib.contextmanager
    def trace(self, folder: Path) -> Iterator[None]:
        xp.start_trace(folder)
        try:
            yield
        finally:
            xp.stop_trace()

    def compile_counts(self) -> dict[str, Any]:
        fallbacks = (name for name in met.counter_names() if name.startswith("aten::"))
        return {
            "compiles": _compile_count(),
            "host_fallbacks": {name: met.counter_value(name) for name in fallbacks},
        }

    def metrics_report(self) -> str | None:
        return met.metrics_report()


class RecompileWatch:
    """Follows the steps of one trial, and warns once if too many of them compile."""

    def __init__(self) -> None:
        self._steps = self._count_before_step = 0
        self._steps_that_compiled: list[int] = []

    def begin_step(self) -> None:
        self._count_before_step = _compile_count()

    def end_step(self) -> None:
        self._steps += 1
        if self._steps <= _SETTLING_STEPS or _compile_count() <= self._count_before_step:
            return
        has_warned = self._compiles_too_often()
        self._steps_that_compiled.append(self._steps)
        if self._compiles_too_often() and not has_warned:
            logging.warning(
                "The submission keeps recompiling, on its own clock: XLA has compiled %d programs "
                "in %d steps. Look for a Python number that changes and is used as an exponent, "
                "an index or a shape, and hold it in a tensor on the device.",
                *(_compile_count(), self._steps),
            )

    def _compiles_too_often(self) -> bool:
        steps = self._steps_that_compiled
        streaks = zip(steps, steps[_COMPILES_IN_A_ROW - 1 :], strict=False)
        has_a_streak = any(last - first < _COMPILES_IN_A_ROW for first, last in streaks)
        return has_a_streak or len(steps) >= _COMPILES_IN_ALL
