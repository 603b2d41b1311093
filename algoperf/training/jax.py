"""Provides the train step of the built-in JAX algorithms, which fits any optax transformation.

`wrap` makes a whole submission from a transformation. For more control, return
`optimizer_state(...)` from your `init_optimizer_state`, and use this module's `update_params`.

This example takes one step of SGD on the loss p^2, with a stand-in for the workload:

>>> from types import SimpleNamespace
>>> workload = SimpleNamespace(
...     model_fn=lambda params, *_: (params, None),
...     loss_fn=lambda _, logits, *__: {"summed": logits**2, "n_valid_examples": 1},
...     metrics_logger=None,
... )
>>> params, batch, key = jnp.float32(1), {"targets": None}, jax.random.key(0)
>>> state = optimizer_state(workload, params, None, optax.identity(), lambda step: 0.25)
>>> state, params, _ = update_params(workload, params, None, batch, state, 0, key)
>>> float(params)
0.5
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from algoperf import spec
from algoperf.backends.jax import sharding
from algoperf.data.pipeline.batches import micro_batches
from algoperf.training import common

__all__ = ["Gradient", "Passes", "optimizer_state", "update_params", "wrap"]

# This is the result of a backward pass: (mean loss, new model state, gradients).
Gradient: TypeAlias = tuple[Any, spec.ModelAuxiliaryState, Any]


@dataclass(frozen=True)
class Passes:
    """Runs forward and backward passes over one step's batch, at any parameters.

    An algorithm that needs more than one gradient, such as SAM, gets this object in its `gradient`
    function. See `optimizer_state`.

    Args:
        workload: The problem to train on.
        model_state: The model's state at the start of the step.
        loss_options: The label smoothing, and the keywords for `model_fn`.
        batch: The step's batch.
        rng: The step's random key. Every pass uses the same one.
    """

    workload: spec.Workload
    model_state: spec.ModelAuxiliaryState
    loss_options: tuple[float, dict[str, float]]
    batch: spec.Batch
    rng: spec.RandomState

    def backward(self, params: Any) -> Gradient:
        """Returns the batch's mean loss, the new model state, and the gradient of that loss.

        Batch norm uses the batch's own statistics, or each micro-batch's under --micro_batches.

        Args:
            params: The parameters at which to take the gradient.
        """
        if (parts := common.options().micro_batches) == 1:
            gradient = jax.value_and_grad(self._mean_loss, has_aux=True)
            (loss, model_state), grads = gradient(params)
            return loss, model_state, grads

        def accumulate(carry: Any, part: Any) -> tuple[Any, None]:
            model_state, totals = carry
            gradient = jax.value_and_grad(self._summed_loss, has_aux=True)
            (summed, (count, model_state)), grads = gradient(params, model_state, *part)
            return (model_state, optax.tree.add(totals, (summed, count, grads))), None

        start = self.model_state, (jnp.zeros(()), jnp.zeros(()), optax.tree.zeros_like(params))
        inputs = micro_batches(self.batch, parts, jax.tree.map), jax.random.split(self.rng, parts)
        (model_state, (summed, count, grads)), _ = jax.lax.scan(accumulate, start, inputs)
        return summed / count, model_state, optax.tree.scale(1 / count, grads)

    def updated_batch_norm(self, params: Any) -> spec.ModelAuxiliaryState:
        """Returns the model state after a forward pass. The compiler drops the backward pass.

        Args:
            params: The parameters at which to take the batch statistics.
        """
        return self.backward(params)[1]

    def _mean_loss(self, params: Any) -> tuple[Any, Any]:
        summed, (count, state) = self._summed_loss(params, self.model_state, self.batch, self.rng)
        return summed / count, state

    def _summed_loss(self, params: Any, state: Any, batch: spec.Batch, rng: Any) -> tuple[Any, Any]:
        """Returns the summed loss, and the pair (number of valid examples, new model state)."""
        smoothing, dropout = self.loss_options
        logits, new_state = self.workload.model_fn(
            params, batch, state, spec.ForwardPassMode.TRAIN, rng, True, **dropout
        )
        losses = self.workload.loss_fn(batch["targets"], logits, batch.get("weights"), smoothing)
        # If the state turned from {} into None, the step would be compiled twice.
        return losses["summed"], (losses["n_valid_examples"], new_state or state)


def optimizer_state(
    workload: spec.Workload,
    params: spec.ParameterContainer,
    hyperparameters: spec.Hyperparameters,
    direction: optax.GradientTransformation,
    schedule: Callable[[int], float],
    gradient: Callable[[Passes, Any, Any], Gradient] | None = None,
    *,
    applies_rate: bool = False,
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
    """
    options = common.loss_options(hyperparameters)
    clip = getattr(hyperparameters, "grad_clip", None)
    direction = optax.with_extra_args_support(direction)

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=sharding())
    def compiled(carry: Any, batch: spec.Batch, rng: Any, rate: float) -> tuple[Any, Any]:
        state, params, model_state = carry
        passes = Passes(workload, model_state, options, batch, rng)
        result = gradient(passes, params, state) if gradient else passes.backward(params)
        loss, model_state, grads = result
        metrics = {"loss": loss, "grad_norm": optax.tree.norm(grads)}
        if clip is not None:
            grads = optax.tree.scale(jnp.minimum(1, clip / (metrics["grad_norm"] + 1e-6)), grads)

        # A line search calls this, and optax passes on the keyword `rate`.
        def value_fn(params: Any, rate: float = 0) -> Any:
            return passes.backward(params)[0]

        for_line_searches = {"value": loss, "grad": grads, "value_fn": value_fn}
        updates, state = direction.update(grads, state, params, rate=rate, **for_line_searches)
        scale = 1 if applies_rate else -rate
        params = optax.tree.add_scale(params, scale, updates)
        if common.options().log_norms:
            metrics["update_norm"] = abs(scale) * optax.tree.norm(updates)
            metrics["param_norm"] = optax.tree.norm(params)
        return (state, params, model_state), metrics

    def step(carry: Any, batch: spec.Batch, rng: Any, global_step: int) -> Any:
        return compiled(carry, batch, rng, float(schedule(global_step)))

    def init(params: Any) -> Any:
        # The state is copied, because it could not be donated if it shared the parameters' memory.
        return jax.tree.map(jnp.copy, direction.init(params))

    return jax.jit(init, out_shardings=sharding())(params), step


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

    It logs the loss and the gradient's norm every 100 steps.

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
    if workload.metrics_logger is not None and global_step % 100 == 0:
        workload.metrics_logger.append_scalar_metrics(metrics, global_step)
    return (state, step), params, model_state


def wrap(
    transformation: optax.GradientTransformation | Callable[..., optax.GradientTransformation],
) -> common.Wrapped:
    """Builds a whole submission around an optax optimizer. Name the result `submission`.

    Args:
        transformation: A function `(rate, hyperparameters)` that returns the optimizer, or the
            optimizer itself if it needs no hyperparameters. `rate` is the hyperparameter
            `learning_rate`. If there is also a `warmup_factor`, `rate` is a schedule: a warm-up to
            that rate, and a cosine decay over the step hint.

    >>> submission = wrap(lambda rate, h: optax.lion(rate, weight_decay=h.weight_decay))
    >>> submission.get_batch_size("ogbg")
    512
    """

    def init_optimizer_state(
        workload: spec.Workload, params: Any, model_state: Any, h: spec.Hyperparameters, rng: Any
    ) -> spec.OptimizerState:
        rule = transformation(_rate(workload, h), h) if callable(transformation) else transformation
        return optimizer_state(workload, params, h, rule, lambda step: 0, applies_rate=True)

    return common.Wrapped(init_optimizer_state, _update_after_eval, _prepare_for_eval)


def _prepare_for_eval(
    optimizer_state: Any, current_param_container: Any, model_state: Any, **_: Any
) -> spec.UpdateReturn:
    """Swaps in a schedule-free optimizer's average for the eval.

    The training parameters are kept at the end of the optimizer state until the next step.
    """

    def is_schedule_free(node: Any) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState)

    nodes = jax.tree.leaves(optimizer_state[0], is_leaf=is_schedule_free)
    if not (states := list(filter(is_schedule_free, nodes))):
        return optimizer_state, current_param_container, model_state
    average = optax.contrib.schedule_free_eval_params(states[0], current_param_container)
    return (*optimizer_state, current_param_container), average, model_state


def _update_after_eval(
    optimizer_state: Any, current_param_container: Any, **arguments: Any
) -> spec.UpdateReturn:
    """Takes a step, from the training parameters if `_prepare_for_eval` has put them aside."""
    state, step, *training_params = optimizer_state
    params = training_params[0] if training_params else current_param_container
    return update_params(optimizer_state=(state, step), current_param_container=params, **arguments)


def _rate(workload: spec.Workload, h: spec.Hyperparameters) -> optax.ScalarOrSchedule | None:
    """Returns the learning rate for `wrap`: a schedule, a constant, or None if there is none."""
    peak, warmup_factor = getattr(h, "learning_rate", None), getattr(h, "warmup_factor", None)
    if peak is None or warmup_factor is None:
        return peak
    warmup = int(warmup_factor * workload.step_hint)
    return optax.warmup_cosine_decay_schedule(0, peak, warmup, max(workload.step_hint, warmup + 1))
