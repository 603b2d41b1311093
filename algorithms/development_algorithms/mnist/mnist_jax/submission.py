"""Trains mnist with plain Adam (Kingma and Ba, 2015) at a constant rate, for development.

At step t, counted from 1, each parameter p with gradient g is updated as follows:

    m <- b1 m + (1 - b1) g
    v <- b2 v + (1 - b2) g^2
    p <- p - learning_rate m / (1 - b1^t) / (sqrt(v / (1 - b2^t)) + epsilon)

Here b1 is 1 - `one_minus_beta_1` and b2 is 0.999.
"""

import optax

from algoperf import spec
from algoperf.training import common, jax

get_batch_size = common.batch_sizes(mnist=1024)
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
    direction = optax.scale_by_adam(1 - h.one_minus_beta_1, 0.999, h.epsilon)
    return jax.optimizer_state(workload, model_params, h, direction, lambda step: h.learning_rate)
