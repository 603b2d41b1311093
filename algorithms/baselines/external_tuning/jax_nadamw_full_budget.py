"""Trains with NAdamW, the benchmark's baseline.

NAdamW is Adam with Nesterov momentum (Dozat, 2016) and decoupled weight decay (Loshchilov and
Hutter, 2019), as Dahl et al. (2023) define it. At step t, counted from 1, each parameter p with
gradient g is updated as follows:

    m <- b1 m + (1 - b1) g
    v <- b2 v + (1 - b2) g^2
    p <- p - lr ((b1 m + (1 - b1) g) / (1 - b1^t) / (sqrt(v / (1 - b2^t)) + eps) + weight_decay p)

Here b1 is 1 - `one_minus_beta1` and b2 is `beta2`. Unlike optax.nadamw, it applies the same bias
correction to both terms of the momentum. The learning rate lr warms up linearly, and then follows a
cosine to 0 at the workload's step hint.
"""

from typing import Any

import jax.numpy as jnp
import optax
from jax import tree

from algoperf import spec
from algoperf.training import common, jax

get_batch_size = common.get_batch_size
data_selection = common.data_selection
update_params = jax.update_params


def scale_by_nadam(b1: float, b2: float, eps: float = 1e-8) -> optax.GradientTransformation:
    """Returns the transformation from gradients to NAdam's direction, without weight decay."""

    def init(params: Any) -> Any:
        return (
            jnp.zeros((), jnp.int32),
            optax.tree.zeros_like(params),
            optax.tree.zeros_like(params),
        )

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        t, m, v = state
        t += 1
        m = tree.map(lambda m, g: b1 * m + (1 - b1) * g, m, grads)
        v = tree.map(lambda v, g: b2 * v + (1 - b2) * g**2, v, grads)

        def direction(m: Any, v: Any, g: Any) -> Any:
            return (b1 * m + (1 - b1) * g) / (1 - b1**t) / (jnp.sqrt(v / (1 - b2**t)) + eps)

        return tree.map(direction, m, v, grads), (t, m, v)

    return optax.GradientTransformation(init, update)


def init_optimizer_state(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    h = hyperparameters
    direction = optax.chain(
        scale_by_nadam(1 - h.one_minus_beta1, h.beta2), optax.add_decayed_weights(h.weight_decay)
    )
    schedule = common.warmup_cosine(h.learning_rate, h.warmup_factor, workload.step_hint)
    return jax.optimizer_state(workload, model_params, h, direction, schedule)
