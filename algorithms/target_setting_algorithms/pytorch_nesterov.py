"""Nesterov momentum, as in the runs that set the targets (Dahl et al., 2023).

The rule is that of archived_paper_baselines/nesterov/. Each workload's point is in its folder here.
"""

import torch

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
    optimizer = torch.optim.SGD(
        model_params.parameters(),
        momentum=h.beta1,
        weight_decay=h.weight_decay,
        nesterov=h.beta1 > 0,
    )
    schedule = common.target_setting_schedule(h, workload.step_hint, linear=True)
    return pytorch.optimizer_state(optimizer, schedule)
