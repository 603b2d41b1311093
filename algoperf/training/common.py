"""The parts of a submission that are the same in both frameworks."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from algoperf import spec
from algoperf.backends import active
from algoperf.backends.base import BackendOptions
from algoperf.hyperparameters import make_hyperparameters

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


def options() -> BackendOptions:
    """The run's, which has --micro_batches and --log_norms."""
    return backend.options if (backend := active.get_backend()) else BackendOptions()


def get_batch_size(workload_name: str) -> int:
    """For a variant that is not listed, the harness asks again with the name of its base."""
    if workload_name not in BATCH_SIZES:
        raise ValueError(f"No batch size is set for the workload {workload_name!r}.")
    return BATCH_SIZES[workload_name]


def batch_sizes(**own: int) -> Callable[[str], int]:
    """A `get_batch_size` that differs from ours for these workloads."""
    return lambda workload_name: own.get(workload_name) or get_batch_size(workload_name)


def data_selection(
    workload: spec.Workload, input_queue: Iterator[spec.Batch], *_: Any
) -> spec.Batch:
    return next(input_queue)


@dataclass(frozen=True)
class Wrapped:
    """A submission's functions. The harness takes them from a module's variable `submission`."""

    init_optimizer_state: spec.InitOptimizerFn
    update_params: spec.UpdateParamsFn
    prepare_for_eval: spec.PrepareForEvalFn | None = None
    get_batch_size: Callable[[str], int] = get_batch_size
    data_selection: spec.DataSelectionFn = data_selection


def warmup_cosine(peak: float, warmup_factor: float, horizon: int) -> Callable[[int], float]:
    """The rate at a step: a line from 0 up to `peak`, half a cosine down to `horizon`, then 0."""
    return cosine_after(peak, int(warmup_factor * horizon), horizon)


def cosine_after(peak: float, warmup: int, horizon: int) -> Callable[[int], float]:
    """The same, with the warm-up in steps."""
    return _schedule(peak, warmup, horizon - warmup, lambda x: (1 + math.cos(math.pi * x)) / 2)


def warmup_linear(
    peak: float, warmup_factor: float, horizon: int, decay_steps_factor: float, end_factor: float
) -> Callable[[int], float]:
    """The same warm-up, then a line down to `end_factor * peak` over a share of the other steps."""
    return _linear(peak, int(warmup_factor * horizon), horizon, decay_steps_factor, end_factor)


def target_setting_schedule(
    h: spec.Hyperparameters, step_hint: int, *, linear: bool = False
) -> Callable[[int], float]:
    """The runs that set the targets had three quarters of the step hint."""
    peak, warmup, horizon = h.learning_rate, h.warmup_steps, int(0.75 * step_hint)
    if not linear:
        return cosine_after(peak, warmup, horizon)
    getattr(h, "beta2", None)  # Some of the published points carry one, to no effect.
    return _linear(peak, warmup, horizon, h.decay_steps_factor, h.end_factor)


def _linear(
    peak: float, warmup: int, horizon: int, decay_steps_factor: float, end_factor: float
) -> Callable[[int], float]:
    decay = int((horizon - warmup) * decay_steps_factor)
    return _schedule(peak, warmup, decay, lambda x: 1 + (end_factor - 1) * x)


def _schedule(
    peak: float, warmup: int, decay: int, shape: Callable[[float], float]
) -> Callable[[int], float]:
    def rate(step: int) -> float:
        if step < warmup:
            return peak * step / warmup
        return peak * shape(min((step - warmup) / max(decay, 1), 1.0))

    return rate


def loss_options(hyperparameters: spec.Hyperparameters) -> tuple[float, dict[str, float]]:
    """The label smoothing, and keywords for `model_fn`. Without a rate, dropout is the default."""
    rate = getattr(hyperparameters, "dropout_rate", None)
    keywords = {} if rate is None else {"dropout_rate": rate}
    return getattr(hyperparameters, "label_smoothing", 0.0), keywords


def with_hyperparameters(
    init: spec.InitOptimizerFn, update: spec.UpdateParamsFn, **values: Any
) -> tuple[spec.InitOptimizerFn, spec.UpdateParamsFn]:
    """Builds a point into an algorithm's two functions, for the self-tuning ruleset."""
    point = make_hyperparameters(values)
    return _with_point(init, update, lambda searched: point)


def or_self_tuned(
    init: spec.InitOptimizerFn, update: spec.UpdateParamsFn, **values: Any
) -> tuple[spec.InitOptimizerFn, spec.UpdateParamsFn]:
    """The same, but under external tuning the search's point is used. So one file serves both."""
    point = make_hyperparameters(values)
    return _with_point(init, update, lambda searched: point if searched is None else searched)


def _with_point(
    init: spec.InitOptimizerFn, update: spec.UpdateParamsFn, choose: Callable[[Any], Any]
) -> tuple[spec.InitOptimizerFn, spec.UpdateParamsFn]:
    def init_optimizer_state(
        workload: spec.Workload, params: Any, model_state: Any, searched: Any, rng: spec.RandomState
    ) -> spec.OptimizerState:
        return init(workload, params, model_state, choose(searched), rng)

    @functools.wraps(update)  # The harness reads the signature for `train_state`.
    def update_params(**arguments: Any) -> spec.UpdateReturn:
        return update(**arguments | {"hyperparameters": choose(arguments.get("hyperparameters"))})

    return init_optimizer_state, update_params
