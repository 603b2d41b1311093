"""Trains with sharpness-aware minimisation (Foret et al., 2021) around AdamW.

Each step takes two gradients of the same batch. The second is taken a distance `rho` uphill of the
parameters p:

    g = the gradient at p
    g' = the gradient at p + rho g / |g|, where the norm is over all parameters
    p <- AdamW's update of p with the gradient g'

The second pass leaves the batch statistics alone. The learning rate lr warms up linearly, and then
follows a cosine to 0 at the workload's step hint.
"""

from typing import Any

import optax

from algoperf import spec
from algoperf.training import common, jax

get_batch_size = common.get_batch_size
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

    def sharpened_gradient(passes: jax.Passes, params: Any, state: Any) -> jax.Gradient:
        loss, model_state, grads = passes.backward(params)
        uphill = optax.tree.add_scale(params, h.rho / (optax.tree.norm(grads) + 1e-12), grads)
        return loss, model_state, passes.backward(uphill)[2]

    adamw = optax.chain(
        optax.scale_by_adam(1 - h.one_minus_beta1, h.beta2),
        optax.add_decayed_weights(h.weight_decay),
    )
    schedule = common.warmup_cosine(h.learning_rate, h.warmup_factor, workload.step_hint)
    return jax.optimizer_state(workload, model_params, h, adamw, schedule, sharpened_gradient)
