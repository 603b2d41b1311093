"""Measures how fast one process feeds images to four XLA devices.

Run it with `.venv-xla/bin/python -m benchmarks.xla_feed`.
"""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from algoperf import backends
from algoperf.backends.base import BackendOptions
from algoperf.data.options import InputOptions
from algoperf.data.pipeline.samplers import TrainSampler
from algoperf.data.pipeline.stream import Stream
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.distributed.group import ControlGroup
from algoperf.workloads import registry
from algoperf.workloads.base import Workload
from benchmarks.input.sample import class_folders, open_imagenet
from benchmarks.measure import at_least, check, time_rounds

WORKLOAD, BATCH, BATCHES, ROUNDS = "imagenet_resnet", 128, 16, 15
LIMIT = at_least(0.67, goal=0.9)


def main() -> bool:
    os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES="4")
    backend = backends.start("pytorch", BackendOptions(device="xla"), ControlGroup())
    options = InputOptions()

    def drain(batches: Iterator[Any], after_batch: Callable[[], object]) -> None:
        for _batch in itertools.islice(batches, BATCHES):
            after_batch()

    def load_only() -> None:
        stream = Stream(source=source, sampler=TrainSampler(len(source), BATCH, 0), stop=BATCHES)
        drain(stream.blocks(loaders, options.prefetch_batches), lambda: None)

    def load_and_send() -> None:
        """Sends, shards and normalises each batch, as a step would, but runs no model."""
        stream = Stream(source=source, sampler=TrainSampler(len(source), BATCH, 0), stop=BATCHES)
        with contextlib.closing(workload._queue(stream, workload._train_transfer)) as queue:
            drain(queue, backend.flush)
        backend.wait()

    with class_folders(2048) as folder, contextlib.closing(WorkerPool(options.workers)) as loaders:
        dataset = open_imagenet(WORKLOAD, folder, options)
        source = dataset.sources["train"]
        workload: Workload = registry.model_class(WORKLOAD, "pytorch")(dataset.task, options)
        sent_rate, loaded_rate = BATCH * BATCHES / time_rounds([load_and_send, load_only], ROUNDS)
    title = "images sent to 4 XLA devices, against the loader alone"
    return check(title, sent_rate, loaded_rate, "images/s", LIMIT)


if __name__ == "__main__":
    sys.exit(not main())
