"""Measures the `batch_stats` of a Flax model anew."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from algoperf import spec
from algoperf.training import common
from algoperf.training.passes.jax import Passes


def refreshed(
    workload: spec.Workload,
    params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    h: spec.Hyperparameters,
    batches: list[spec.Batch],
    rng: spec.RandomState,
) -> spec.ModelAuxiliaryState:
    """Returns the model state, with the means over the batches as its running statistics."""
    options = common.loss_options(h)
    for count, batch in enumerate(batches, 1):
        model_state = _add_to_mean(workload, params, model_state, options, batch, rng, count)
    return model_state


@functools.partial(jax.jit, static_argnums=0)
def _add_to_mean(
    workload: spec.Workload,
    params: Any,
    model_state: Any,
    options: Any,
    batch: spec.Batch,
    rng: Any,
    count: int,
) -> Any:
    """Takes the statistics of the `count`-th batch into the mean of those before it.

    A layer's momentum m cannot be set from outside. But a pass turns a running value r into
    m r + (1 - m) s, so passes from r = 0 and r = 1 give the batch's statistic s. The compiler
    merges the two.
    """
    passes = Passes(workload, model_state, options, batch, jax.random.fold_in(rng, count))
    means = model_state["batch_stats"]

    def with_statistics(statistics: Any) -> Any:
        return type(model_state)({**model_state, "batch_stats": statistics})

    def after_pass_from(value: float) -> Any:
        start = with_statistics(optax.tree.full_like(means, value))
        return dataclasses.replace(passes, model_state=start).updated_batch_norm(params)[
            "batch_stats"
        ]

    def new_mean(mean: Any, from_zero: Any, from_one: Any) -> Any:
        weight = 1 - (from_one - from_zero)
        statistic = jnp.where(weight > 0, from_zero / weight, mean)  # A frozen layer has weight 0.
        return (mean * (1 - 1 / count) + statistic / count).astype(mean.dtype)

    return with_statistics(jax.tree.map(new_mean, means, after_pass_from(0), after_pass_from(1)))
