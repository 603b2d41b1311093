"""NAdamW, as in the runs that set the targets (Dahl et al., 2023).

The rule is that of baselines/. Each workload's point is in its folder here.
"""

from algoperf.algorithms.baselines.external_tuning.pytorch_nadamw_full_budget import NAdamW

from algoperf import spec
from algoperf.training import common, pytorch

get_batch_size = common.get_batch_size
data_selection = common.data_selection
update_params = pytorch.update_params


def init_optimizer_state(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    h = hyperparameters
    optimizer = NAdamW(model_params.parameters(), h.beta1, h.beta2, h.weight_decay)
    optimizer.param_groups[0]["eps"] = getattr(h, "epsilon", 1e-8)
    schedule = common.target_setting_schedule(h, workload.step_hint)
    return pytorch.optimizer_state(optimizer, schedule)
