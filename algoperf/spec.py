"""The contract between the harness and a submission.

A submission is a module with the functions at the end of this file. All that it may know about
the problem comes through `Workload`. See docs/submissions.md.
"""

import abc
import enum
import importlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias


class LossType(enum.Enum):
    SOFTMAX_CROSS_ENTROPY = 0
    SIGMOID_CROSS_ENTROPY = 1
    MEAN_SQUARED_ERROR = 2
    CTC_LOSS = 3
    MEAN_ABSOLUTE_ERROR = 4


class ForwardPassMode(enum.Enum):
    TRAIN = 0
    EVAL = 1


class ParameterType(enum.Enum):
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
    """Raised by `update_params` to end the trial, after one last eval."""


@dataclass(frozen=True, repr=False)
class ShapeTuple:
    """A shape that JAX's tree functions take as one leaf, which a bare tuple is not."""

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
    def append_scalar_metrics(
        self,
        metrics: Mapping[str, Any],
        global_step: int,
        preemption_count: int | None = None,
        is_eval: bool = False,
    ) -> None:
        """Adds one row to measurements.csv."""


class Workload(abc.ABC):
    """A model, a data set, a loss and a target. Hashed by identity, so it can be a static argument.

    The annotated names are read-only settings, which a subclass gives as attributes or properties.
    """

    target_metric_name: str
    validation_target_value: float
    test_target_value: float | None
    loss_type: LossType
    num_train_examples: int
    num_eval_train_examples: int
    num_validation_examples: int
    num_test_examples: int | None  # None: there is no test split.
    eval_batch_size: int
    train_mean: Any
    train_stddev: Any
    max_allowed_runtime_sec: float  # The external-tuning budget, under either ruleset.
    eval_period_time_sec: float
    step_hint: int

    metrics_logger: MetricsLogger | None = None
    _param_shapes: ParameterShapeTree | None = None
    _param_types: ParameterTypeTree | None = None

    def __init__(self) -> None:
        self._eval_iters: dict[str, Iterator[Batch]] = {}

    @abc.abstractmethod
    def init_model_fn(self, rng: RandomState) -> ModelInitState:
        """A fresh model as (params, model_state). Fills `_param_shapes` and `_param_types`."""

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
        """The forward pass, as (logits, new_model_state)."""

    @abc.abstractmethod
    def loss_fn(
        self,
        label_batch: Tensor,
        logits_batch: Tensor,
        mask_batch: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, Tensor]:
        """'summed', 'n_valid_examples' and 'per_example', over this process's examples."""

    @abc.abstractmethod
    def is_output_params(self, param_key: ParameterKey) -> bool:
        """Whether a parameter name (PyTorch) or top-level key (JAX) is the output layer's."""

    @abc.abstractmethod
    def has_reached_validation_target(self, eval_result: Mapping[str, float]) -> bool:
        """Whether the result of `eval_model` is strictly better than the validation target."""

    @abc.abstractmethod
    def has_reached_test_target(self, eval_result: Mapping[str, float]) -> bool:
        """Whether the result of `eval_model` is strictly better than the test target."""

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
        """Endless batches of 'train', 'eval_train', 'validation' or 'test', on the device."""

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
        """The metrics of one split, by their bare names."""

    @property
    def param_shapes(self) -> ParameterShapeTree:
        if self._param_shapes is None:
            raise ValueError("param_shapes is known only after init_model_fn has been called.")
        return self._param_shapes

    @property
    def model_params_types(self) -> ParameterTypeTree:
        if self._param_types is None:
            raise ValueError(
                "model_params_types is known only after init_model_fn has been called."
            )
        return self._param_types

    def attach_metrics_logger(self, metrics_logger: MetricsLogger | None) -> None:
        self.metrics_logger = metrics_logger

    def output_activation_fn(self, logits_batch: Tensor, framework: str) -> Tensor:
        """Turns logits into predictions: softmax, sigmoid or nothing, as the loss type asks."""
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
        """The metrics of every split, as 'train/…', 'validation/…' and 'test/…'."""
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


# The functions of a submission. Here they only show the signatures.


def get_batch_size(workload_name: str) -> int:
    """The global training batch size. Raise ValueError for a name that you do not know."""


def init_optimizer_state(
    workload: Workload,
    model_params: ParameterContainer,
    model_state: ModelAuxiliaryState,
    hyperparameters: Hyperparameters,
    rng: RandomState,
) -> OptimizerState:
    """Builds the optimizer, once per trial and off the clock. Called positionally."""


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
    """The batch of this step, made from any number of the queue's. Called positionally."""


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
    """One step. Called by keyword; `train_state` is passed only if the function names it."""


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
    """Optional. Its result is evaluated and then trained on. Called by keyword, on the clock."""
