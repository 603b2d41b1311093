"""Provides the train step of the built-in JAX algorithms, which fits any optax transformation.

`wrap` makes a whole submission from a transformation. For more control, return
`optimizer_state(...)` from your `init_optimizer_state`, and use this module's `update_params`.

This example takes one step of SGD on the loss p^2, with a stand-in for the workload:

>>> from types import SimpleNamespace
>>> import jax, jax.numpy as jnp, optax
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

from algoperf.training.passes.jax import Gradient, Passes
from algoperf.training.step.jax import optimizer_state, update_params
from algoperf.training.wrapping.jax import wrap

__all__ = ["Gradient", "Passes", "optimizer_state", "update_params", "wrap"]
