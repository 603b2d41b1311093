"""AdamW, as in the runs that set the targets (Dahl et al., 2023).

The rule is that of archived_paper_baselines/adamw/. Each workload's point is in its folder here.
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
    optimizer = torch.optim.AdamW(
        model_params.parameters(),
        betas=(float(h.beta1), float(h.beta2)),
        eps=getattr(h, "epsilon", 1e-8),
        weight_decay=h.weight_decay,
        fused=True,
    )
    schedule = common.target_setting_schedule(h, workload.step_hint)
    return pytorch.optimizer_state(optimizer, schedule)
