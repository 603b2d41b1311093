"""NAdamW, as in the runs that set the targets (Dahl et al., 2023).

The rule is that of baselines/. Each workload's point is in its folder here.
"""

import optax
from algoperf.algorithms.baselines.external_tuning.jax_nadamw_full_budget import scale_by_nadam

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
        scale_by_nadam(h.beta1, h.beta2, getattr(h, "epsilon", 1e-8)),
        optax.add_decayed_weights(h.weight_decay),
    )
    schedule = common.target_setting_schedule(h, workload.step_hint)
    return jax.optimizer_state(workload, model_params, h, direction, schedule)
