"""NAdamW in the framework of the run, made hard to resume.

It draws none, one or several batches in a step, takes noise from every global generator, and
changes the parameters before each eval.
"""

import importlib
import random
import sys

import numpy as np

FRAMEWORK = "pytorch" if "--framework=pytorch" in sys.argv else "jax"
baseline = importlib.import_module(
    f"algoperf.algorithms.baselines.external_tuning.{FRAMEWORK}_nadamw_full_budget"
)
framework = importlib.import_module("torch" if FRAMEWORK == "pytorch" else "jax")
get_batch_size = baseline.get_batch_size


def init_optimizer_state(*arguments):
    return {"baseline": baseline.init_optimizer_state(*arguments)}


def data_selection(workload, queue, state, params, model_state, hyperparameters, step, rng):
    for _ in range(random.randrange(0 if step else 1, 4)):
        state["batch"] = next(queue)
    inputs = state["batch"]["inputs"] * np.random.uniform(0.5, 1.5)  # noqa: NPY002
    if FRAMEWORK == "pytorch":
        inputs = framework.nn.functional.dropout(inputs, 0.1)
    return state["batch"] | {"inputs": inputs}


def update_params(optimizer_state, **arguments):
    inner, *rest = baseline.update_params(optimizer_state=optimizer_state["baseline"], **arguments)
    return optimizer_state | {"baseline": inner}, *rest


def prepare_for_eval(optimizer_state, current_param_container, model_state, **_):
    params = current_param_container
    if FRAMEWORK == "pytorch":
        with framework.no_grad():
            next(params.parameters()).mul_(0.99)
    else:
        params = framework.tree.map(lambda p: 0.99 * p, params)
    return optimizer_state, params, model_state
