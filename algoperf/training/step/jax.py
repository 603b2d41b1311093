"""Takes the compiled train step of the JAX algorithms, with any optax transformation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from algoperf import spec
from algoperf.jax_sharding_utils import get_replicate_sharding
from algoperf.training import common, harness
from algoperf.training.passes.jax import Gradient, Passes
from algoperf.training.step import logs


def optimizer_state(
    workload: spec.Workload,
    params: spec.ParameterContainer,
    hyperparameters: spec.Hyperparameters,
    direction: optax.GradientTransformation,
    schedule: Callable[[int], float],
    gradient: Callable[[Passes, Any, Any], Gradient] | None = None,
    *,
    applies_rate: bool = False,
    logged_rate: Callable[[int], Any] | None = None,
) -> spec.OptimizerState:
    """Builds the state for `update_params`: the transformation's state and the compiled step.

    Each step does `params -= schedule(step) * direction(gradient)`.

    Args:
        workload: The problem to train on.
        params: The fresh parameters.
        hyperparameters: The trial's values. The step reads `label_smoothing`, `dropout_rate` and
            `grad_clip`, each of which is optional.
        direction: The transformation from the gradient to the update, without the learning rate.
        schedule: A function from the step to the learning rate.
        gradient: A function `gradient(passes, params, state)` to call in place of
            `passes.backward(params)`.
        applies_rate: Whether `direction` applies the learning rate and the sign itself. It receives
            the rate as the keyword `rate`, and its result is added to the parameters as it is.
        logged_rate: A function from the step to the learning rate that is logged, if `direction`
            has a schedule of its own.
    """
    options = common.loss_options(hyperparameters)
    clip = getattr(hyperparameters, "grad_clip", None)
    direction = optax.with_extra_args_support(direction)

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=get_replicate_sharding())
    def compiled(carry: Any, batch: spec.Batch, rng: Any, rate: float) -> tuple[Any, Any]:
        state, params, model_state = carry
        passes = Passes(workload, model_state, options, batch, rng)
        result = gradient(passes, params, state) if gradient else passes.backward(params)
        loss, model_state, grads = result
        metrics = {"loss": loss, "grad_norm": optax.tree.norm(grads)}
        if harness.options().log_norms:
            metrics |= _norms("grad_norm", grads)
        if clip is not None:
            grads = optax.tree.scale(jnp.minimum(1, clip / (metrics["grad_norm"] + 1e-6)), grads)

        # A line search calls this, and optax passes on the keyword `rate`.
        def value_fn(params: Any, rate: float = 0) -> Any:
            return passes.backward(params)[0]

        for_line_searches = {"value": loss, "grad": grads, "value_fn": value_fn}
        updates, state = direction.update(grads, state, params, rate=rate, **for_line_searches)
        scale = 1 if applies_rate else -rate
        params = optax.tree.add_scale(params, scale, updates)
        if harness.options().log_norms:
            metrics |= {
                name: abs(scale) * norm for name, norm in _norms("update_norm", updates).items()
            }
            metrics |= _norms("param_norm", params)
        return (state, params, model_state), metrics

    def step(carry: Any, batch: spec.Batch, rng: Any, global_step: int) -> Any:
        rate = float(schedule(global_step))
        carry, metrics = compiled(carry, batch, rng, rate)
        metrics["learning_rate"] = (
            functools.partial(logged_rate, global_step) if logged_rate else rate
        )
        return carry, metrics

    def init(params: Any) -> Any:
        # The state is copied, because it could not be donated if it shared the parameters' memory.
        return jax.tree.map(jnp.copy, direction.init(params))

    return jax.jit(init, out_shardings=get_replicate_sharding())(params), step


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
    """Takes one step, and returns (optimizer_state, params, model_state).

    It logs the loss, the gradient's norm and the learning rate, by default every 100 steps.

    Args:
        workload: The problem to train on.
        current_param_container: The parameters. They are donated, so do not use them afterwards.
        model_state: The model's state, which is donated too.
        batch: The step's batch.
        optimizer_state: The result of this module's `optimizer_state`, or of the previous step.
        global_step: The number of steps taken so far.
        rng: The step's random key.
        **_: The harness's other arguments, which are ignored.
    """
    state, step = optimizer_state
    carry = (state, current_param_container, model_state)
    (state, params, model_state), metrics = step(carry, batch, rng, global_step)
    if (logger := workload.metrics_logger) is not None:
        logs.log(logger, metrics, global_step, logs.is_logged(global_step, global_step % 100 == 0))
    return (state, step), params, model_state


def _norms(name: str, tree: Any) -> dict[str, Any]:
    """Returns the norm of a whole tree under `name`, and that of each group of its layers."""
    leaves = jax.tree.leaves_with_path(tree)
    arrays = ((jax.tree_util.keystr(path, simple=True, separator="."), x) for path, x in leaves)
    return {name: optax.tree.norm(tree), **logs.norms(name, arrays, optax.tree.norm)}
