"""Observes a CPU or a CUDA device under PyTorch."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from algoperf.backends.monitors.base import Compilation, DeviceMonitor

# Importing this module takes seconds, and until someone has, nothing has been compiled.
_DYNAMO = "torch._dynamo.utils"
_CACHE_HITS = "fxgraph_cache_hit"


class PyTorchMonitor(DeviceMonitor):
    """Reads CUDA's memory counters, runs torch.profiler, and knows torch.compile's errors."""

    def __init__(self, device: torch.device, rank: int, *, compiles: bool) -> None:
        self._device, self._rank, self._compiles = device, rank, compiles
        self._is_cuda = device.type == "cuda"

    @contextlib.contextmanager
    def trace(self, folder: Path) -> Iterator[None]:
        with torch.profiler.profile() as profiler:
            yield
        folder.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(folder / f"rank_{self._rank}.pt.trace.json"))

    def watching_compilations(self) -> contextlib.AbstractContextManager[object]:
        if dynamo := sys.modules.get(_DYNAMO):
            dynamo.counters["inductor"].pop(_CACHE_HITS, 0)
        return contextlib.nullcontext()

    def take_compilations(self) -> list[Compilation]:
        dynamo = sys.modules.get(_DYNAMO)
        if not (dynamo and (records := dynamo.get_compilation_metrics())):
            return []
        dynamo.clear_compilation_metrics()
        was_cached = dynamo.counters["inductor"].pop(_CACHE_HITS, 0) > 0
        return [
            Compilation(record.co_name or "backward", (record.duration_us or 0) / 1e6, was_cached)
            for record in records
        ]

    def compile_cache_folder(self) -> str | None:
        is_in_use = self._compiles and not torch.compiler.config.force_disable_caches
        return os.environ.get("TORCHINDUCTOR_CACHE_DIR") if is_in_use else None

    def reset_peak_memory(self) -> None:
        if self._is_cuda:
            torch.cuda.reset_peak_memory_stats(self._device)

    def peak_memory_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated(self._device) if self._is_cuda else None

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, torch.OutOfMemoryError) or super().is_out_of_memory(error)

    def advice_on(self, error: Exception, in_eval: bool) -> str | None:
        if advice := super().advice_on(error, in_eval):
            return advice
        from_compiler = type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))
        signs = ("double backward", "donated buffer", "torch.compile")
        if self._compiles and (from_compiler or any(sign in str(error) for sign in signs)):
            return "This comes from torch.compile; --torch_compile=false turns it off."
        return None
