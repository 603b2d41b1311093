"""Trains with AdamW, as in the runs that set the targets (Dahl et al., 2023).

At step t, counted from 1, each parameter p with gradient g is updated as follows:

    m <- b1 m + (1 - b1) g
    v <- b2 v + (1 - b2) g^2
    p <- p - lr (m / (1 - b1^t) / (sqrt(v / (1 - b2^t)) + eps) + weight_decay p)

Here b1 is `beta1` and b2 is `beta2`. The learning rate lr warms up for `warmup_steps` and then
decays along a cosine, on a schedule that spans three quarters of the step hint. The hyperparameters
for each workload are in the folder of its name, in target_setting_algorithms/.
"""

import torch

from algoperf import spec
from algoperf.training import common, pytorch

get_batch_size = common.batch_sizes(imagenet_vit_glu=512)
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
