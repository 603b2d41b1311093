"""Holds what a workload from `make_workload` does alike in both frameworks."""

import abc
import zlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from algoperf import spec
from algoperf.data.indexed.source import IndexedSource
from algoperf.data.pipeline import rng
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.data.source import Arrays, allocate
from algoperf.errors import UsageError
from algoperf.workloads.base import Workload
from algoperf.workloads.custom import losses
from algoperf.workloads.custom.definition import WorkloadDefinition
from algoperf.workloads.custom.outputs import as_tree, logits_of
from algoperf.workloads.custom.task import CustomTask
from algoperf.workloads.dataset import Dataset

_TRIAL_ROWS = 6  # The model and the loss are tried on a batch of this size before training.
_KEPT_ROWS = 2  # Then it is tried again, with all but so many rows turned into padding.
_WEIGHT_OF = "the weight of "  # With a metric's name, this is a key that no metric will have.


class CustomWorkload(Workload):
    """Fits a user's model, data and loss together, and refuses them early if they do not fit."""

    definition: ClassVar[WorkloadDefinition]
    task: CustomTask
    _ops: ClassVar[losses.Operations]
    _prefers_reference_types = False

    # These are known once the data is open.
    _sample: Arrays
    _measures: dict[str, losses.Measure]
    _needs_all_outputs = True  # If it is false, `model_fn` returns only the logits.
    _unofficial: tuple[str, ...] = ()
    _output_names: frozenset[str] = frozenset()

    @abc.abstractmethod
    def _untrained_model(self) -> Callable[[Arrays], tuple[Any, Any]]:
        """Builds a model, and returns a function from a host batch to its outputs and targets.

        It also sets `_param_shapes` and `_output_names`.
        """

    def use_dataset(self, dataset: Dataset) -> None:
        super().use_dataset(dataset)
        train = dataset.sources["train"]
        indices = (rng.hashes(0, np.arange(_TRIAL_ROWS)) % len(train)).astype(np.int64)
        self._sample, self._needs_all_outputs = allocate(train.fields, _TRIAL_ROWS), True
        train.plan(indices, None)(self._sample, WorkerPool(0))
        predict = self._untrained_model()
        outputs, targets = predict(self._sample)
        self._measures = self._fitted_measures(outputs, targets)
        if isinstance(loss := self._measures["loss"], losses.CrossEntropy):
            logits, labels = loss.aligned(outputs, targets)
            for source in dataset.whole.values():
                if isinstance(source, IndexedSource) and labels.shape != logits.shape:
                    source.require_labels_below(logits.shape[-1])
        self._check_padding(outputs, targets, predict)
        self._needs_all_outputs = any(
            isinstance(measure, losses.UserFunction) and not measure.takes_logits
            for measure in self._measures.values()
        )

    def unofficial_reasons(self) -> list[str]:
        """Returns what the trial of the model has shown that cannot be vouched for."""
        return list(self._unofficial)

    def identity(self) -> dict[str, str]:
        """Returns what a resume must repeat besides the settings, even if no file defines it."""
        loss = self.definition.loss
        loss_name = (
            loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
        )
        shapes_checksum = zlib.crc32(repr(self.param_shapes).encode())
        return {"loss": loss_name, "checksum of parameter shapes": f"{shapes_checksum:08x}"}

    def init_model_fn(self, rng: spec.RandomState) -> spec.ModelInitState:
        self._open("")  # A script may ask for the model before it has asked for any data.
        return super().init_model_fn(rng)  # type: ignore[safe-super]

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        return param_key in self._output_names

    def loss_fn(
        self,
        label_batch: spec.Tensor,
        logits_batch: spec.Tensor,
        mask_batch: spec.Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, spec.Tensor]:
        values, weights = self._measures["loss"](logits_batch, label_batch, label_smoothing)
        if mask_batch is not None:
            new_axes = (1,) * (weights.ndim - mask_batch.ndim)
            weights = weights * mask_batch.reshape(*mask_batch.shape, *new_axes)
        return self._ops.masked_losses(self._ops.arrays.where(weights > 0, values, 0), weights)

    def _kept_outputs(self, outputs: Any) -> Any:
        """Returns those of the model's outputs that the loss and the metrics need."""
        return as_tree(outputs) if self._needs_all_outputs else logits_of(outputs)

    def _output_metrics(self, outputs: Any, batch: spec.Batch, /) -> dict[str, spec.Tensor]:
        """Returns, for each example, each metric's sum and how many values are in that sum."""
        metrics = {}
        for name, measure in self._measures.items():
            values, weights = measure(outputs, batch["targets"])
            values = self._ops.arrays.where(weights > 0, values, 0)
            metrics[name] = values.reshape(len(values), -1).sum(1)
            metrics[_WEIGHT_OF + name] = weights.reshape(len(values), -1).sum(1)
        return metrics

    def _eval_model_on_split(self, *arguments: Any, **keywords: Any) -> dict[str, float]:
        means = super()._eval_model_on_split(*arguments, **keywords)
        return {name: means[name] / (means[_WEIGHT_OF + name] or np.nan) for name in self._measures}

    def _fitted_measures(self, outputs: Any, targets: Any) -> dict[str, losses.Measure]:
        """Returns the loss and each metric by name, given the outputs and targets of one batch."""
        loss, functions = self.definition.loss, dict(self.definition.metrics)
        measures: dict[str, losses.Measure] = {}
        if loss == "cross_entropy":
            cross_entropy = losses.CrossEntropy.fitted(self._ops, outputs, targets)
            measures = {"loss": cross_entropy, "accuracy": cross_entropy.accuracy}
        elif loss == "mse":
            measures = {"loss": losses.MeanSquaredError(self._ops)}
        elif callable(loss):
            functions = {"loss": loss} | functions
        for name, function in functions.items():
            measures[name] = losses.UserFunction.fitted(
                self._ops, function, _title(name), outputs, targets
            )
        return measures

    def _check_padding(
        self, outputs: Any, targets: Any, predict: Callable[[Arrays], tuple[Any, Any]]
    ) -> None:
        """Checks that the first examples' results stay as they are if the others become padding.

        A loss or metric that mixes the examples is refused. A model that does so is only noted.
        """
        padded = {name: array.copy() for name, array in self._sample.items()}
        for array in padded.values():
            array[_KEPT_ROWS:] = 0
        padded_outputs, padded_targets = predict(padded)

        def is_same(values: spec.Tensor, others: spec.Tensor) -> bool:
            return losses.is_close(*(self._ops.to_numpy(v[:_KEPT_ROWS]) for v in (values, others)))

        logits = logits_of(outputs), logits_of(padded_outputs)
        are_logits_same = hasattr(logits[0], "shape") and is_same(*logits)
        for name, measure in self._measures.items():
            if is_same(measure(outputs, targets)[0], measure(padded_outputs, padded_targets)[0]):
                continue
            if are_logits_same:
                raise UsageError(
                    f"{_title(name)} {losses.PER_EXAMPLE}, but its values depend on the other "
                    "examples of the batch. Check that outputs and targets are not broadcast, as "
                    "the shapes [B, 1] and [B] are."
                )
            self._unofficial = (
                "the model's outputs for an example depend on the rest of its batch, so an eval "
                "depends on its batch size and its padding",
            )


def _title(name: str) -> str:
    return "The loss" if name == "loss" else f"The metric {name}"


def model_error(error: Exception, arrays: Mapping[str, np.ndarray]) -> UsageError:
    """Returns the error for a model that has failed on its first batch."""
    inputs = (
        f"{k}: {v.dtype} {list(v.shape)}" for k, v in arrays.items() if k.startswith("inputs")
    )
    return UsageError(
        f"The model failed on a batch of {_TRIAL_ROWS} examples ({', '.join(inputs)}) with "
        f"{type(error).__name__}: {error}"
    )
