"""Trains with the optax optimizer that the hyperparameters name, as its own manual says to."""

import jax
import optax

from algoperf import spec
from tests import optimizer_libraries


def get_batch_size(workload_name):
    return 8


def init_optimizer_state(workload, params, model_state, point, rng):
    name = point.name
    rule = optimizer_libraries.build_optax(point.library, name, max_period=point.max_period)
    rule = optax.with_extra_args_support(rule)

    def loss_on(params, batch):
        logits, _ = workload.model_fn(params, batch, None, spec.ForwardPassMode.TRAIN, rng, True)
        return workload.loss_fn(batch["targets"], logits)["per_example"].mean()

    @jax.jit
    def step(weights, inner, batch):
        def loss(params):
            return loss_on(params, batch)

        params = weights.fast if name == "lookahead" else weights
        value, grads = jax.value_and_grad(loss)(params)
        if name == "dpsgd":  # It takes the gradient of each example.
            examples = jax.tree.map(lambda rows: rows[:, None], batch)
            grads = jax.vmap(jax.grad(loss_on), (None, 0))(params, examples)
        extras = {
            "lbfgs": {"value": value, "grad": grads, "value_fn": loss},
            "sam": {},
            "sophia": {"obj_fn": loss},
        }.get(name, {"value": value})
        updates, inner = rule.update(grads, inner, weights, **extras)
        return optax.apply_updates(weights, updates), inner

    weights = optax.LookaheadParams.init_synced(params) if name == "lookahead" else params
    return {"step": step, "weights": weights, "inner": jax.jit(rule.init)(weights)}


def data_selection(workload, input_queue, *_):
    return next(input_queue)


def update_params(hyperparameters, batch, optimizer_state, model_state, **_):
    state = optimizer_state
    state["weights"], state["inner"] = state["step"](state["weights"], state["inner"], batch)
    params = state["weights"].slow if hyperparameters.name == "lookahead" else state["weights"]
    return state, params, model_state


def prepare_for_eval(hyperparameters, current_param_container, optimizer_state, model_state, **_):
    params = current_param_container
    if hyperparameters.name.startswith("schedule_free"):
        params = optax.contrib.schedule_free_eval_params(optimizer_state["inner"], params)
    return optimizer_state, params, model_state
