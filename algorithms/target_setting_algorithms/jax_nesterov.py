"""Trains with Nesterov momentum, as in the runs that set the targets (Dahl et al., 2023).

At each step, each parameter p with gradient g and momentum buffer b is updated as follows:

    g <- g + weight_decay p
    b <- b1 b + g
    p <- p - lr (g + b1 b)

Here b1 is `beta1`. The learning rate lr warms up for `warmup_steps` and then decays linearly, on a
schedule that spans three quarters of the step hint. The hyperparameters for each workload are in
the folder of its name, in target_setting_algorithms/.
"""

import optax

from algoperf import spec
from algoperf.training import common, jax

get_batch_size = common.batch_sizes(imagenet_vit_glu=512)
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
    direction = optax.chain(
        optax.add_decayed_weights(h.weight_decay), optax.trace(h.beta1, nesterov=True)
    )
    schedule = common.target_setting_schedule(h, workload.step_hint, linear=True)
    return jax.optimizer_state(workload, model_params, h, direction, schedule)
