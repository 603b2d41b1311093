"""Implements the input queue and the eval loop once, for every task and framework."""

import contextlib
import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Protocol

import numpy as np

from algoperf import backends, spec
from algoperf.backends.input_queue import InputQueue
from algoperf.backends.transfer.base import DeviceTransfer
from algoperf.data.options import DataOptions, InputOptions
from algoperf.data.pipeline.rng import derive_seed
from algoperf.data.pipeline.stream import Stream, batches_per_block, read_ahead
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.data.source import Source
from algoperf.errors import UsageError
from algoperf.workloads.dataset import Dataset, eval_train_count, open_dataset
from algoperf.workloads.metrics import MetricAccumulator
from algoperf.workloads.task import Task

__all__ = ["Workload"]


class EvalObserver(Protocol):
    """Follows the progress of an eval, and can end it early by raising an error."""

    def between_batches(self) -> None:
        """Is called before each batch of a split, and after its last."""


class Workload(spec.Workload):
    """Gives a workload its batches and its evals, in any framework.

    To write a workload, subclass `PyTorchWorkload` or `JaxWorkload`, which both derive from this
    class. Each of the task's settings becomes a read-only attribute, such as `workload.step_hint`.

    Args:
        task: The task to train on. The default is the class's own `task`.
        inputs: How the data is read, such as the number of workers and the size of the caches.
    """

    # Whether parameter types follow the reference's rules for names, if those cover the whole
    # model. Otherwise they are guessed from the layers' classes.
    _prefers_reference_types = True

    framework: ClassVar[str]
    task: Task
    # Under rules 0.5, some models had a second dropout rate, which `compat/dropout.py` sets here.
    # None selects the dropout of the later rules.
    aux_dropout_rate: float | None = None
    eval_observer: EvalObserver | None = None  # The runner sets it for the length of an eval.
    _setting_names: frozenset[str] = frozenset()

    def __init__(self, task: Task | None = None, inputs: InputOptions | None = None) -> None:
        super().__init__()
        self._backend = backends.current(self.framework)
        self._inputs = inputs or InputOptions()
        # The nominal task has the declared example counts. `self.task` gets those of the data.
        self._nominal_task = task or self.task
        self._set_task(self._nominal_task)
        self._eval_transfer = self._backend.device_transfer(self.task.finish)
        self._train_transfer = self._backend.device_transfer(self.task.finish, for_training=True)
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
        """Returns each metric for each example of an eval batch.

        An eval reports the mean of each metric, leaving out the examples that only pad the last
        batch. Override this method to report more than the loss.

        Args:
            params: The model (PyTorch) or its parameters (JAX).
            model_state: The model's other state, such as JAX's batch norm statistics, or None.
            batch: The batch, on the device. Its `weights` are 0 where it is padded.
            rng: The random key of this eval.

        Returns:
            An array for each metric, with the shape of `batch["weights"]`.

        Example:
            >>> import torch
            >>> from algoperf.workloads import registry
            >>> workload = registry.model_class("mnist", "pytorch")(registry.task_for("mnist"))
            >>> params, model_state = workload.init_model_fn(rng=[0, 0])
            >>> batch = {"inputs": torch.zeros(4, 1, 28, 28), "targets": torch.arange(4)}
            >>> metrics = workload.example_metrics(params, model_state, batch, rng=[0, 1])
            >>> {name: list(values.shape) for name, values in metrics.items()}
            {'accuracy': [4], 'loss': [4]}
        """
        return self._output_metrics(self._eval_logits(params, model_state, batch, rng), batch)

    def model_inputs(self, batch: spec.Batch) -> Any:
        """Returns the part of a batch that the model is called with."""
        return batch["inputs"]

    def use_dataset(self, dataset: Dataset) -> None:
        """Makes the workload read a data set that is already open.

        Without this call, the workload opens its data from the first `data_dir` that it is given.
        """
        self._sources, self._may_gain_a_test_dir = dataset.sources, False
        self._set_task(dataset.task)

    def close(self) -> None:
        """Stops the threads and processes that load data. The next queue starts new ones."""
        if self._worker_pool is not None:
            self._worker_pool.close()
            self._worker_pool = None

    def rows_in_a_batch(self, batch_size: int, data_dir: str) -> int:
        """Returns the number of rows that a training batch can be divided into.

        That is the batch size, except in `ogbg`, where it is the number of shards. Raises
        UsageError if the task cannot make batches of this size.
        """
        return self._train_stream(self._source("train", data_dir), batch_size, 0).sampler.batch_size

    def has_reached_validation_target(self, eval_result: Mapping[str, float]) -> bool:
        if self.task.validation_target_value is None:
            return False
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
        self._open(data_dir, imagenet_v2_data_dir)  # This finds out whether there is a test split.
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
        """Returns an endless queue of a split's batches, beginning with batch number `start`.

        `cache`, `repeat_final_dataset` and `num_batches` belong to the reference's signature, and
        have no effect.
        """
        source = self._source(split, data_dir)
        if split != "train":
            stream = self.task.eval_stream(source, global_batch_size, self._backend.device_count)
            return self._queue(replace(stream, start=start, stop=None), self._eval_transfer)
        # A PyTorch key has only 31 bits in each word. Using no more than those gives both
        # frameworks the same seed.
        seed = derive_seed(*(np.ravel(data_rng).astype(np.int64) % 2**31).tolist())
        stream = self._train_stream(source, global_batch_size, seed)
        alpha = self.task.train_mixup_alpha
        is_lazy = self._train_transfer.is_lazy
        block_batches = 1 if is_lazy else batches_per_block(source, global_batch_size)
        # Mixup blends each example with the one before it. For the first example of a process,
        # that one belongs to another process, so each process loads one more row.
        borrows_row = bool(alpha) and self._backend.group.size > 1 and not self._backend.is_spmd
        stream = replace(stream, start=start, block_batches=block_batches, borrows_row=borrows_row)
        return self._queue(stream, self._train_transfer)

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
            # A batch's metrics are read only after the next batch has been started, so that the
            # device never waits for the host.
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
        """Does the part of an eval that needs the most memory, for `algoperf estimate`.

        It must not read any array's values, because the estimate only traces shapes.
        """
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
        """Returns each example's metrics, given the model's outputs for the batch."""
        return {"loss": self.loss_fn(batch["targets"], outputs)["per_example"]}

    def _between_eval_batches(self) -> None:
        if self.eval_observer is not None:
            self.eval_observer.between_batches()

    def _set_task(self, task: Task) -> None:
        """Switches to `task`, and makes each of its settings a read-only attribute."""
        self.task = task
        count = eval_train_count(task, task.num_validation_examples)
        settings = task.settings() | {"num_eval_train_examples": count}
        self._setting_names = frozenset(settings)
        for name, value in settings.items():
            is_property_of_subclass = inspect.isdatadescriptor(getattr(type(self), name, None))
            if not is_property_of_subclass:
                super().__setattr__(name, value)  # Our own __setattr__ would refuse it.

    def _open(self, data_dir: str, test_dir: str | None = None) -> dict[str, Source]:
        """Returns the source of each split, and opens the data if that has not been done."""
        # A script builds its training queue first, and names the test set's folder only in its
        # first eval. The data is then opened a second time.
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
            raise UsageError(
                f"This workload has no split {split!r}. Use one of: {', '.join(sources)}."
            )
        return sources[split]

    def _train_stream(self, source: Source, batch_size: int, seed: int) -> Stream:
        return self.task.train_stream(source, batch_size, seed, self._backend.device_count)

    def _queue(self, stream: Stream, device_transfer: DeviceTransfer) -> InputQueue:
        """Returns a queue that loads this process's share of `stream` onto its devices."""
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
