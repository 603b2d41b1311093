"""Trains cifar with SGD and heavy-ball momentum (Polyak, 1964), for development.

At each step, each parameter p with gradient g and momentum buffer b is updated as follows:

    b <- momentum b + g + l2 p
    p <- p - lr b

The learning rate lr changes once for each epoch. It warms up over `warmup_epochs`, and follows a
cosine to 0 at `num_epochs`.
"""

import torch

from algoperf import spec
from algoperf.training import common, pytorch

get_batch_size = common.batch_sizes(mnist=128)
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
    epoch = max(1, workload.num_train_examples // get_batch_size("cifar"))
    optimizer = torch.optim.SGD(model_params.parameters(), momentum=h.momentum, weight_decay=h.l2)
    rate = common.cosine_after(h.learning_rate, h.warmup_epochs, h.num_epochs)
    return pytorch.optimizer_state(optimizer, lambda step: rate(step // epoch))
