"""The framework-free half of a workload: its settings and its data."""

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

DEFAULT_DATA_DIR = "~/data"


@dataclass(frozen=True, kw_only=True)
class Task(abc.ABC):
    """Each field, the model's included, is a property of the workload under the same name."""

    default_dropout_rate: ClassVar[float] = 0.0
    default_aux_dropout_rate: ClassVar[float | None] = None  # If v0.5's model had a second rate.
    # The entries of `example_metrics` that are not averaged, but go to `split_metrics`.
    collected: ClassVar[tuple[str, ...]] = ()
    expands_cuda_segments: ClassVar[bool] = False  # A setting of PyTorch's allocator.
    # The share of a GPU that JAX takes for its arrays. NCCL and the CUDA context need the rest.
    jax_memory_fraction: ClassVar[float] = 0.85

    target_metric_name: str
    higher_is_better: bool
    validation_target_value: float
    test_target_value: float | None = None
    loss_type: spec.LossType

    max_allowed_runtime_sec: float
    eval_period_time_sec: float
    step_hint: int
    step_hint_batch_size: int | None = None  # The batch size that `step_hint` assumes.

    num_train_examples: int
    num_validation_examples: int
    num_test_examples: int | None = None
    num_eval_train_examples: int | None = None  # None: the validation count, in whole batches.
    eval_batch_size: int

    model: Any = None  # A frozen dataclass of the model's sizes and switches.
    tiny: Mapping[str, Any] = field(default_factory=dict)  # Overrides for --workload_config=tiny.
    batch_size_name: str = "mnist"  # What `get_batch_size` is asked if it does not know the name.

    def __post_init__(self) -> None:
        require_positive(self, "max_allowed_runtime_sec", "step_hint", "eval_batch_size")
        require_positive(self, "num_train_examples", "num_validation_examples")
        require_positive(self, "num_test_examples", "num_eval_train_examples")
        if self.eval_period_time_sec < 0:
            raise ValueError(f"eval_period_time_sec is {self.eval_period_time_sec}, below 0")

    @abc.abstractmethod
    def open_splits(self, data: DataOptions) -> Splits:
        """Finds the data in `data.data_dir`, or raises UsageError. Downloads nothing."""

    def fake_splits(self) -> Splits:
        raise UsageError(f"--fake_data needs {type(self).__name__} to define fake_splits().")

    def splits_from(self, make: Callable[[str, int], Source]) -> Splits:
        """`make` gets the name of a split, and its number of examples."""
        return Splits(
            train=make("train", self.num_train_examples),
            validation=make("validation", self.num_validation_examples),
            test=make("test", self.num_test_examples) if self.num_test_examples else None,
        )

    def scored(self, held_out: Source) -> Source:
        """What counts of the validation or the test split."""
        return held_out

    def eval_train(self, train: Source, count: int) -> Source:
        """One random subset, the same in every eval of every trial, so that curves compare."""
        order = shuffled(rng.derive_seed("eval_train"), len(train), train.shard_ends)
        return train.select(order[:count].copy())

    def train_stream(self, train: Source, batch_size: int, seed: int, devices: int = 1) -> Stream:
        """Raises UsageError if there can be no such batches. It loads nothing."""
        sampler = TrainSampler(
            len(train), batch_size, seed, self.train_mixup_alpha, train.shard_ends
        )
        return Stream(source=train, order=sampler)

    def eval_stream(self, source: Source, batch_size: int, devices: int = 1) -> Stream:
        """It stops after one pass."""
        sampler = EvalSampler(len(source), batch_size)
        return Stream(source=source, order=sampler, stop=sampler.batches_per_pass)

    def split_metrics(self, rows: Arrays, source: Source) -> dict[str, float]:
        """The metrics that are no means, from the `collected` rows of a split in any order."""
        return {}

    def from_means(self, means: Mapping[str, float]) -> dict[str, float]:
        """The metrics that follow from those of a split, as a perplexity does from its loss."""
        return {}

    @property
    def finish(self) -> DevicePreprocess | None:
        """What is done to a block of batches once it is on the device."""
        return None

    @property
    def train_mixup_alpha(self) -> float:
        return 0.0

    @property
    def smallest_batch_size(self) -> int:
        return 1

    def settings(self) -> dict[str, Any]:
        """The task's and the model's fields, by name."""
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
    """A base workload, which comes first, and the others, by how their models differ from it."""
    figures = rules.load().workloads
    common["batch_size_name"] = next(iter(differences))
    return {
        name: task_class(**figures[name], model=replace(model, **difference), **common)
        for name, difference in differences.items()
    }


def require_metric(task: Task, *names: str) -> None:
    name, directions = task.target_metric_name, rules.load().higher_is_better
    if name not in names:
        raise ValueError(f"target_metric_name is {name!r}, but must be {' or '.join(names)}")
    if task.higher_is_better != directions[name]:
        raise ValueError(f"for {name}, higher_is_better must be {str(directions[name]).lower()}")


def require_positive(config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        values = value if isinstance(value, tuple) else (value,)
        if value is not None and (not values or min(values) <= 0):
            raise ValueError(f"{name} is {value}, but must be above 0")
