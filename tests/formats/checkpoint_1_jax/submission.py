"""Its bytes are part of the stored trial, which refuses any other."""

import jax
import optax

from algoperf import spec


def get_batch_size(workload_name):
    return 16


def init_optimizer_state(workload, params, *_):
    optimizer = optax.adamw(optax.linear_schedule(0.01, 0.001, 4))
    return optimizer.init(params), optimizer.update


def data_selection(workload, input_queue, *_):
    return next(input_queue)


def update_params(workload, current_param_container, optimizer_state, batch, rng, **_):
    def loss(params):
        logits, _ = workload.model_fn(params, batch, None, spec.ForwardPassMode.TRAIN, rng, True)
        return workload.loss_fn(batch["targets"], logits)["summed"]

    params, (state, update) = current_param_container, optimizer_state
    updates, state = update(jax.grad(loss)(params), state, params)
    return (state, update), optax.apply_updates(params, updates), None
