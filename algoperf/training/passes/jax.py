"""Runs JAX's forward and backward passes over the batch of one step."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from algoperf import spec
from algoperf.training import harness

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

        Batch norm uses the batch's own statistics. Under --micro_batches, it uses each part's.

        Args:
            params: The parameters at which to take the gradient.
        """
        if (parts := harness.options().micro_batches) == 1:
            gradient = jax.value_and_grad(self._mean_loss, has_aux=True)
            (loss, model_state), grads = gradient(params)
            return loss, model_state, grads

        def accumulate(carry: Any, part: Any) -> tuple[Any, None]:
            model_state, totals = carry
            gradient = jax.value_and_grad(self._summed_loss, has_aux=True)
            (summed, (count, model_state)), grads = gradient(params, model_state, *part)
            return (model_state, optax.tree.add(totals, (summed, count, grads))), None

        start = self.model_state, (jnp.zeros(()), jnp.zeros(()), optax.tree.zeros_like(params))
        batches = harness.micro_batches(self.batch, parts, jax.tree.map)
        inputs = batches, jax.random.split(self.rng, parts)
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
