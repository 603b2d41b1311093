"""Trains with SGD and heavy-ball momentum (Polyak, 1964).

At each step, each parameter p with gradient g and momentum buffer b is updated as follows:

    b <- b1 b + g + weight_decay p
    p <- p - lr b

Here b1 is 1 - `one_minus_beta1`. The learning rate lr warms up linearly, and then decays linearly
to `end_factor` times its peak.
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
        model_params.parameters(), momentum=1 - h.one_minus_beta1, weight_decay=h.weight_decay
    )
    schedule = common.warmup_linear(
        h.learning_rate, h.warmup_factor, workload.step_hint, h.decay_steps_factor, h.end_factor
    )
    return pytorch.optimizer_state(optimizer, schedule)
