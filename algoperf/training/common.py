"""Provides the parts of a submission that are the same in both frameworks.

These are batch sizes, learning-rate schedules, and ways to build hyperparameters into a self-tuning
submission. A schedule is a function from the step, counted from 0, to the learning rate.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from algoperf import spec
from algoperf.training.harness import make_hyperparameters

__all__ = [
    "batch_sizes",
    "cosine_after",
    "data_selection",
    "get_batch_size",
    "or_self_tuned",
    "target_setting_schedule",
    "warmup_cosine",
    "warmup_linear",
    "with_hyperparameters",
]

BATCH_SIZES = {
    "mnist": 16,
    "fashion_mnist_resnet": 64,
    "fashion_mnist_vit": 64,
    "cifar": 128,
    "imagenet_resnet": 1024,
    "imagenet_resnet_silu": 512,
    "imagenet_resnet_gelu": 512,
    "imagenet_vit": 1024,
    "criteo1tb": 262_144,
    "fastmri": 32,
    "librispeech_conformer": 256,
    "librispeech_deepspeech": 256,
    "ogbg": 512,
    "wmt": 128,
    "finewebedu_lm": 64,
}


def get_batch_size(workload_name: str) -> int:
    """Returns the baseline's global batch size for a workload.

    Args:
        workload_name: The workload's name.

    Raises:
        ValueError: If it is not listed. For a variant, the harness then asks again with the name of
            the base workload.

    >>> get_batch_size("imagenet_vit")
    1024
    """
    if workload_name not in BATCH_SIZES:
        raise ValueError(f"No batch size is set for the workload {workload_name!r}.")
    return BATCH_SIZES[workload_name]


def batch_sizes(**own: int) -> Callable[[str], int]:
    """Returns a `get_batch_size` function that differs from the baseline's on some workloads.

    Args:
        **own: Your batch sizes, by workload name.

    >>> my_batch_size = batch_sizes(fastmri=16)
    >>> my_batch_size("fastmri"), my_batch_size("ogbg")
    (16, 512)
    """
    # Messages about a batch size name the function, so it must not be called <lambda>.
    return functools.wraps(get_batch_size)(
        lambda workload_name: own.get(workload_name) or get_batch_size(workload_name)
    )


def data_selection(
    workload: spec.Workload, input_queue: Iterator[spec.Batch], *_: Any
) -> spec.Batch:
    """Returns the next batch of the queue, unchanged.

    Args:
        workload: This is ignored, as are the arguments after `input_queue`.
        input_queue: The iterator of training batches.
    """
    return next(input_queue)


@dataclass(frozen=True)
class Wrapped:
    """Holds the functions of a submission that `wrap` has built."""

    init_optimizer_state: spec.InitOptimizerFn
    update_params: spec.UpdateParamsFn
    prepare_for_eval: spec.PrepareForEvalFn | None = None
    get_batch_size: Callable[[str], int] = get_batch_size
    data_selection: spec.DataSelectionFn = data_selection


def warmup_cosine(peak: float, warmup_factor: float, horizon: int) -> Callable[[int], float]:
    """Returns a schedule that rises linearly from 0, and then falls along half a cosine to 0.

    Args:
        peak: The learning rate at the end of the warm-up.
        warmup_factor: The length of the warm-up, as a fraction of `horizon`.
        horizon: The step at which the rate reaches 0. It stays there afterwards.

    >>> schedule = warmup_cosine(1.0, 0.1, 100)
    >>> [round(schedule(step), 2) for step in (0, 5, 10, 55, 100)]
    [0.0, 0.5, 1.0, 0.5, 0.0]
    """
    return cosine_after(peak, int(warmup_factor * horizon), horizon)


def cosine_after(peak: float, warmup: int, horizon: int) -> Callable[[int], float]:
    """Returns the schedule of `warmup_cosine`, with the warm-up given in steps.

    Args:
        peak: The learning rate at the end of the warm-up.
        warmup: The number of warm-up steps.
        horizon: The step at which the rate reaches 0.

    >>> cosine_after(1.0, 10, 100)(5)
    0.5
    """
    return _schedule(peak, warmup, horizon - warmup, lambda x: (1 + math.cos(math.pi * x)) / 2)


def warmup_linear(
    peak: float, warmup_factor: float, horizon: int, decay_steps_factor: float, end_factor: float
) -> Callable[[int], float]:
    """Returns a schedule that rises linearly from 0, falls linearly, and then stays constant.

    Args:
        peak: The learning rate at the end of the warm-up.
        warmup_factor: The length of the warm-up, as a fraction of `horizon`.
        horizon: The number of steps that the schedule is planned for.
        decay_steps_factor: The length of the decay, as a fraction of the steps after the warm-up.
        end_factor: The final rate, as a fraction of `peak`.

    >>> schedule = warmup_linear(1.0, 0.2, 100, 0.5, 0.25)
    >>> [schedule(step) for step in (10, 20, 60, 100)]
    [0.5, 1.0, 0.25, 0.25]
    """
    return _linear(peak, int(warmup_factor * horizon), horizon, decay_steps_factor, end_factor)


def target_setting_schedule(
    h: spec.Hyperparameters, step_hint: int, *, linear: bool = False
) -> Callable[[int], float]:
    """Returns the schedule of the runs that set the targets, which spans 3/4 of the step hint.

    Args:
        h: Hyperparameters with `learning_rate` and `warmup_steps`. A linear decay also needs
            `decay_steps_factor` and `end_factor`, as in `warmup_linear`.
        step_hint: The workload's step hint.
        linear: Whether the decay is linear. Otherwise it is half a cosine.

    >>> from types import SimpleNamespace
    >>> schedule = target_setting_schedule(SimpleNamespace(learning_rate=1.0, warmup_steps=10), 100)
    >>> schedule(10), schedule(75)
    (1.0, 0.0)
    """
    peak, warmup, horizon = h.learning_rate, h.warmup_steps, int(0.75 * step_hint)
    if not linear:
        return cosine_after(peak, warmup, horizon)
    # Some published points have a beta2 that has no effect. Reading it here keeps it from being
    # reported as unread.
    getattr(h, "beta2", None)
    return _linear(peak, warmup, horizon, h.decay_steps_factor, h.end_factor)


def _linear(
    peak: float, warmup: int, horizon: int, decay_steps_factor: float, end_factor: float
) -> Callable[[int], float]:
    decay = int((horizon - warmup) * decay_steps_factor)
    return _schedule(peak, warmup, decay, lambda x: 1 + (end_factor - 1) * x)


def _schedule(
    peak: float, warmup: int, decay: int, shape: Callable[[float], float]
) -> Callable[[int], float]:
    """Returns a linear warm-up, followed by `peak * shape(x)` as x goes from 0 to 1."""

    def rate(step: int) -> float:
        if step < warmup:
            return peak * step / warmup
        return peak * shape(min((step - warmup) / max(decay, 1), 1.0))

    return rate


def loss_options(hyperparameters: spec.Hyperparameters) -> tuple[float, dict[str, float]]:
    """Returns the label smoothing, and the keywords that pass the dropout rate to `model_fn`.

    If the hyperparameters have no `dropout_rate`, the model keeps its default.
    """
    rate = getattr(hyperparameters, "dropout_rate", None)
    keywords = {} if rate is None else {"dropout_rate": rate}
    return getattr(hyperparameters, "label_smoothing", 0.0), keywords


def with_hyperparameters(
    init: spec.InitOptimizerFn, update: spec.UpdateParamsFn, **values: Any
) -> tuple[spec.InitOptimizerFn, spec.UpdateParamsFn]:
    """Builds fixed hyperparameters into an algorithm, for the self-tuning ruleset.

    Args:
        init: The algorithm's `init_optimizer_state`.
        update: The algorithm's `update_params`.
        **values: The hyperparameters, which both functions then always receive.

    Returns:
        The new `init_optimizer_state` and `update_params`.

    >>> def init(workload, params, model_state, hyperparameters, rng):
    ...     return hyperparameters.learning_rate
    >>> init_optimizer_state, _ = with_hyperparameters(init, spec.update_params, learning_rate=0.1)
    >>> init_optimizer_state(None, None, None, None, None)
    0.1
    """
    point = make_hyperparameters(values)
    return _with_point(init, update, lambda searched: point)


def or_self_tuned(
    init: spec.InitOptimizerFn, update: spec.UpdateParamsFn, **values: Any
) -> tuple[spec.InitOptimizerFn, spec.UpdateParamsFn]:
    """Builds default hyperparameters into an algorithm, so that one file serves both rulesets.

    Under external tuning the search's point is used, and under self-tuning these values.

    Args:
        init: The algorithm's `init_optimizer_state`.
        update: The algorithm's `update_params`.
        **values: The hyperparameters for self-tuning.

    Returns:
        The new `init_optimizer_state` and `update_params`.

    >>> def init(workload, params, model_state, hyperparameters, rng):
    ...     return hyperparameters.learning_rate
    >>> init_optimizer_state, _ = or_self_tuned(init, spec.update_params, learning_rate=0.1)
    >>> searched = make_hyperparameters({"learning_rate": 0.5})
    >>> [init_optimizer_state(None, None, None, point, None) for point in (None, searched)]
    [0.1, 0.5]
    """
    point = make_hyperparameters(values)
    return _with_point(init, update, lambda searched: point if searched is None else searched)


def _with_point(
    init: spec.InitOptimizerFn, update: spec.UpdateParamsFn, choose: Callable[[Any], Any]
) -> tuple[spec.InitOptimizerFn, spec.UpdateParamsFn]:
    """Wraps both functions so that they receive `choose(hyperparameters)`."""

    def init_optimizer_state(
        workload: spec.Workload, params: Any, model_state: Any, searched: Any, rng: spec.RandomState
    ) -> spec.OptimizerState:
        return init(workload, params, model_state, choose(searched), rng)

    # The harness reads the signature to see whether to pass `train_state`.
    @functools.wraps(update)
    def update_params(**arguments: Any) -> spec.UpdateReturn:
        return update(**arguments | {"hyperparameters": choose(arguments.get("hyperparameters"))})

    return init_optimizer_state, update_params
