"""The input queue and the eval loop, once for every task and framework."""

import contextlib
import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Protocol

import numpy as np

from algoperf import backends, spec
from algoperf.backends.base import DeviceTransfer
from algoperf.backends.input_queue import InputQueue
from algoperf.data.options import DataOptions, InputOptions
from algoperf.data.pipeline.rng import derive_seed
from algoperf.data.pipeline.stream import Stream, batches_per_block, read_ahead
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.data.source import Source
from algoperf.errors import UsageError
from algoperf.workloads.dataset import Dataset, eval_train_count, open_dataset
from algoperf.workloads.metrics import MetricAccumulator
from algoperf.workloads.task import Task


class EvalObserver(Protocol):
    """Follows an eval, and can end it early by raising an error."""

    def between_batches(self) -> None:
        """Is called before each batch of a split, and after its last."""


class Workload(spec.Workload):
    """A subclass gives a `task`, a model, a loss, and any other metrics of each example."""

    framework: ClassVar[str]
    task: Task
    # The second rate of v0.5, which `compat/` sets before a model is built. None: as since v0.6.
    aux_dropout_rate: float | None = None
    eval_observer: EvalObserver | None = None  # The runner sets it for the length of an eval.
    _setting_names: frozenset[str] = frozenset()

    def __init__(self, task: Task | None = None, inputs: InputOptions | None = None) -> None:
        super().__init__()
        self._backend = backends.current(self.framework)
        self._inputs = inputs or InputOptions()
        self._nominal_task = task or self.task
        self._set_task(self._nominal_task)
        self._eval_transfer = self._backend.device_transfer(self.task.finish)
        self._train_placer = self._backend.device_transfer(self.task.finish, for_training=True)
        self._sources: dict[str, Source] | None = None
        self._may_gain_a_test_dir = False
        self._worker_pool: WorkerPool | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._setting_names:
            raise AttributeError(f"workload.{name} is read-only; --workload_config can change it.")
        super().__setattr__(name, value)

    def example_metrics(
        self,
        params: spec.ParameterContainer,
        model_state: spec.ModelAuxiliaryState,
        batch: spec.Batch,
        rng: spec.RandomState,
    ) -> dict[str, spec.Tensor]:
        """Each metric for each of a batch's `weights`. An eval reports their means."""
        return self._output_metrics(self._eval_logits(params, model_state, batch, rng), batch)

    def model_inputs(self, batch: spec.Batch) -> Any:
        """What the model is called with."""
        return batch["inputs"]

    def use_dataset(self, dataset: Dataset) -> None:
        """Without this call, data is opened from the `data_dir` of the first use."""
        self._sources, self._may_gain_a_test_dir = dataset.sources, False
        self._set_task(dataset.task)

    def close(self) -> None:
        """Ends the loaders' threads and processes. The next queue starts new ones."""
        if self._worker_pool is not None:
            self._worker_pool.close()
            self._worker_pool = None

    def rows_in_a_batch(self, batch_size: int, data_dir: str) -> int:
        """How many pieces a training batch can be cut into. Raises UsageError for a bad size."""
        return self._train_stream(self._source("train", data_dir), batch_size, 0).order.batch_size

    def has_reached_validation_target(self, eval_result: Mapping[str, float]) -> bool:
        measured = eval_result[f"validation/{self.target_metric_name}"]
        return self.task.beats(measured, self.validation_target_value)

    def has_reached_test_target(self, eval_result: Mapping[str, float]) -> bool:
        if self.test_target_value is None:
            return True
        measured = eval_result[f"test/{self.target_metric_name}"]
        return self.task.beats(measured, self.test_target_value)

    def eval_model(
        self,
        global_batch_size: int,
        params: spec.ParameterContainer,
        model_state: spec.ModelAuxiliaryState,
        rng: spec.RandomState,
        data_dir: str,
        imagenet_v2_data_dir: str | None,
        global_step: int,
        *,
        validation_only: bool = False,
    ) -> dict[str, float]:
        self._open(data_dir, imagenet_v2_data_dir)  # The data decides which splits there are.
        arguments = (params, model_state, rng, data_dir, imagenet_v2_data_dir, global_step)
        return super().eval_model(global_batch_size, *arguments, validation_only=validation_only)

    def _build_input_queue(
        self,
        data_rng: spec.RandomState,
        split: str,
        data_dir: str,
        global_batch_size: int,
        cache: bool | None = None,
        repeat_final_dataset: bool | None = None,
        num_batches: int | None = None,
        *,
        start: int = 0,
    ) -> InputQueue:
        source = self._source(split, data_dir)
        if split != "train":
            stream = self.task.eval_stream(source, global_batch_size, self._backend.device_count)
            return self._queue(replace(stream, start=start, stop=None), self._eval_transfer)
        # PyTorch's keys have 31 bits to a word, so only those may count.
        seed = derive_seed(*(np.ravel(data_rng).astype(np.int64) % 2**31).tolist())
        stream = self._train_stream(source, global_batch_size, seed)
        alpha = self.task.train_mixup_alpha
        is_lazy = self._train_placer.is_lazy
        block_batches = 1 if is_lazy else batches_per_block(source, global_batch_size)
        # Mixup pairs each example with the one before, which for a replica's first is another's.
        borrows_row = bool(alpha) and self._backend.group.size > 1 and not self._backend.is_spmd
        stream = replace(stream, start=start, block_batches=block_batches, borrows_row=borrows_row)
        return self._queue(stream, self._train_placer)

    def _eval_model_on_split(
        self,
        split: str,
        num_examples: int,
        global_batch_size: int,
        params: spec.ParameterContainer,
        model_state: spec.ModelAuxiliaryState,
        rng: spec.RandomState,
        data_dir: str,
        global_step: int = 0,
    ) -> dict[str, float]:
        source = self._source(split, data_dir).at_most(num_examples)
        devices = self._backend.device_count
        padded_split_size = math.ceil(len(source) / devices) * devices
        stream = self.task.eval_stream(source, min(global_batch_size, padded_split_size), devices)
        accumulator = MetricAccumulator(self.task, source, self._backend)

        def start_metrics(batch: spec.Batch) -> tuple[spec.Tensor, dict[str, spec.Tensor]]:
            self._between_eval_batches()
            metrics = self.example_metrics(params, model_state, batch, rng)
            self._backend.flush()
            return batch["weights"], metrics

        with contextlib.closing(self._queue(stream, self._eval_transfer)) as queue:
            # Each is read once the next has been started, so that the device never waits for us.
            for weights, metrics in read_ahead(map(start_metrics, queue), 1):
                accumulator.add(weights, metrics)
        self._between_eval_batches()
        return accumulator.metrics()

    def _heaviest_eval_work(
        self,
        params: spec.ParameterContainer,
        model_state: spec.ModelAuxiliaryState,
        batch: spec.Batch,
        rng: spec.RandomState,
    ) -> Any:
        """Does the most that an eval can do with a batch, and reads no value, for `estimate`."""
        return self.example_metrics(params, model_state, batch, rng)

    def _eval_logits(
        self,
        params: spec.ParameterContainer,
        model_state: spec.ModelAuxiliaryState,
        batch: spec.Batch,
        rng: spec.RandomState,
    ) -> spec.Tensor:
        mode = spec.ForwardPassMode.EVAL
        return self.model_fn(params, batch, model_state, mode, rng, update_batch_norm=False)[0]

    def _output_metrics(self, outputs: Any, batch: spec.Batch, /) -> dict[str, spec.Tensor]:
        return {"loss": self.loss_fn(batch["targets"], outputs)["per_example"]}

    def _between_eval_batches(self) -> None:
        if self.eval_observer is not None:
            self.eval_observer.between_batches()

    def _set_task(self, task: Task) -> None:
        self.task = task
        count = eval_train_count(task, task.num_validation_examples)
        settings = task.settings() | {"num_eval_train_examples": count}
        self._setting_names = frozenset(settings)
        for name, value in settings.items():
            is_property_of_subclass = inspect.isdatadescriptor(getattr(type(self), name, None))
            if not is_property_of_subclass:
                super().__setattr__(name, value)  # Our own __setattr__ would refuse it.

    def _open(self, data_dir: str, test_dir: str | None = None) -> dict[str, Source]:
        # A script builds its queue first, and names the test set only in its first eval.
        if self._sources is None or (test_dir and self._may_gain_a_test_dir):
            dataset = open_dataset(self._nominal_task, self._data_options(data_dir, test_dir))
            self.use_dataset(dataset)
            self._may_gain_a_test_dir = not test_dir
            return dataset.sources
        return self._sources

    def _data_options(self, data_dir: str, test_dir: str | None) -> DataOptions:
        return DataOptions(
            data_dir=self._inputs.locate(data_dir),
            test_dir=self._inputs.locate(test_dir) if test_dir else None,
            inputs=self._inputs,
        )

    def _source(self, split: str, data_dir: str) -> Source:
        sources = self._open(data_dir)
        if split not in sources:
            raise UsageError(f"There is no split {split!r}, only {', '.join(sources)}.")
        return sources[split]

    def _train_stream(self, source: Source, batch_size: int, seed: int) -> Stream:
        return self.task.train_stream(source, batch_size, seed, self._backend.device_count)

    def _queue(self, stream: Stream, device_transfer: DeviceTransfer) -> InputQueue:
        if self._worker_pool is None:
            self._worker_pool = WorkerPool(self._inputs.workers, self._inputs.transfer_threads)
        stream = replace(
            stream,
            process_index=self._backend.process_index,
            process_count=self._backend.group.size,
            is_spmd=self._backend.is_spmd,
        )
        blocks = stream.blocks(
            self._worker_pool, self._inputs.prefetch_batches, device_transfer.send
        )
        return InputQueue(blocks, device_transfer, stream.start, stream.borrows_row)
