"""Measures ImageNet input in a long run: repeated evals, memory over epochs, and start-up.

Run it with `python -m benchmarks.input_at_scale`.
"""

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
from benchmarks.input import sample
from benchmarks.measure import at_most, check, time_rounds

EVAL_LIMIT = at_most(1.35, goal=1.1)
MEMORY_LIMIT = at_most(1.05)
INDEX_LIMIT = at_most(0.41)
EVAL_ROUNDS, INDEX_ROUNDS = 7, 3
EPOCH, EPOCHS, BATCH = 2000, 10, 100
FULL_SIZE, CLASSES = 1_281_167, 1000


def check_cached_eval(folder: Path, cache_name: str, options: InputOptions) -> bool:
    """Compares an eval after the first, whose images are cached, with its forward passes alone."""
    dataset = sample.open_imagenet("imagenet_resnet", folder, options)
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
        eval_sec, forward_sec = time_rounds([evaluate, forward_passes], EVAL_ROUNDS)
    title = f"an eval of images cached {cache_name}, against its forward passes"
    return check(title, eval_sec, forward_sec, "s", EVAL_LIMIT)


def check_memory(folder: Path, options: InputOptions) -> bool:
    """Checks that the process does not grow from one epoch to the next."""
    source = sample.open_imagenet("imagenet_vit", folder, options).sources["train"]
    peaks = [0.0] * EPOCHS
    stream = Stream(
        source=source, sampler=TrainSampler(EPOCH, BATCH, 0), stop=EPOCHS * EPOCH // BATCH
    )
    with contextlib.closing(WorkerPool(2)) as loaders:
        for number, _ in enumerate(stream.blocks(loaders)):
            epoch = number * BATCH // EPOCH
            peaks[epoch] = max(peaks[epoch], psutil.Process().memory_info().rss / 2**20)
    title = f"peak memory in epoch {EPOCHS}, against epoch 2"
    return check(title, peaks[-1], peaks[1], "MiB", MEMORY_LIMIT)


def check_start_up(root: Path) -> bool:
    """Compares the time to the first batch of a full-size ImageNet with and without its index.

    The files are hard links, to one photograph for each class.
    """
    photograph = sample.photographs()[0].read_bytes()
    for split, total in (("train", FULL_SIZE), ("val", 50_000)):
        for label, numbers in enumerate(np.array_split(np.arange(total), CLASSES)):
            (folder := root / split / f"n{label:08}").mkdir(parents=True)
            first, *others = (f"{folder}/{folder.name}_{number}.JPEG" for number in numbers)
            Path(first).write_bytes(photograph)
            for other in others:
                os.link(first, other)

    def seconds_to_first_batch(options: InputOptions) -> float:
        start = time.perf_counter()
        source = sample.open_imagenet("imagenet_resnet", root, options).sources["train"]
        next(Stream(source=source, sampler=TrainSampler(FULL_SIZE, 16, 0)).blocks())
        return time.perf_counter() - start

    listing_sec, indexed_sec = [], []
    for number in range(INDEX_ROUNDS):
        # The first start with a new cache lists the files, and leaves the index for the second.
        options = InputOptions(cache_dir=root.parent / f"index_{number}")
        listing_sec.append(seconds_to_first_batch(options))
        indexed_sec.append(seconds_to_first_batch(options))
    title = "start-up on 1.28 million files with their index, against listing them"
    return check(title, indexed_sec, listing_sec, "s", INDEX_LIMIT)


def main(folder: Path) -> bool:
    options = InputOptions(cache_dir=folder.parent / "cache")
    on_disk = InputOptions(cache_dir=options.cache_dir, eval_cache_bytes=0)
    passed = [
        check_memory(folder, options),
        check_cached_eval(folder, "in memory", options),
        check_cached_eval(folder, "on disk", on_disk),
        check_start_up(folder.parent / "full"),
    ]
    return all(passed)


if __name__ == "__main__":
    with sample.class_folders(EPOCH, validation=48) as sample_folder:
        sys.exit(not main(sample_folder))
