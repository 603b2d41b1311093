"""Later evals, memory over ten epochs, and start-up: `python -m benchmarks.input_at_scale`."""

import contextlib
import os
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from algoperf import spec
from algoperf.data.options import InputOptions
from algoperf.data.pipeline.samplers import TrainSampler
from algoperf.data.pipeline.stream import Stream
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.workloads import registry
from benchmarks.common import compare, interleaved
from benchmarks.input import sample

EVAL_LIMIT, MEMORY_LIMIT, INDEX_LIMIT = 1.1, 1.05, 1.0
EPOCH, EPOCHS, BATCH = 2000, 10, 100
FULL_SIZE, CLASSES = 1_281_167, 1000


def later_eval(folder: Path, title: str, options: InputOptions) -> bool:
    dataset = sample.opened("imagenet_resnet", folder, options)
    workload = registry.model_class("imagenet_resnet", "pytorch")(dataset.task, options)
    workload.use_dataset(dataset)
    key, count = np.zeros(2, np.int32), len(dataset.sources["validation"])
    params, _ = workload.init_model_fn(key)
    batch = next(workload._build_input_queue(key, "validation", "", 16))

    def evaluate() -> object:
        return workload.eval_model(16, params, None, key, "", None, 0, validation_only=True)

    def forward_passes() -> None:
        for _ in range(count // 16):
            workload.model_fn(params, batch, None, spec.ForwardPassMode.EVAL, key, False)

    with contextlib.closing(workload):
        ours, bare = interleaved([evaluate, forward_passes], rounds=5)
    return compare(f"a later eval {title} against its forward passes", ours, bare, "s", EVAL_LIMIT)


def memory(folder: Path, options: InputOptions) -> bool:
    source, peaks = sample.opened("imagenet_vit", folder, options).sources["train"], [0.0] * EPOCHS
    stream = Stream(
        source=source, order=TrainSampler(EPOCH, BATCH, 0), stop=EPOCHS * EPOCH // BATCH
    )
    with contextlib.closing(WorkerPool(2)) as loaders:
        for number, _ in enumerate(stream.blocks(loaders)):
            epoch = number * BATCH // EPOCH
            peaks[epoch] = max(peaks[epoch], psutil.Process().memory_info().rss / 2**20)
    return compare(
        "peak memory in epoch 10 against epoch 2", peaks[-1], peaks[1], "MiB", MEMORY_LIMIT
    )


def start_up(root: Path, options: InputOptions) -> bool:
    """Until the first batch. The files are hard links, to one photograph for each class."""
    photograph = sample.photographs()[0].read_bytes()
    for split, total in (("train", FULL_SIZE), ("val", 50_000)):
        for label, numbers in enumerate(np.array_split(np.arange(total), CLASSES)):
            (folder := root / split / f"n{label:08}").mkdir(parents=True)
            first, *others = (f"{folder}/{folder.name}_{number}.JPEG" for number in numbers)
            Path(first).write_bytes(photograph)
            for other in others:
                os.link(first, other)

    def seconds() -> float:
        start = time.perf_counter()
        source = sample.opened("imagenet_resnet", root, options).sources["train"]
        next(Stream(source=source, order=TrainSampler(FULL_SIZE, 16, 0)).blocks())
        return time.perf_counter() - start

    listing = seconds()
    indexed = min(seconds() for _ in range(3))
    return compare(
        "start-up on 1.28M files, indexed against not", indexed, listing, "s", INDEX_LIMIT
    )


def main(folder: Path) -> bool:
    options = InputOptions(cache_dir=folder.parent / "cache")
    on_disk = InputOptions(cache_dir=options.cache_dir, eval_cache_bytes=0)
    results = [
        memory(folder, options),
        later_eval(folder, "from memory", options),
        later_eval(folder, "from disk", on_disk),
        start_up(folder.parent / "full", options),
    ]
    return all(results)


if __name__ == "__main__":
    with sample.class_folders(EPOCH, validation=48) as sample_folder:
        sys.exit(not main(sample_folder))
