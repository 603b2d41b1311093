"""The parts of a submission that are the same in both frameworks."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from algoperf import spec
from algoperf.hyperparameters import make_hyperparameters

BATCH_SIZES = {
    "mnist": 16,
    "cifar": 128,
    "imagenet_resnet": 1024,
    "imagenet_resnet_silu": 512,
    "imagenet_resnet_gelu": 512,
    "imagenet_vit": 1024,
}


def get_batch_size(workload_name: str) -> int:
    """For a variant that is not listed, the harness asks again with the name of its base."""
    if workload_name not in BATCH_SIZES:
        raise ValueError(f"No batch size is set for the workload {workload_name!r}.")
    return BATCH_SIZES[workload_name]


def data_selection(
    workload: spec.Workload, input_queue: Iterator[spec.Batch], *_: Any
) -> spec.Batch:
    return next(input_queue)


def warmup_cosine(peak: float, warmup_factor: float, horizon: int) -> Callable[[int], float]:
    """The rate at a step: a line from 0 up to `peak`, half a cosine down to `horizon`, then 0."""
    warmup = int(warmup_factor * horizon)
    return _schedule(peak, warmup, horizon - warmup, lambda x: (1 + math.cos(math.pi * x)) / 2)


def warmup_linear(
    peak: float, warmup_factor: float, horizon: int, decay_steps_factor: float, end_factor: float
) -> Callable[[int], float]:
    """The same warm-up, then a line down to `end_factor * peak` over a share of the other steps."""
    warmup = int(warmup_factor * horizon)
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

    def init_optimizer_state(
        workload: spec.Workload, params: Any, model_state: Any, _: None, rng: spec.RandomState
    ) -> spec.OptimizerState:
        return init(workload, params, model_state, point, rng)

    @functools.wraps(update)  # The harness reads the signature for `train_state`.
    def update_params(**arguments: Any) -> spec.UpdateReturn:
        return update(**arguments | {"hyperparameters": point})

    return init_optimizer_state, update_params
