"""One process feeding four XLA devices: `python -m benchmarks.xla_feed`, in .venv-xla."""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from algoperf import backends
from algoperf.backends.base import BackendOptions
from algoperf.data.options import InputOptions
from algoperf.data.pipeline.samplers import TrainSampler
from algoperf.data.pipeline.stream import Stream
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.distributed.group import ControlGroup
from algoperf.workloads import registry
from algoperf.workloads.base import Workload
from benchmarks.common import at_least, interleaved
from benchmarks.input.sample import class_folders, opened

WORKLOAD, BATCH, BATCHES, ROUNDS, LIMIT = "imagenet_resnet", 128, 32, 5, 0.9


def main() -> bool:
    os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES="4")
    backend, options = (
        backends.start("pytorch", BackendOptions(device="xla"), ControlGroup()),
        InputOptions(),
    )

    def drain(batches: Iterator[Any], use: Callable[[], object]) -> None:
        for _batch in itertools.islice(batches, BATCHES):
            use()

    def alone() -> None:
        stream = Stream(source=source, order=TrainSampler(len(source), BATCH, 0), stop=BATCHES)
        drain(stream.blocks(loaders, options.prefetch_batches), lambda: None)

    def to_the_devices() -> None:
        """Each batch is sent, sharded and normalised, as for a step with no model."""
        stream = Stream(source=source, order=TrainSampler(len(source), BATCH, 0), stop=BATCHES)
        with contextlib.closing(workload._queue(stream, workload._train_placer)) as queue:
            drain(queue, backend.flush)
        backend.wait()

    with class_folders(2048) as folder, contextlib.closing(WorkerPool(options.workers)) as loaders:
        dataset = opened(WORKLOAD, folder, options)
        source = dataset.sources["train"]
        workload: Workload = registry.model_class(WORKLOAD, "pytorch")(dataset.task, options)
        ours, peer = BATCH * BATCHES / np.array(interleaved([to_the_devices, alone], ROUNDS))
    return at_least("images to 4 XLA devices, against the loader alone", ours, peer, "/s", LIMIT)


if __name__ == "__main__":
    sys.exit(not main())
