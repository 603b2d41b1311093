"""Trains with AdamW (Loshchilov and Hutter, 2019): Adam with decoupled weight decay.

At step t, counted from 1, each parameter p with gradient g is updated as follows:

    m <- b1 m + (1 - b1) g
    v <- b2 v + (1 - b2) g^2
    p <- p - lr (m / (1 - b1^t) / (sqrt(v / (1 - b2^t)) + eps) + weight_decay p)

Here b1 is 1 - `one_minus_beta1` and b2 is `beta2`. The learning rate lr warms up linearly, and then
follows a cosine to 0 at the workload's step hint.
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
        betas=(1.0 - h.one_minus_beta1, float(h.beta2)),
        weight_decay=h.weight_decay,
        fused=True,
    )
    schedule = common.warmup_cosine(h.learning_rate, h.warmup_factor, workload.step_hint)
    return pytorch.optimizer_state(optimizer, schedule)
