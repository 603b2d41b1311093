"""Trains with LAMB (You et al., 2020), which scales AdamW's update to the norm of each tensor.

At step t, counted from 1, each parameter p with gradient g is updated as follows:

    m <- b1 m + (1 - b1) g
    v <- b2 v + (1 - b2) g^2
    u = m / (1 - b1^t) / (sqrt(v / (1 - b2^t)) + eps) + weight_decay p
    p <- p - lr u |p| / |u|

The ratio |p| / |u| is taken as 1 if either norm is 0. Here b1 is 1 - `one_minus_beta1` and b2 is
`beta2`. The learning rate lr warms up linearly, and then follows a cosine to 0 at the workload's
step hint.
"""

import optax

from algoperf import spec
from algoperf.training import common, jax

get_batch_size = common.get_batch_size
data_selection = common.data_selection
update_params = jax.update_params


def init_optimizer_state(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    h = hyperparameters
    direction = optax.chain(
        optax.scale_by_adam(1 - h.one_minus_beta1, h.beta2),
        optax.add_decayed_weights(h.weight_decay),
        optax.scale_by_trust_ratio(),
    )
    schedule = common.warmup_cosine(h.learning_rate, h.warmup_factor, workload.step_hint)
    return jax.optimizer_state(workload, model_params, h, direction, schedule)
