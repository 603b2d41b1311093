"""Adafactor (Shazeer and Stern, 2018), with momentum and no scaling by the parameters' size.

V estimates the mean of g^2 + 1e-30, with the decay b2 (1 - b2^(t-1)) / (1 - b2^t). For a matrix,
only the means of its rows and columns are kept: V = rows / mean(rows) x columns.

    u = g / sqrt(V), divided by its root mean square if that is above 1
    m <- b1 m + (1 - b1) lr u
    p <- p - m - lr weight_decay p
"""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array, lax, tree

from algoperf import spec
from algoperf.training import common, jax

get_batch_size = common.get_batch_size
data_selection = common.data_selection
update_params = jax.update_params

B2 = 0.99


def _means(g: Array) -> tuple[Array, ...]:
    squares = g**2 + 1e-30
    return (squares,) if g.ndim < 2 else tuple(squares.mean(a, keepdims=True) for a in (-1, -2))


def _normalised(g: Array, means: tuple[Array, ...]) -> Array:
    u = g * lax.rsqrt(means[-1])
    if g.ndim >= 2:
        u *= lax.rsqrt(means[0] / means[0].mean(-2, keepdims=True))
    return u / jnp.maximum(1, jnp.sqrt(jnp.mean(u**2)))


def adafactor(b1: float, weight_decay: float) -> optax.GradientTransformationExtraArgs:
    def init(params: Any) -> Any:
        return optax.tree.zeros_like((jnp.int32(0), params, tree.map(_means, params)))

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        (t, m, means), lr = state, extra["rate"]
        decay = B2 * (1 - B2**t) / (1 - B2 ** (t + 1))
        means = optax.tree.update_moment(tree.map(_means, grads), means, decay, 1)
        u = tree.map(_normalised, grads, means)
        m = tree.map(lambda m, u: b1 * m + (1 - b1) * lr * u, m, u)
        return tree.map(lambda m, p: -m - lr * weight_decay * p, m, params), (t + 1, m, means)

    return optax.GradientTransformationExtraArgs(init, update)


def init_optimizer_state(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    h = hyperparameters
    rule = adafactor(1 - h.one_minus_beta1, h.weight_decay)
    schedule = common.warmup_cosine(h.learning_rate, h.warmup_factor, workload.step_hint)
    return jax.optimizer_state(workload, model_params, h, rule, schedule, applies_rate=True)
