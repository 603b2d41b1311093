"""Computes the losses and metrics of a user's workload, in either framework.

Each is a *measure*: a function of the model's outputs and the targets, which returns values and
weights of one shape. That shape is [B] or, for tokens and pixels, [B, ...]. The measure of a batch
or a split is the mean of the values whose weight is 1. B is the batch, and C the classes.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from algoperf.data.indexed.examples import IGNORED
from algoperf.errors import UsageError
from algoperf.spec import Tensor
from algoperf.workloads.custom.outputs import logits_of

PER_EXAMPLE = 'must return each example\'s own value, as reduction="none" does'


class Operations(NamedTuple):
    """Holds the functions of a framework that the measures need."""

    arrays: Any  # A module with `where`, `moveaxis` and `ones_like`.
    as_float: Callable[[Tensor], Tensor]
    log_softmax: Callable[[Tensor, int], Tensor]
    token_losses: Callable[..., dict[str, Tensor]]
    masked_losses: Callable[..., dict[str, Tensor]]
    tree_map: Callable[..., Any]
    vmap: Callable[..., Any]
    to_numpy: Callable[[Tensor], np.ndarray]


class Measure(Protocol):
    """Returns the values and the weights of a loss or a metric."""

    def __call__(
        self, outputs: Any, targets: Any, smoothing: float = 0.0
    ) -> tuple[Tensor, Tensor]: ...


def _logits_and_targets(outputs: Any, targets: Any) -> tuple[Tensor, Tensor]:
    """Returns the two arrays that a built-in loss compares, or raises UsageError."""
    logits = logits_of(outputs)
    for subject, value in (("The model returns", logits), ("The targets are", targets)):
        if not hasattr(value, "shape"):
            raise UsageError(
                f"{subject} a {type(value).__name__}, but a built-in loss needs one array. Pass a "
                "function (outputs, targets) as the loss."
            )
    return logits, targets


def _is_integer(targets: Any) -> bool:
    return "int" in str(getattr(targets, "dtype", ""))


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape[1:] if size != 1)


@dataclass(frozen=True)
class MeanSquaredError:
    """Measures the squared error, as a mean over each example's outputs."""

    ops: Operations

    def __call__(self, outputs: Any, targets: Any, smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
        predictions, targets = _logits_and_targets(outputs, targets)
        if _without_ones(predictions.shape) != _without_ones(targets.shape):
            raise UsageError(
                f"The model's outputs have the shape {tuple(predictions.shape)}, and the targets "
                f"{tuple(targets.shape)}. For mse they must be alike."
            )
        errors_B = (
            ((predictions.reshape(targets.shape) - targets) ** 2).reshape(len(targets), -1).mean(1)
        )
        return errors_B, self.ops.arrays.ones_like(errors_B)


@dataclass(frozen=True)
class CrossEntropy:
    """Measures the softmax cross-entropy of labels, or of a probability for each class."""

    ops: Operations
    probability_axis: int = -1  # The axis of the classes, if the targets are probabilities.

    @classmethod
    def fitted(cls, ops: Operations, outputs: Any, targets: Any) -> "CrossEntropy":
        """Finds out on one batch along which axis the targets sum to 1, if they do."""
        array = ops.to_numpy(_logits_and_targets(outputs, targets)[1])
        axes = (-1, 1) if array.ndim > 2 else ()
        return cls(ops, next((a for a in axes if np.allclose(array.sum(a), 1, atol=1e-3)), -1))

    def __call__(self, outputs: Any, targets: Any, smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
        logits_BC, targets = self.aligned(outputs, targets)
        if targets.shape == logits_BC.shape:
            probabilities_BC = (1 - smoothing) * targets + smoothing / targets.shape[-1]
            losses_B = -(probabilities_BC * self.ops.log_softmax(logits_BC, -1)).sum(-1)
            return losses_B, self.ops.arrays.ones_like(losses_B)
        counts = targets != IGNORED
        losses = self.ops.token_losses(targets * counts, logits_BC, None, smoothing)["per_example"]
        return losses, self.ops.as_float(counts)

    def accuracy(self, outputs: Any, targets: Any, smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
        logits_BC, targets = self.aligned(outputs, targets)
        labels = targets.argmax(-1) if targets.shape == logits_BC.shape else targets
        return self.ops.as_float(logits_BC.argmax(-1) == labels), self.ops.as_float(
            labels != IGNORED
        )

    def aligned(self, outputs: Any, targets: Any) -> tuple[Tensor, Tensor]:
        """Returns logits with the classes last, and targets of that shape or without classes."""
        logits, targets = _logits_and_targets(outputs, targets)
        axis, moveaxis = self.probability_axis, self.ops.arrays.moveaxis
        if logits.ndim > 1 and logits.shape[axis] > 1 and targets.shape == logits.shape:
            return moveaxis(logits, axis, -1), moveaxis(targets, axis, -1)
        if logits.ndim > 1 and _is_integer(targets):
            for class_axis in (-1, 1):  # PyTorch's convolutions have their channels first.
                logits_BC = moveaxis(logits, class_axis, -1)
                fits = _without_ones(logits_BC.shape[:-1]) == _without_ones(targets.shape)
                if fits and logits_BC.shape[-1] > 1:
                    return logits_BC, targets.reshape(logits_BC.shape[:-1])
        raise UsageError(
            f"The model's outputs have the shape {tuple(logits.shape)}, and the targets are "
            f"{targets.dtype} of the shape {tuple(targets.shape)}. cross_entropy needs a logit for "
            "each of two or more classes, and integer labels or a probability for each class."
        )


@dataclass(frozen=True, kw_only=True)
class UserFunction:
    """Measures with a user's function `(outputs, targets)`. `fitted` makes one."""

    ops: Operations
    function: Callable[..., Any]
    takes_logits: bool = False  # Whether it gets only the main one of the model's outputs.
    is_reduced: bool = False  # Whether it returns one number, and so gets one example at a time.

    @classmethod
    def fitted(
        cls, ops: Operations, function: Callable[..., Any], name: str, outputs: Any, targets: Any
    ) -> "UserFunction":
        """Finds out on one batch how to call the function, and refuses one that cannot be used."""
        measure = cls(ops=ops, function=function)
        try:
            result = function(outputs, targets)
        except Exception:
            if logits_of(outputs) is outputs:
                raise
            measure = replace(measure, takes_logits=True)
            result = function(logits_of(outputs), targets)
        if not isinstance(result, type(_first_array(targets))):
            raise UsageError(
                f"{name} returned a {type(result).__name__}, but must return an array of the "
                "model's framework, with a value for each example."
            )
        measure = replace(measure, is_reduced=result.ndim == 0)
        try:
            is_separable = measure._is_separable(outputs, targets)
        except Exception as error:
            message = f"{name} {PER_EXAMPLE}. Splitting it by example failed: {error}"
            raise UsageError(message) from error
        if not is_separable:
            raise UsageError(
                f"{name} {PER_EXAMPLE}. It returns one number, which is not their plain mean. That "
                "happens with class weights, with labels that do not count, and with shapes that "
                "are broadcast, as [B, 1] and [B] are."
            )
        return measure

    def __call__(self, outputs: Any, targets: Any, smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
        if self.is_reduced:
            batches_of_one = self.ops.tree_map(
                lambda rows: rows[:, None], (self._taken(outputs), targets)
            )
            values = self.ops.vmap(self.function)(*batches_of_one)
        else:
            values = self.function(self._taken(outputs), targets)
        values = self.ops.as_float(values)
        if _is_integer(targets) and targets.ndim > 1 and not self.is_reduced:
            # A function that shifts the labels itself has no loss for the first of each row.
            for labels in (targets, targets[:, 1:]):
                if math.prod(values.shape) == math.prod(labels.shape):
                    return values.reshape(labels.shape), self.ops.as_float(labels != IGNORED)
        values_B = values.reshape(len(_first_array(targets)), -1).mean(1)
        return values_B, self.ops.arrays.ones_like(values_B)

    def _taken(self, outputs: Any) -> Any:
        return logits_of(outputs) if self.takes_logits else outputs

    def _is_separable(self, outputs: Any, targets: Any) -> bool:
        """Tells whether a batch's result is each example's own value, or their mean or sum."""
        self(outputs, targets)
        if not self.is_reduced:
            return True
        trial_targets = [targets]
        if _is_integer(targets):
            # Weights of the classes would not show in a batch that has only one class.
            positions = self.ops.arrays.ones_like(targets).reshape(-1).cumsum(0)
            trial_targets.append((positions <= len(positions) // 4).reshape(targets.shape) * 1)
        for labels in trial_targets:
            values = self.ops.to_numpy(self(outputs, labels)[0])
            result = self.ops.to_numpy(self.function(self._taken(outputs), labels))
            if not (is_close(result, values.mean()) or is_close(result, values.sum())):
                return False
        return True


def is_close(values: np.ndarray, others: np.ndarray) -> bool:
    """Tells whether two results differ by no more than rounding."""
    return np.allclose(values, others, rtol=1e-4, atol=1e-6, equal_nan=True)


def _first_array(targets: Any) -> Tensor:
    members = targets.values() if isinstance(targets, Mapping) else targets
    return next(iter(members)) if isinstance(targets, Mapping | tuple) else targets
