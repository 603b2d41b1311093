"""Heavy-ball SGD (Polyak, 1964) for cifar, with L2 on everything and a rate for each epoch."""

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
