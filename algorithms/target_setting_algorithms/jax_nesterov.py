"""Nesterov momentum, as in the runs that set the targets (Dahl et al., 2023).

The rule is that of archived_paper_baselines/nesterov/. Each workload's point is in its folder here.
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
        optax.add_decayed_weights(h.weight_decay), optax.trace(h.beta1, nesterov=True)
    )
    schedule = common.target_setting_schedule(h, workload.step_hint, linear=True)
    return jax.optimizer_state(workload, model_params, h, direction, schedule)
