"""Trains with Adafactor (Shazeer and Stern, 2018), which factors Adam's second moment.

This version has momentum, and does not scale updates by the size of the parameters. At step t,
counted from 1, each parameter p with gradient g is updated as follows:

    V = a running average of g^2 + 1e-30, with the decay b2 (1 - b2^(t-1)) / (1 - b2^t)
    u = g / sqrt(V), divided by its root mean square if that is above 1
    m <- b1 m + (1 - b1) lr u
    p <- p - m - lr weight_decay p

For a matrix, only the averages over its rows and columns are stored, and V is the outer product of
rows / mean(rows) and columns. Here b1 is 1 - `one_minus_beta1` and b2 is 0.99. The learning rate lr
warms up linearly, and then follows a cosine to 0 at the workload's step hint.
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
    """Returns the means of g^2 over the last two axes, or g^2 itself for a vector."""
    squares = g**2 + 1e-30
    return (squares,) if g.ndim < 2 else tuple(squares.mean(a, keepdims=True) for a in (-1, -2))


def _normalised(g: Array, means: tuple[Array, ...]) -> Array:
    """Returns u: the gradient divided by sqrt(V), with its root mean square clipped to 1."""
    u = g * lax.rsqrt(means[-1])
    if g.ndim >= 2:
        u *= lax.rsqrt(means[0] / means[0].mean(-2, keepdims=True))
    return u / jnp.maximum(1, jnp.sqrt(jnp.mean(u**2)))


def adafactor(b1: float, weight_decay: float) -> optax.GradientTransformationExtraArgs:
    """Returns the whole update rule, which receives the learning rate as the keyword `rate`."""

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
