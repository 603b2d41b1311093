"""Defines what the harness can ask a framework about its devices. None of it changes a result."""

import abc
import contextlib
from pathlib import Path
from typing import Any, NamedTuple


class Compilation(NamedTuple):
    """Says that the framework has compiled a program, and how long the host waited for that."""

    program: str  # The name of the function that was compiled.
    seconds: float
    was_cached: bool = False  # Whether the result came out of a cache on disk.


class DeviceMonitor(abc.ABC):
    """Reports on the devices of one back end, and explains the framework's errors."""

    @abc.abstractmethod
    def trace(self, folder: Path) -> contextlib.AbstractContextManager[object]:
        """Returns a context in which the framework's profiler records to `folder`."""

    def watching_compilations(self) -> contextlib.AbstractContextManager[object]:
        """Returns a context within which `take_compilations` can be called."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def take_compilations(self) -> list[Compilation]:
        """Returns what has been compiled since the last call. It is called after every step."""

    @abc.abstractmethod
    def compile_cache_folder(self) -> str | None:
        """Returns where the framework now keeps compiled programs for later runs, if anywhere."""

    def reset_peak_memory(self) -> None:
        """Starts the count of `peak_memory_bytes` afresh, where the framework can."""
        return

    def peak_memory_bytes(self) -> int | None:
        """Returns the most that arrays have taken of a device, or None where it is not counted."""
        return None

    def compile_counts(self) -> dict[str, Any]:
        """Returns the summary's `compiles` and `host_fallbacks`, where the framework counts."""
        return {}

    def metrics_report(self) -> str | None:
        """Returns the text that --xla_metrics_report prints, where the framework has one."""
        return None

    def is_out_of_memory(self, error: Exception) -> bool:
        """Returns whether the error says that the device's memory has run out."""
        return isinstance(error, RuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error)

    def advice_on(self, error: Exception, in_eval: bool) -> str | None:
        """Returns advice on a framework's error, if one of our flags would avoid that error."""
        if not self.is_out_of_memory(error):
            return None
        advice = "`algoperf estimate` shows what takes the memory, and what would fit."
        if in_eval:  # The eval has tried smaller batches already.
            return advice
        return f"More --micro_batches, or a smaller --global_batch_size, need less memory. {advice}"
