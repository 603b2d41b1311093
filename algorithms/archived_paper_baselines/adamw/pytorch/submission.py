"""AdamW (Loshchilov and Hutter, 2019), with a warm-up and a cosine decay over the step hint.

m <- b1 m + (1 - b1) g
v <- b2 v + (1 - b2) g^2
p <- p - lr (m / (1 - b1^t) / (sqrt(v / (1 - b2^t)) + eps) + weight_decay p)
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
