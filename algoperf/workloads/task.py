"""Defines the half of a workload that needs no framework: its settings, data and metrics."""

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar

from algoperf import rules, spec
from algoperf.data.options import DataOptions
from algoperf.data.pipeline import rng
from algoperf.data.pipeline.batches import DevicePreprocess
from algoperf.data.pipeline.samplers import EvalSampler, TrainSampler, shuffled
from algoperf.data.pipeline.stream import Stream
from algoperf.data.source import Arrays, Source, Splits
from algoperf.errors import UsageError
from algoperf.rules.target import Target

__all__ = ["Task"]

DEFAULT_DATA_DIR = "~/data"


@dataclass(frozen=True, kw_only=True)
class Task(abc.ABC):
    """Holds a workload's targets, budget and sizes, and opens its data.

    A subclass defines `open_splits`. Each field of the task and of its `model` becomes a read-only
    attribute of the workload, which --workload_config can override.

    Args:
        target_metric_name: The metric that the targets are for, such as "accuracy".
        higher_is_better: Whether training should raise that metric.
        validation_target_value: The value that the metric must reach on the validation split, or
            None if there is no target yet.
        test_target_value: The value for the test split, or None if there is no such target.
        loss_type: The type of the loss, for submissions that ask.
        max_allowed_runtime_sec: The budget of training time under external tuning. If it is
            infinite, a trial ends at the step hint.
        eval_period_time_sec: The training time between evals. If it is infinite, an eval comes
            after each tenth of the step hint.
        step_hint: The number of steps for which an algorithm should plan its schedule.
        step_hint_batch_size: The batch size that `step_hint` assumes, if it is known.
        num_train_examples: The size of the training split.
        num_validation_examples: The size of the validation split.
        num_test_examples: The size of the test split, or None if there is none.
        num_eval_train_examples: How many training examples an eval measures. None means the size
            of the validation split, rounded up to whole eval batches.
        eval_batch_size: The batch size of evals, over all devices.
        model: A frozen dataclass of the model's sizes and switches, or None.
        tiny: The settings that --workload_config=tiny applies.
        batch_size_name: The workload to ask a submission's `get_batch_size` about, if it does not
            know this one's name.

    Example:
        >>> import numpy as np
        >>> from algoperf.data.source import ArraySource, Splits
        >>> def squares(count):
        ...     x = np.random.default_rng(count).random((count, 1), np.float32)
        ...     return ArraySource({"inputs": x, "targets": x**2})
        >>> class SquareTask(Task):
        ...     def open_splits(self, data):
        ...         return Splits(train=squares(1000), validation=squares(100))
        >>> task = SquareTask(
        ...     target_metric_name="loss",
        ...     higher_is_better=False,
        ...     validation_target_value=0.01,
        ...     loss_type=spec.LossType.MEAN_SQUARED_ERROR,
        ...     max_allowed_runtime_sec=30,
        ...     eval_period_time_sec=1,
        ...     step_hint=2000,
        ...     num_train_examples=1000,
        ...     num_validation_examples=100,
        ...     eval_batch_size=100,
        ... )
        >>> len(task.open_splits(data=None).validation)
        100
    """

    # The rate that `model_fn` uses when a submission passes none.
    default_dropout_rate: ClassVar[float] = 0.0
    # The default of the model's second dropout rate under rules 0.5, or None if it had only one.
    default_aux_dropout_rate: ClassVar[float | None] = None
    # The entries of `example_metrics` that are not averaged, but go to `split_metrics`.
    collected: ClassVar[tuple[str, ...]] = ()
    # Whether to turn on `expandable_segments` in PyTorch's CUDA allocator.
    expands_cuda_segments: ClassVar[bool] = False
    # The share of a GPU that JAX takes for its arrays. NCCL and the CUDA context need the rest.
    jax_memory_fraction: ClassVar[float] = 0.85

    target_metric_name: str
    higher_is_better: bool
    validation_target_value: float | None
    test_target_value: float | None = None
    loss_type: spec.LossType

    max_allowed_runtime_sec: float
    eval_period_time_sec: float
    step_hint: int
    step_hint_batch_size: int | None = None

    num_train_examples: int
    num_validation_examples: int
    num_test_examples: int | None = None
    num_eval_train_examples: int | None = None
    eval_batch_size: int

    model: Any = None
    tiny: Mapping[str, Any] = field(default_factory=dict)
    batch_size_name: str = "mnist"

    def __post_init__(self) -> None:
        require_positive(self, "max_allowed_runtime_sec", "step_hint", "eval_batch_size")
        require_positive(self, "num_train_examples", "num_validation_examples")
        require_positive(self, "num_test_examples", "num_eval_train_examples")
        if self.eval_period_time_sec < 0:
            raise ValueError(
                f"eval_period_time_sec is {self.eval_period_time_sec}, but must be at least 0"
            )

    @abc.abstractmethod
    def open_splits(self, data: DataOptions) -> Splits:
        """Returns the training and validation data, and the test data if there is any.

        It should download nothing, and raise UsageError if the data is missing.

        Args:
            data: Where the data is and how to read it. Look for files under `data.data_dir`.
        """

    def fake_splits(self) -> Splits:
        """Returns synthetic splits with the shapes of the real ones, for --fake_data.

        A task that does not override this method does not support that flag.
        """
        raise UsageError(f"--fake_data needs {type(self).__name__} to define fake_splits().")

    def splits_from(self, make: Callable[[str, int], Source]) -> Splits:
        """Returns the task's splits, each built by `make(split_name, number_of_examples)`."""
        return Splits(
            train=make("train", self.num_train_examples),
            validation=make("validation", self.num_validation_examples),
            test=make("test", self.num_test_examples) if self.num_test_examples else None,
        )

    def scored(self, held_out: Source) -> Source:
        """Returns the examples of the validation or test split that evals score: by default all."""
        return held_out

    def eval_train(self, train: Source, count: int) -> Source:
        """Returns the `count` training examples on which evals measure the `train/` metrics.

        They are a random subset, but the same in every eval of every trial, so that curves can be
        compared.
        """
        order = shuffled(rng.derive_seed("eval_train"), len(train), train.shard_ends)
        return train.select(order[:count].copy())

    def train_stream(self, train: Source, batch_size: int, seed: int, devices: int = 1) -> Stream:
        """Returns the endless stream of training batches, without loading any.

        Raises UsageError if the task cannot make batches of this size.
        """
        sampler = TrainSampler(
            len(train), batch_size, seed, self.train_mixup_alpha, train.shard_ends
        )
        return Stream(source=train, sampler=sampler)

    def eval_stream(self, source: Source, batch_size: int, devices: int = 1) -> Stream:
        """Returns the stream of eval batches, which stops after one pass over the source."""
        sampler = EvalSampler(len(source), batch_size)
        return Stream(source=source, sampler=sampler, stop=sampler.batches_per_pass)

    def split_metrics(self, rows: Arrays, source: Source) -> dict[str, float]:
        """Returns the metrics that are not means over examples, such as BLEU.

        `rows` has the `collected` entries of the whole split, with the examples in any order.
        """
        return {}

    def from_means(self, means: Mapping[str, float]) -> dict[str, float]:
        """Returns the metrics that follow from a split's means, as perplexity does from loss."""
        return {}

    @property
    def finish(self) -> DevicePreprocess | None:
        """Returns the preprocessing that a block of batches gets on the device, if any."""
        return None

    @property
    def train_mixup_alpha(self) -> float:
        """Returns the strength of mixup in training, where 0 turns it off."""
        return 0.0

    @property
    def smallest_batch_size(self) -> int:
        return 1

    def settings(self) -> dict[str, Any]:
        """Returns the fields of the task and of its model's config, by name."""
        owners = [self] if self.model is None else [self, self.model]
        values = {f.name: getattr(owner, f.name) for owner in owners for f in fields(owner)}
        return {name: value for name, value in values.items() if name not in ("model", "tiny")}

    def beats(self, measured: float, target: float) -> bool:
        """Returns whether a measured value of the target metric is good enough to end a trial."""
        return self._target_at(target).is_beaten(measured)

    def _target_at(self, value: float) -> Target:
        return Target(
            metric=self.target_metric_name, value=value, higher_is_better=self.higher_is_better
        )


def variants(
    task_class: type[Task], model: Any, differences: Mapping[str, Mapping[str, Any]], **common: Any
) -> dict[str, Task]:
    """Returns the tasks of a base workload and its variants, by name.

    `differences` gives the fields in which each one's config differs from `model`, with the base
    workload first. The targets and budgets come from the rules, and `common` has the other fields.
    """
    figures = rules.load().workloads
    common["batch_size_name"] = next(iter(differences))
    return {
        name: task_class(**figures[name], model=replace(model, **difference), **common)
        for name, difference in differences.items()
    }


def require_metric(task: Task, *names: str) -> None:
    """Raises ValueError unless the target metric is one of `names`, in its proper direction."""
    name, directions = task.target_metric_name, rules.load().higher_is_better
    if name not in names:
        raise ValueError(f"target_metric_name is {name!r}, but must be {' or '.join(names)}")
    if task.higher_is_better != directions[name]:
        raise ValueError(f"for {name}, higher_is_better must be {str(directions[name]).lower()}")


def require_positive(config: object, *names: str) -> None:
    """Raises ValueError unless each named field is None, or holds only numbers above 0."""
    for name in names:
        value = getattr(config, name)
        values = value if isinstance(value, tuple) else (value,)
        if value is not None and (not values or min(values) <= 0):
            raise ValueError(f"{name} is {value}, but must be above 0")
