"""The train step of the built-in JAX algorithms."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from algoperf import spec
from algoperf.backends.jax import sharding
from algoperf.training.common import loss_options


def optimizer_state(
    workload: spec.Workload,
    params: spec.ParameterContainer,
    hyperparameters: spec.Hyperparameters,
    direction: optax.GradientTransformation,
    schedule: Callable[[int], float],
) -> spec.OptimizerState:
    """The pair (state, step) for the update `params -= schedule(step) * direction(gradient)`.

    Reads `label_smoothing`, `dropout_rate` and `grad_clip`, each of which is optional.
    """
    label_smoothing, dropout = loss_options(hyperparameters)
    clip = getattr(hyperparameters, "grad_clip", None)

    def mean_loss(params: Any, model_state: Any, batch: spec.Batch, rng: Any) -> tuple[Any, Any]:
        logits, new_state = workload.model_fn(
            params, batch, model_state, spec.ForwardPassMode.TRAIN, rng, True, **dropout
        )
        losses = workload.loss_fn(batch["targets"], logits, batch.get("weights"), label_smoothing)
        # A state that turned from {} into None would have the step compiled twice.
        return losses["summed"] / losses["n_valid_examples"], new_state or model_state

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=sharding())
    def compiled(carry: Any, batch: spec.Batch, rng: Any, rate: float) -> tuple[Any, Any]:
        state, params, model_state = carry
        gradient = jax.value_and_grad(mean_loss, has_aux=True)
        (loss, model_state), grads = gradient(params, model_state, batch, rng)
        norm = optax.tree.norm(grads)
        if clip is not None:
            grads = optax.tree.scale(jnp.minimum(1, clip / (norm + 1e-6)), grads)
        updates, state = direction.update(grads, state, params)
        params = optax.tree.add_scale(params, -rate, updates)
        return (state, params, model_state), {"loss": loss, "grad_norm": norm}

    def step(carry: Any, batch: spec.Batch, rng: Any, global_step: int) -> Any:
        return compiled(carry, batch, rng, float(schedule(global_step)))

    return jax.jit(direction.init, out_shardings=sharding())(params), step


def update_params(
    workload: spec.Workload,
    current_param_container: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    batch: spec.Batch,
    optimizer_state: spec.OptimizerState,
    global_step: int,
    rng: spec.RandomState,
    **_: Any,
) -> spec.UpdateReturn:
    state, step = optimizer_state
    carry = (state, current_param_container, model_state)
    (state, params, model_state), metrics = step(carry, batch, rng, global_step)
    if workload.metrics_logger is not None and global_step % 100 == 0:
        workload.metrics_logger.append_scalar_metrics(metrics, global_step)
    return (state, step), params, model_state
