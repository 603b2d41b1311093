"""How fast the training stream runs with no model behind it, and with which settings."""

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

_PRESET_SOURCE = "Measured with `algoperf bench input --tune`"
_MIN_BLOCKS = 3
_MIN_SPEEDUP = 1.05  # More threads or memory must gain this much to be chosen.


@dataclass(frozen=True, kw_only=True)
class InputSpeed:
    input_workers: int
    prefetch_batches: int
    images: int
    images_per_sec: float
    cpu_ms_per_image: float


def cpu_sec() -> float:
    """Of this process and its workers."""
    workers = (
        p
        for p in psutil.Process().children()
        if "algoperf.data.pipeline.worker_process" in p.cmdline()
    )
    return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)


def measure(dataset: Dataset, options: InputOptions, batch_size: int, seconds: float) -> InputSpeed:
    source = dataset.sources["train"]
    stream = dataset.task.train_stream(source, batch_size, seed=0)
    stream = replace(stream, block_batches=batches_per_block(source, batch_size))
    with (
        contextlib.closing(WorkerPool(options.workers)) as loaders,
        contextlib.closing(stream.blocks(loaders, options.prefetch_batches)) as blocks,
    ):
        # What was read ahead comes from memory, so a bucket shows its speed only in what follows.
        ahead = math.ceil(source.examples_ahead / batch_size)
        for _ in range(2 + ahead):
            next(blocks)
        start, cpu_start = time.perf_counter(), cpu_sec()
        for count, _ in enumerate(blocks, 1):
            if (elapsed := time.perf_counter() - start) >= seconds and count >= max(
                _MIN_BLOCKS, 2 * ahead
            ):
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
    options: InputOptions, trial: Callable[[InputOptions], InputSpeed]
) -> tuple[InputSpeed, list[InputSpeed]]:
    """The choice, and all that were tried: first the workers, and then the prefetch."""
    cores = resources.usable_cores()
    counts = sorted(
        {max(1, count) for count in (cores // 4, cores // 2, cores - 1, cores, 2 * cores)}
    )
    tried = [trial(replace(options, workers=count, prefetch_batches=2)) for count in counts]
    options = replace(options, workers=_cheapest(tried).input_workers)
    deeper = [trial(replace(options, prefetch_batches=depth)) for depth in (4, 8)]
    return _cheapest([_cheapest(tried), *deeper]), tried + deeper


def _cheapest(tried: list[InputSpeed]) -> InputSpeed:
    best = max(speed.images_per_sec for speed in tried)
    return next(speed for speed in tried if _MIN_SPEEDUP * speed.images_per_sec >= best)


def require_writable_preset(path: Path) -> None:
    require_writable(path.absolute().parent, "--output")
    if path.exists() and not (path.is_file() and _PRESET_SOURCE.encode() in path.read_bytes()):
        raise UsageError(f"{path} exists, and is not from --tune. Choose another --output.")


def write_preset(path: Path, best: InputSpeed, workload: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    preset = {
        "description": f"{resources.usable_cores()} cores of {machine.cpu_model_name()}",
        "source": f"{_PRESET_SOURCE} on {workload}: {best.images_per_sec:.0f} images/s",
        "input_workers": best.input_workers,
        "prefetch_batches": best.prefetch_batches,
    }
    write_json(path, preset)
