"""Provides `make_workload`, which checks a user's model factory, data sets and loss."""

import importlib
import math
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from algoperf import rules, spec
from algoperf.data.indexed.data_sets import as_data_set
from algoperf.errors import UsageError, did_you_mean
from algoperf.workloads.base import Workload
from algoperf.workloads.custom.arguments import parameters_of
from algoperf.workloads.custom.task import CustomTask

DEFAULT_STEP_HINT = 1000
_EVALS_IN_A_BUDGET = 20
NAME = re.compile(r"[A-Za-z0-9][\w.+-]{0,99}")
_LOSS_TYPES = {
    "cross_entropy": spec.LossType.SOFTMAX_CROSS_ENTROPY,
    "mse": spec.LossType.MEAN_SQUARED_ERROR,
}
_FRAMEWORK_OF_PACKAGE = {"torch": "pytorch", "flax": "jax"}


@dataclass(frozen=True, kw_only=True, eq=False)
class WorkloadDefinition:
    """Is the result of `make_workload`, from which each run builds a workload of its own."""

    name: str
    model: Any = field(repr=False)
    loss: str | Callable[..., Any]
    metrics: Mapping[str, Callable[..., Any]] = field(repr=False)
    task: CustomTask = field(repr=False)
    has_step_hint: bool = field(repr=False)

    def framework(self) -> str:
        """Returns "pytorch" or "jax". It may have to build the model to find out."""
        return self._evident_framework() or require_module(self.model())

    def workload_class(self, framework: str, step_limit: int | None = None) -> type[Workload]:
        """Returns the class of this workload, for a run that has this limit on its steps."""
        _require_framework(self._evident_framework() or framework, framework)
        task = self.task
        if step_limit and not self.has_step_hint:
            task = replace(task, step_hint=step_limit)
        base = importlib.import_module(f"{__package__}.{framework}").Workload
        return type(base.__name__, (base,), {"definition": self, "task": task})

    def _evident_framework(self) -> str | None:
        # Only a factory of Flax NNX modules takes `rngs`.
        return framework_of(self.model) or ("jax" if "rngs" in parameters_of(self.model) else None)


def make_workload(
    *,
    name: str,
    model: Any,
    train: Any,
    validation: Any,
    loss: str | Callable[..., Any],
    test: Any = None,
    metrics: Mapping[str, Callable[..., Any]] | None = None,
    batch_size: int = 64,
    eval_batch_size: int | None = None,
    target_metric_name: str = "loss",
    higher_is_better: bool | None = None,
    validation_target_value: float | None = None,
    max_allowed_runtime_sec: float | None = None,
    step_hint: int | None = None,
    eval_period_time_sec: float | None = None,
) -> WorkloadDefinition:
    """Makes a workload from your own model, data and loss. See docs/writing-a-workload.md.

    Assign the result to a variable of a file, and pass that file as --workload.

    Args:
        name: The name under which the results are filed.
        model: A function or class that returns a new PyTorch or Flax module when it is called.
        train: The training data: anything with `len()` and an index that gives a pair
            `(input, target)` or a dict, or else a tuple or dict of arrays.
        validation: The data on which the target is measured, in the same form.
        loss: "cross_entropy", "mse", or a function `(outputs, targets)` that returns each
            example's loss.
        test: The test data, if there is any.
        metrics: More functions like `loss` by name, whose means the evals report too.
        batch_size: The batch size over all devices, unless a submission has one for `name`.
        eval_batch_size: The batch size of evals. The default is `batch_size`.
        target_metric_name: The metric of the target: "loss", "accuracy" or one of `metrics`.
        higher_is_better: Whether training should raise that metric, if it is one of `metrics`.
        validation_target_value: The value to reach. Without one, no trial has a time to target.
        max_allowed_runtime_sec: The budget of training time. Without one, a trial ends at
            --max_global_steps, or else at the step hint.
        step_hint: The number of steps for which algorithms plan their schedules. The default is
            --max_global_steps, or else 1,000.
        eval_period_time_sec: The training time between evals. The default is a twentieth of the
            budget. Without a budget, an eval comes after each tenth of the step hint.

    Raises:
        UsageError: If an argument cannot be used. The examples and the model are checked when a
            run starts.

    Example:
        >>> import numpy as np
        >>> from torch import nn
        >>> x = np.random.default_rng(0).normal(size=(1000, 8))
        >>> y = x.argmax(axis=1)
        >>> make_workload(
        ...     name="largest",
        ...     model=lambda: nn.Linear(8, 8),
        ...     train=(x[:800], y[:800]),
        ...     validation=(x[800:], y[800:]),
        ...     loss="cross_entropy",
        ... )
        WorkloadDefinition(name='largest', loss='cross_entropy')
    """
    _check_name(name)
    _check_factory(model)
    metrics = dict(metrics or {})
    directions = _metric_directions(loss, metrics)
    if higher_is_better is None:
        higher_is_better = directions.get(target_metric_name, False)
    if higher_is_better is None:
        raise UsageError(f"Say whether a higher {target_metric_name} is better: higher_is_better=.")
    splits = {"train": train, "validation": validation} | ({} if test is None else {"test": test})
    data_sets = {split: as_data_set(data, split) for split, data in splits.items()}
    budget_sec = _number("max_allowed_runtime_sec", max_allowed_runtime_sec, float, math.inf)
    loss_name = loss if isinstance(loss, str) else None
    try:
        task = CustomTask(
            data_sets=data_sets,
            num_train_examples=len(data_sets["train"]),
            num_validation_examples=len(data_sets["validation"]),
            num_test_examples=None if test is None else len(data_sets["test"]),
            loss_name=loss_name,
            loss_type=_LOSS_TYPES[loss_name or "mse"],
            metric_directions=directions,
            target_metric_name=target_metric_name,
            higher_is_better=higher_is_better,
            validation_target_value=_number(
                "validation_target_value", validation_target_value, float
            ),
            max_allowed_runtime_sec=budget_sec,
            eval_period_time_sec=_number(
                "eval_period_time_sec", eval_period_time_sec, float, budget_sec / _EVALS_IN_A_BUDGET
            ),
            step_hint=_number("step_hint", step_hint, int, DEFAULT_STEP_HINT),
            batch_size=(batch_size := _number("batch_size", batch_size, int)),
            eval_batch_size=_number("eval_batch_size", eval_batch_size, int, batch_size),
        )
    except ValueError as error:
        raise UsageError(f"make_workload: {error}.") from None
    return WorkloadDefinition(
        name=name,
        model=model,
        loss=loss,
        metrics=metrics,
        task=task,
        has_step_hint=step_hint is not None,
    )


def framework_of(module: Any) -> str | None:
    """Returns the framework of a module or of a module's class, and None for anything else."""
    classes = (module if isinstance(module, type) else type(module)).__mro__
    packages = (cls.__module__.partition(".")[0] for cls in classes if cls.__name__ == "Module")
    return next(filter(None, map(_FRAMEWORK_OF_PACKAGE.get, packages)), None)


def require_module(module: Any, framework: str | None = None) -> str:
    """Returns the framework of a factory's result, and refuses one that is not `framework`."""
    actual_framework = None if isinstance(module, type) else framework_of(module)
    if actual_framework is None:
        raise UsageError(
            f"model() returned a {type(module).__name__}, but must return a torch.nn.Module or a "
            "Flax module."
        )
    _require_framework(actual_framework, framework or actual_framework)
    return actual_framework


def _require_framework(actual_framework: str, framework: str) -> None:
    if actual_framework != framework:
        raise UsageError(
            f"The workload's model is written for {actual_framework}, but --framework is "
            f"{framework}. Pass --framework={actual_framework}."
        )


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise UsageError(
            f"name={name!r} cannot name a folder of results. Use up to 100 letters, digits, dots, "
            "dashes and underscores, beginning with a letter or a digit."
        )
    if name in (*rules.load().base_workloads, *rules.load().bases):
        raise UsageError(
            f"{name} is one of the benchmark's workloads, so its trials would be scored against "
            "the benchmark's target. Choose another name."
        )


def _check_factory(model: Any) -> None:
    """Refuses a model that holds its weights already. A Flax Linen module holds none."""
    is_instance = framework_of(model) and not isinstance(model, type)
    is_linen = any(cls.__module__.startswith("flax.linen") for cls in type(model).__mro__)
    if (is_instance and not is_linen) or not callable(model):
        raise UsageError(
            f"model is a {type(model).__name__}, but must be a function that builds a new model, "
            "so that each trial starts from weights of its own. Write model=lambda: MyModel(...)."
        )


def _metric_directions(loss: Any, metrics: Mapping[str, Any]) -> dict[str, bool | None]:
    """Checks the loss and the metrics, and returns for each whether higher is better, if known."""
    if not callable(loss) and loss not in list(_LOSS_TYPES):
        raise UsageError(
            f'loss is {loss!r}, but must be "cross_entropy", "mse" or a function (outputs, '
            f"targets).{did_you_mean(str(loss), _LOSS_TYPES)}"
        )
    if isinstance(loss, type):
        raise UsageError(f"loss is a class. Pass an instance, as in loss={loss.__name__}().")
    for name, function in metrics.items():
        if (
            name in ("loss", "num_examples")
            or not str(name).isidentifier()
            or not callable(function)
        ):
            raise UsageError(
                f"metrics[{name!r}] must be a function (outputs, targets), under a name of "
                "letters, digits and underscores other than loss and num_examples."
            )
    names = ["loss", *(["accuracy"] if loss == "cross_entropy" else []), *metrics]
    return {name: rules.load().higher_is_better.get(name) for name in names}


def _number(name: str, value: Any, number_type: type, default: float | None = None) -> Any:
    """Returns an argument as an int or a float, or the default if it is None."""
    if value is None:
        return default
    is_finite = isinstance(value, numbers.Real) and math.isfinite(value)
    if not is_finite or number_type(value) != value:
        expected = "a whole number" if number_type is int else "a finite number"
        raise UsageError(f"make_workload: {name} is {value!r}, but must be {expected}.")
    return number_type(value)
