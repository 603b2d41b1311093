"""Trains mnist with plain Adam (Kingma and Ba, 2015) at a constant rate, for development.

At step t, counted from 1, each parameter p with gradient g is updated as follows:

    m <- b1 m + (1 - b1) g
    v <- b2 v + (1 - b2) g^2
    p <- p - learning_rate m / (1 - b1^t) / (sqrt(v / (1 - b2^t)) + epsilon)

Here b1 is 1 - `one_minus_beta_1` and b2 is 0.999.
"""

import torch

from algoperf import spec
from algoperf.training import common, pytorch

get_batch_size = common.batch_sizes(mnist=1024)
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
    betas = 1.0 - h.one_minus_beta_1, 0.999
    optimizer = torch.optim.Adam(model_params.parameters(), h.learning_rate, betas, h.epsilon)
    return pytorch.optimizer_state(optimizer, schedule=None)
