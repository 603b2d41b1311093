"""LAMB (You et al., 2020): AdamW's update, scaled to the norm of each tensor.

u = m / (1 - b1^t) / (sqrt(v / (1 - b2^t)) + eps) + weight_decay p, with Adam's m and v
p <- p - lr u |p| / |u|, where that ratio is 1 if either norm is 0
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
