"""Trains in a plain JAX loop, with no harness, on arrays that are already on the device."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax
from flax import linen as nn

from benchmarks.mnist.probes import report_first_step


def make_loop(batches: Sequence[tuple[Any, Any]]) -> Callable[[], None]:
    """Builds the model, and returns a function that takes one step on each of the batches."""
    model = nn.Sequential([lambda x: x.reshape(16, -1), nn.Dense(128), nn.sigmoid, nn.Dense(10)])
    optimizer = optax.adamw(1e-3)
    params = jax.jit(model.init)(jax.random.PRNGKey(0), batches[0][0])
    carry = params, jax.jit(optimizer.init)(params)

    def loss(params: Any, inputs: Any, targets: Any) -> Any:
        logits = model.apply(params, inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, batch: Any) -> Any:
        updates, state = optimizer.update(jax.grad(loss)(params, *batch), state, params)
        return optax.apply_updates(params, updates), state

    def loop() -> None:
        nonlocal carry
        for batch in batches:
            carry = step(*carry, batch)
        jax.block_until_ready(carry)

    return loop


if __name__ == "__main__":
    make_loop([(np.ones((16, 28, 28, 1), np.float32), np.ones(16, np.int32))])()
    report_first_step()
