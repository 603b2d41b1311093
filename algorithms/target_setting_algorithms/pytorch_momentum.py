"""Trains with heavy-ball momentum, as in the runs that set the targets (Dahl et al., 2023).

At each step, each parameter p with gradient g and momentum buffer b is updated as follows:

    b <- b1 b + g + weight_decay p
    p <- p - lr b

Here b1 is `beta1`. The learning rate lr warms up for `warmup_steps` and then decays linearly, on a
schedule that spans three quarters of the step hint. The hyperparameters for each workload are in
the folder of its name, in target_setting_algorithms/.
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
    optimizer = torch.optim.SGD(
        model_params.parameters(), momentum=h.beta1, weight_decay=h.weight_decay
    )
    schedule = common.target_setting_schedule(h, workload.step_hint, linear=True)
    return pytorch.optimizer_state(optimizer, schedule)
