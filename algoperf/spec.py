"""Defines the contract between the harness and a submission.

A submission is a module that defines the functions at the end of this file. Everything that it may
know about the problem comes through a `Workload`. See docs/submissions.md.

For example, a submission can exempt biases from weight decay without knowing the model.
`workload.model_params_types` gives it a mapping like this one:

>>> from algoperf import spec
>>> types = {"dense.weight": spec.ParameterType.WEIGHT, "dense.bias": spec.ParameterType.BIAS}
>>> [name for name in types if types[name] is not spec.ParameterType.BIAS]
['dense.weight']
"""

import abc
import enum
import importlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

__all__ = [
    "Batch",
    "DataSelectionFn",
    "EvalResults",
    "ForwardPassMode",
    "Hyperparameters",
    "InitOptimizerFn",
    "LossType",
    "MetricsLogger",
    "ModelAuxiliaryState",
    "ModelInitState",
    "OptimizerState",
    "ParameterContainer",
    "ParameterKey",
    "ParameterShapeTree",
    "ParameterType",
    "ParameterTypeTree",
    "PrepareForEvalFn",
    "RandomState",
    "Shape",
    "ShapeTuple",
    "Steps",
    "Tensor",
    "Timing",
    "TrainingCompleteError",
    "UpdateParamsFn",
    "UpdateReturn",
    "Workload",
    "data_selection",
    "get_batch_size",
    "init_optimizer_state",
    "prepare_for_eval",
    "update_params",
]


class LossType(enum.Enum):
    """Names the loss that a workload's `loss_fn` computes."""

    SOFTMAX_CROSS_ENTROPY = 0
    SIGMOID_CROSS_ENTROPY = 1
    MEAN_SQUARED_ERROR = 2
    CTC_LOSS = 3
    MEAN_ABSOLUTE_ERROR = 4


class ForwardPassMode(enum.Enum):
    """Tells `model_fn` whether to act as in training, with dropout, or as in an eval."""

    TRAIN = 0
    EVAL = 1


class ParameterType(enum.Enum):
    """Names the role of a parameter, so that an algorithm can treat roles differently."""

    WEIGHT = 0
    BIAS = 1
    CONV_WEIGHT = 2
    BATCH_NORM_SCALE = 3
    BATCH_NORM_BIAS = 4
    LAYER_NORM_SCALE = 5
    LAYER_NORM_BIAS = 6
    EMBEDDING = 7
    ATTENTION_Q = 8
    ATTENTION_K = 9
    ATTENTION_V = 10
    ATTENTION_OUT = 11
    ATTENTION_QKV = 12
    ATTENTION_KV = 13
    ATTENTION_BIAS = 14


class TrainingCompleteError(Exception):
    """Ends the trial after one last eval, when `update_params` raises it."""


@dataclass(frozen=True, repr=False)
class ShapeTuple:
    """Holds a shape as one leaf of a pytree. JAX's tree functions would take a tuple apart.

    Args:
        shape_tuple: The length of each axis.

    >>> ShapeTuple((128, 10)).shape_tuple
    (128, 10)
    """

    shape_tuple: tuple[int, ...]

    def __repr__(self) -> str:
        return f"ShapeTuple({self.shape_tuple})"


Tensor: TypeAlias = Any
RandomState: TypeAlias = Any
Hyperparameters: TypeAlias = Any
ModelAuxiliaryState: TypeAlias = Any
Timing: TypeAlias = int
Steps: TypeAlias = int
ParameterKey: TypeAlias = str
Shape: TypeAlias = tuple[int, ...] | ShapeTuple
ParameterContainer: TypeAlias = Any  # An nn.Module, or a nested dict of JAX arrays.
ParameterShapeTree: TypeAlias = dict[str, Any]
ParameterTypeTree: TypeAlias = dict[str, Any]
OptimizerState: TypeAlias = Any  # A dict in PyTorch, and the pair (pytree, function) in JAX.
Batch: TypeAlias = dict[str, Tensor]
EvalResults: TypeAlias = list[tuple[int, dict[str, float]]]
ModelInitState: TypeAlias = tuple[ParameterContainer, ModelAuxiliaryState]
UpdateReturn: TypeAlias = tuple[OptimizerState, ParameterContainer, ModelAuxiliaryState]
InitOptimizerFn: TypeAlias = Callable[..., OptimizerState]
UpdateParamsFn: TypeAlias = Callable[..., UpdateReturn]
PrepareForEvalFn: TypeAlias = Callable[..., UpdateReturn]
DataSelectionFn: TypeAlias = Callable[..., Batch]


class MetricsLogger(Protocol):
    """Records a submission's own metrics. It is available as `workload.metrics_logger`."""

    def append_scalar_metrics(
        self,
        metrics: Mapping[str, Any],
        global_step: int,
        preemption_count: int | None = None,
        is_eval: bool = False,
    ) -> None:
        """Adds one row to measurements.csv.

        Args:
            metrics: Numbers or scalar tensors, by the names of their columns.
            global_step: The step that they belong to.
            preemption_count: The number of times that the trial has been resumed, if known.
            is_eval: This is ignored: a submission's rows never go into eval_measurements.csv.
        """


class Workload(abc.ABC):
    """Gives a submission one problem: a model, a data set, a loss and a target.

    A workload is hashed by identity, so it can be a static argument of `jax.jit`. To write your
    own, see docs/writing-a-workload.md. A subclass gives the settings below as attributes or as
    properties, and submissions may only read them.

    Attributes:
        target_metric_name: The metric that has the target, such as "accuracy".
        validation_target_value: The value to beat on the validation split, which stops the clock.
        test_target_value: The value to beat on the test split, if there is one.
        loss_type: The loss that `loss_fn` computes.
        num_train_examples: The size of the training split.
        num_eval_train_examples: The number of training examples on which an eval measures.
        num_validation_examples: The size of the validation split.
        num_test_examples: The size of the test split, or None if there is none.
        eval_batch_size: The global batch size of evals.
        train_mean: The mean that is subtracted from the inputs, where they are normalised.
        train_stddev: The standard deviation by which they are then divided.
        max_allowed_runtime_sec: The time budget of external tuning, even under self-tuning.
        eval_period_time_sec: The time between evals.
        step_hint: The suggested length of a learning-rate schedule, in steps.
        metrics_logger: Where a submission can log its own metrics, or None.
    """

    target_metric_name: str
    validation_target_value: float
    test_target_value: float | None
    loss_type: LossType
    num_train_examples: int
    num_eval_train_examples: int
    num_validation_examples: int
    num_test_examples: int | None
    eval_batch_size: int
    train_mean: Any
    train_stddev: Any
    max_allowed_runtime_sec: float
    eval_period_time_sec: float
    step_hint: int

    metrics_logger: MetricsLogger | None = None
    _param_shapes: ParameterShapeTree | None = None
    _param_types: ParameterTypeTree | None = None

    def __init__(self) -> None:
        self._eval_iters: dict[str, Iterator[Batch]] = {}

    @abc.abstractmethod
    def init_model_fn(self, rng: RandomState) -> ModelInitState:
        """Returns a freshly initialised model, as (params, model_state).

        An implementation also sets `_param_shapes` and `_param_types`.

        Args:
            rng: The random key for the initial values.
        """

    @abc.abstractmethod
    def model_fn(
        self,
        params: ParameterContainer,
        augmented_and_preprocessed_input_batch: Batch,
        model_state: ModelAuxiliaryState,
        mode: ForwardPassMode,
        rng: RandomState,
        update_batch_norm: bool,
        *,
        dropout_rate: float = 0.0,
    ) -> tuple[Tensor, ModelAuxiliaryState]:
        """Runs the forward pass, and returns (logits, new_model_state).

        Args:
            params: The model: an nn.Module, or a pytree of JAX arrays.
            augmented_and_preprocessed_input_batch: A batch from the input queue.
            model_state: The model's state besides its parameters, such as JAX's batch statistics.
            mode: Whether this pass is for training or for an eval.
            rng: The random key for dropout.
            update_batch_norm: Whether to update the running statistics of batch norm.
            dropout_rate: The rate of dropout, in models that have it.
        """

    @abc.abstractmethod
    def loss_fn(
        self,
        label_batch: Tensor,
        logits_batch: Tensor,
        mask_batch: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, Tensor]:
        """Computes the loss over this process's examples.

        Args:
            label_batch: The batch's "targets".
            logits_batch: The logits from `model_fn`.
            mask_batch: The batch's "weights", which are 0 for padding, if it has any.
            label_smoothing: The amount of label smoothing, for losses that support it.

        Returns:
            A dict of "per_example" losses, their sum "summed", and "n_valid_examples". The mean
            loss is summed / n_valid_examples.
        """

    @abc.abstractmethod
    def is_output_params(self, param_key: ParameterKey) -> bool:
        """Returns whether a parameter belongs to the output layer.

        Args:
            param_key: A parameter's name in PyTorch, or a top-level key of the parameters in JAX.
        """

    @abc.abstractmethod
    def has_reached_validation_target(self, eval_result: Mapping[str, float]) -> bool:
        """Returns whether a result of `eval_model` strictly beats the validation target."""

    @abc.abstractmethod
    def has_reached_test_target(self, eval_result: Mapping[str, float]) -> bool:
        """Returns whether a result of `eval_model` strictly beats the test target."""

    @abc.abstractmethod
    def _build_input_queue(
        self,
        data_rng: RandomState,
        split: str,
        data_dir: str,
        global_batch_size: int,
        cache: bool | None = None,
        repeat_final_dataset: bool | None = None,
        num_batches: int | None = None,
    ) -> Iterator[Batch]:
        """Returns endless device batches of "train", "eval_train", "validation" or "test"."""

    @abc.abstractmethod
    def _eval_model_on_split(
        self,
        split: str,
        num_examples: int,
        global_batch_size: int,
        params: ParameterContainer,
        model_state: ModelAuxiliaryState,
        rng: RandomState,
        data_dir: str,
        global_step: int = 0,
    ) -> dict[str, float]:
        """Returns the metrics of one split, under names without the split's prefix."""

    @property
    def param_shapes(self) -> ParameterShapeTree:
        """Returns the `ShapeTuple` of each parameter, under the parameters' own keys."""
        if self._param_shapes is None:
            raise ValueError("param_shapes is known only after init_model_fn has been called.")
        return self._param_shapes

    @property
    def model_params_types(self) -> ParameterTypeTree:
        """Returns the `ParameterType` of each parameter, under the parameters' own keys."""
        if self._param_types is None:
            raise ValueError(
                "model_params_types is known only after init_model_fn has been called."
            )
        return self._param_types

    def attach_metrics_logger(self, metrics_logger: MetricsLogger | None) -> None:
        self.metrics_logger = metrics_logger

    def output_activation_fn(self, logits_batch: Tensor, framework: str) -> Tensor:
        """Turns logits into predictions, by softmax, sigmoid or nothing, as the loss type asks.

        Args:
            logits_batch: The logits from `model_fn`.
            framework: "pytorch" or "jax".
        """
        module = {"pytorch": "torch", "jax": "jax.nn"}.get(framework)
        if module is None:
            raise ValueError(f"framework must be 'pytorch' or 'jax', not {framework!r}.")
        if self.loss_type in (LossType.SOFTMAX_CROSS_ENTROPY, LossType.CTC_LOSS):
            return importlib.import_module(module).softmax(logits_batch, -1)
        if self.loss_type is LossType.SIGMOID_CROSS_ENTROPY:
            return importlib.import_module(module).sigmoid(logits_batch)
        return logits_batch

    def eval_model(
        self,
        global_batch_size: int,
        params: ParameterContainer,
        model_state: ModelAuxiliaryState,
        rng: RandomState,
        data_dir: str,
        imagenet_v2_data_dir: str | None,
        global_step: int,
        *,
        validation_only: bool = False,
    ) -> dict[str, float]:
        """Evaluates the model, and returns metrics named "train/…", "validation/…" and "test/…".

        Args:
            global_batch_size: The eval's batch size over all devices.
            params: The model.
            model_state: The model's state besides its parameters.
            rng: The eval's random key.
            data_dir: The folder of the data set.
            imagenet_v2_data_dir: The folder of ImageNet's test split, if it is not in `data_dir`.
            global_step: The number of steps taken so far.
            validation_only: Whether to skip the other two splits.
        """
        splits = [
            ("train", "eval_train", self.num_eval_train_examples, data_dir),
            ("validation", "validation", self.num_validation_examples, data_dir),
            ("test", "test", self.num_test_examples, imagenet_v2_data_dir or data_dir),
        ]
        results: dict[str, float] = {}
        for prefix, split, count, folder in splits:
            if not count or (validation_only and split != "validation"):
                continue
            metrics = self._eval_model_on_split(
                split, count, global_batch_size, params, model_state, rng, folder, global_step
            )
            results |= {f"{prefix}/{name}": value for name, value in metrics.items()}
            if split != "eval_train":
                results[f"{prefix}/num_examples"] = count
        return results


# A submission defines the functions below. Here they only document the signatures.


def get_batch_size(workload_name: str) -> int:
    """Returns the training batch size, over all devices.

    Args:
        workload_name: The workload's name. Raise ValueError for a name that you do not know.
    """


def init_optimizer_state(
    workload: Workload,
    model_params: ParameterContainer,
    model_state: ModelAuxiliaryState,
    hyperparameters: Hyperparameters,
    rng: RandomState,
) -> OptimizerState:
    """Builds and returns the optimizer's state, once for each trial and off the clock.

    The harness passes the arguments by position.

    Args:
        workload: The problem to train on.
        model_params: The fresh model: an nn.Module, or a pytree of JAX arrays.
        model_state: The model's state besides its parameters, such as JAX's batch statistics.
        hyperparameters: This trial's values, as a named tuple. It is None under self-tuning.
        rng: A random key.
    """


def data_selection(
    workload: Workload,
    input_queue: Iterator[Batch],
    optimizer_state: OptimizerState,
    current_param_container: ParameterContainer,
    model_state: ModelAuxiliaryState,
    hyperparameters: Hyperparameters,
    global_step: int,
    rng: RandomState,
) -> Batch:
    """Returns the batch for this step, which may be made from any number of the queue's batches.

    The harness passes the arguments by position.

    Args:
        workload: The problem to train on.
        input_queue: An endless iterator of training batches, which are on the device.
        optimizer_state: The latest optimizer state.
        current_param_container: The latest parameters.
        model_state: The latest model state.
        hyperparameters: This trial's values, or None under self-tuning.
        global_step: The number of steps taken so far.
        rng: A random key for this call.
    """


def update_params(
    workload: Workload,
    current_param_container: ParameterContainer,
    current_params_types: ParameterTypeTree,
    model_state: ModelAuxiliaryState,
    hyperparameters: Hyperparameters,
    batch: Batch,
    loss_type: LossType,
    optimizer_state: OptimizerState,
    eval_results: EvalResults,
    global_step: int,
    rng: RandomState,
    train_state: Mapping[str, Any] | None = None,
) -> UpdateReturn:
    """Takes one training step, and returns (optimizer_state, params, model_state).

    The harness passes the arguments by keyword. Raise `TrainingCompleteError` to end the trial.

    Args:
        workload: The problem to train on.
        current_param_container: The latest parameters.
        current_params_types: The `ParameterType` of each parameter.
        model_state: The latest model state.
        hyperparameters: This trial's values, or None under self-tuning.
        batch: The result of `data_selection`, with "inputs", "targets" and perhaps "weights".
        loss_type: The workload's loss.
        optimizer_state: The latest optimizer state.
        eval_results: A (global_step, metrics) pair for each eval so far.
        global_step: The number of steps taken so far.
        rng: A random key for this step.
        train_state: A read-only view of the clock and the targets, whose keys docs/submissions.md
            lists. It is passed only if the function has a parameter of this name.
    """


def prepare_for_eval(
    workload: Workload,
    current_param_container: ParameterContainer,
    current_params_types: ParameterTypeTree,
    model_state: ModelAuxiliaryState,
    hyperparameters: Hyperparameters,
    loss_type: LossType,
    optimizer_state: OptimizerState,
    eval_results: EvalResults,
    global_step: int,
    rng: RandomState,
) -> UpdateReturn:
    """Returns the (optimizer_state, params, model_state) to evaluate, such as an average.

    This function is optional, and it runs on the clock. Training continues from what it returns.
    The harness passes the arguments by keyword, and they mean the same as in `update_params`.
    """
