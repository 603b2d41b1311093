"""Trains cifar with SGD and Nesterov momentum (Sutskever et al., 2013), for development.

At each step, each parameter p with gradient g and momentum buffer b is updated as follows:

    g <- g + l2 p, for matrices and kernels only
    b <- momentum b + g
    p <- p - lr (g + momentum b)

The learning rate lr warms up over `warmup_epochs`, and follows a cosine to 0 at `num_epochs`.
"""

import optax
from jax import tree

from algoperf import spec
from algoperf.training import common, jax

get_batch_size = common.batch_sizes(mnist=128)
data_selection = common.data_selection
update_params = jax.update_params


def init_optimizer_state(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    h = hyperparameters
    epoch = max(1, workload.num_train_examples // get_batch_size("cifar"))
    direction = optax.chain(
        optax.add_decayed_weights(h.l2, tree.map(lambda p: p.ndim > 1, model_params)),
        optax.trace(h.momentum, nesterov=True),
    )
    schedule = common.cosine_after(h.learning_rate, h.warmup_epochs * epoch, h.num_epochs * epoch)
    return jax.optimizer_state(workload, model_params, h, direction, schedule)
