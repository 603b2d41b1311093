"""Measures how fast training batches load without a model, and tunes the loader's settings."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from algoperf.data.options import InputOptions
from algoperf.data.pipeline import resources
from algoperf.data.pipeline.stream import batches_per_block
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.errors import UsageError, require_writable
from algoperf.records import machine
from algoperf.storage.files import write_json
from algoperf.workloads.dataset import Dataset

# This text marks a preset file as written by --tune, which may then overwrite it.
_PRESET_SOURCE = "Measured with `algoperf bench input --tune`"
_MIN_BLOCKS = 3
_MIN_SPEEDUP = 1.05  # A setting that takes more threads or memory must be this much faster.


@dataclass(frozen=True, kw_only=True)
class InputSpeed:
    """Holds one measurement and its settings. Here an image means an example of any kind."""

    input_workers: int
    prefetch_batches: int
    images: int
    images_per_sec: float
    cpu_ms_per_image: float


def cpu_sec() -> float:
    """Returns the CPU seconds that this process and its input worker processes have used."""
    workers = (
        child
        for child in psutil.Process().children()
        if "algoperf.data.pipeline.worker_process" in child.cmdline()
    )
    return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)


def measure(dataset: Dataset, options: InputOptions, batch_size: int, seconds: float) -> InputSpeed:
    """Loads training batches for at least `seconds`, after a warm-up, and returns the speed."""
    source = dataset.sources["train"]
    stream = dataset.task.train_stream(source, batch_size, seed=0)
    stream = replace(stream, block_batches=batches_per_block(source, batch_size))
    with (
        contextlib.closing(WorkerPool(options.workers)) as pool,
        contextlib.closing(stream.blocks(pool, options.prefetch_batches)) as blocks,
    ):
        # Examples that were read ahead come from memory. Skip them, or they would hide a slow
        # bucket.
        batches_ahead = math.ceil(source.examples_ahead / batch_size)
        for _ in range(2 + batches_ahead):
            next(blocks)
        start, cpu_start = time.perf_counter(), cpu_sec()
        for count, _ in enumerate(blocks, 1):
            elapsed = time.perf_counter() - start
            if elapsed >= seconds and count >= max(_MIN_BLOCKS, 2 * batches_ahead):
                break
        cpu, images = cpu_sec() - cpu_start, count * stream.block_batches * batch_size
    return InputSpeed(
        input_workers=options.workers,
        prefetch_batches=options.prefetch_batches,
        images=images,
        images_per_sec=images / elapsed,
        cpu_ms_per_image=1000 * cpu / images,
    )


def tune(
    options: InputOptions, measure_with: Callable[[InputOptions], InputSpeed]
) -> tuple[InputSpeed, list[InputSpeed]]:
    """Returns the measurement of the best settings, and a list of all measurements.

    It chooses the number of workers first, and then how many batches to prefetch.
    """
    cores = resources.usable_cores()
    counts = sorted(
        {max(1, count) for count in (cores // 4, cores // 2, cores - 1, cores, 2 * cores)}
    )
    by_workers = [
        measure_with(replace(options, workers=count, prefetch_batches=2)) for count in counts
    ]
    options = replace(options, workers=_cheapest(by_workers).input_workers)
    by_prefetch = [measure_with(replace(options, prefetch_batches=depth)) for depth in (4, 8)]
    return _cheapest([_cheapest(by_workers), *by_prefetch]), by_workers + by_prefetch


def _cheapest(speeds: list[InputSpeed]) -> InputSpeed:
    """Returns the first measurement that is nearly as fast as the best. Cheaper ones come first."""
    best = max(speed.images_per_sec for speed in speeds)
    return next(speed for speed in speeds if _MIN_SPEEDUP * speed.images_per_sec >= best)


def require_writable_preset(path: Path) -> None:
    """Raises a UsageError if `path` cannot be written, or is a file that --tune did not write."""
    require_writable(path.absolute().parent, "--output")
    if path.exists() and not (path.is_file() and _PRESET_SOURCE.encode() in path.read_bytes()):
        raise UsageError(f"{path} exists, and is not from --tune. Choose another --output.")


def write_preset(path: Path, best: InputSpeed, workload: str) -> None:
    """Writes the settings of a measurement as a file for --preset."""
    path.parent.mkdir(parents=True, exist_ok=True)
    preset = {
        "description": f"{resources.usable_cores()} cores of {machine.cpu_model_name()}",
        "source": f"{_PRESET_SOURCE} on {workload}: {best.images_per_sec:.0f} images/s",
        "input_workers": best.input_workers,
        "prefetch_batches": best.prefetch_batches,
    }
    write_json(path, preset)
