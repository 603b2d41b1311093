"""The train step of the built-in JAX algorithms, which also serves any optax transformation."""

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

Gradient: TypeAlias = tuple[Any, spec.ModelAuxiliaryState, Any]  # The loss, the state, the grads.


@dataclass(frozen=True)
class Passes:
    """The passes that a step can make over its batch."""

    workload: spec.Workload
    model_state: spec.ModelAuxiliaryState
    loss_options: tuple[float, dict[str, float]]
    batch: spec.Batch
    rng: spec.RandomState

    def backward(self, params: Any) -> Gradient:
        """Of the batch's mean loss. It normalises by the batch's own statistics."""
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
        """The compiler drops the backward pass, whose results are not used."""
        return self.backward(params)[1]

    def _mean_loss(self, params: Any) -> tuple[Any, Any]:
        summed, (count, state) = self._summed_loss(params, self.model_state, self.batch, self.rng)
        return summed / count, state

    def _summed_loss(self, params: Any, state: Any, batch: spec.Batch, rng: Any) -> tuple[Any, Any]:
        smoothing, dropout = self.loss_options
        logits, new_state = self.workload.model_fn(
            params, batch, state, spec.ForwardPassMode.TRAIN, rng, True, **dropout
        )
        losses = self.workload.loss_fn(batch["targets"], logits, batch.get("weights"), smoothing)
        # A state that turned from {} into None would have the step compiled twice.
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
    """The pair (state, step) for the update `params -= schedule(step) * direction(gradient)`.

    If the transformation `applies_rate` itself, which it gets as the keyword `rate`, its result is
    added as it is. `gradient(passes, params, state)` takes the place of `passes.backward(params)`.
    Reads `label_smoothing`, `dropout_rate` and `grad_clip`, each of which is optional.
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

        def value_fn(params: Any, rate: float = 0) -> Any:  # It has to take the other keywords.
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
        # Copied, since a state that shared memory with the parameters could not be donated.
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
    state, step = optimizer_state
    carry = (state, current_param_container, model_state)
    (state, params, model_state), metrics = step(carry, batch, rng, global_step)
    if workload.metrics_logger is not None and global_step % 100 == 0:
        workload.metrics_logger.append_scalar_metrics(metrics, global_step)
    return (state, step), params, model_state


def wrap(
    transformation: optax.GradientTransformation | Callable[..., optax.GradientTransformation],
) -> common.Wrapped:
    """A whole submission around an optax optimizer. Give the result the name `submission`.

        submission = wrap(lambda rate, h: optax.lion(rate, weight_decay=h.weight_decay))

    `rate` is the hyperparameter `learning_rate`, or with a `warmup_factor` a schedule: a warm-up
    to it, and a cosine decay. A transformation that needs no hyperparameters can be given itself.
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
    """A schedule-free optimizer is judged by its average. The parameters wait in the state."""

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
    state, step, *training_params = optimizer_state
    params = training_params[0] if training_params else current_param_container
    return update_params(optimizer_state=(state, step), current_param_container=params, **arguments)


def _rate(workload: spec.Workload, h: spec.Hyperparameters) -> optax.ScalarOrSchedule | None:
    peak, warmup_factor = getattr(h, "learning_rate", None), getattr(h, "warmup_factor", None)
    if peak is None or warmup_factor is None:
        return peak
    warmup = int(warmup_factor * workload.step_hint)
    return optax.warmup_cosine_decay_schedule(0, peak, warmup, max(workload.step_hint, warmup + 1))
