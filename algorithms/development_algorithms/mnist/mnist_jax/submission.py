"""Plain Adam (Kingma and Ba, 2015) at a constant rate, to try things out on mnist."""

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
