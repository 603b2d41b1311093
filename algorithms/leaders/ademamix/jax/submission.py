"""Trains with AdEMAMix (Pagliardini et al., 2025): AdamW with a second, slow momentum n.

At step t, counted from 1, each parameter p with gradient g is updated as follows:

    m <- b1 m + (1 - b1) g
    v <- b2 v + (1 - b2) g^2
    n <- b3 n + (1 - b3) g
    p <- p - lr ((m / (1 - b1^t) + alpha n) / (sqrt(v / (1 - b2^t)) + eps) + weight_decay p)

Here b1 is 1 - `one_minus_beta1` and b2 is `beta2`. Over the first `ramp_steps` steps, alpha grows
linearly from 0, and b3 grows from b1 to `beta3` so that the half-life of n grows linearly. The
learning rate lr warms up linearly, and then follows a cosine to 0 at the workload's step hint.

Under self-tuning, the values at the end of this file are used.
"""

import math
from typing import Any

import jax.numpy as jnp
import optax

from algoperf import spec
from algoperf.training import common, jax

get_batch_size = common.get_batch_size
data_selection = common.data_selection


def _init(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    h = hyperparameters
    b1 = 1 - h.one_minus_beta1

    def ramp(step: Any) -> Any:
        return jnp.minimum((step + 1) / h.ramp_steps, 1)

    def b3(step: Any) -> Any:
        first, last = 1 / math.log(b1 or 1e-30), 1 / math.log(h.beta3)
        return jnp.exp(1 / (first + ramp(step) * (last - first)))

    direction = optax.chain(
        optax.contrib.scale_by_ademamix(b1, h.beta2, b3, lambda step: h.alpha * ramp(step)),
        optax.add_decayed_weights(h.weight_decay),
    )
    schedule = common.warmup_cosine(h.learning_rate, h.warmup_factor, workload.step_hint)
    return jax.optimizer_state(workload, model_params, h, direction, schedule)


init_optimizer_state, update_params = common.or_self_tuned(
    _init,
    jax.update_params,
    learning_rate=0.002,
    one_minus_beta1=0.2,
    beta2=0.995,
    beta3=0.9995,
    alpha=8.0,
    ramp_steps=500_000,
    weight_decay=0.1,
    warmup_factor=0.02,
    grad_clip=0.5,
)
