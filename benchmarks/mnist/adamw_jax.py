"""Does the same work as bare_jax.py, but as a submission to the harness."""

import functools
from typing import Any

import jax
import optax

from algoperf import spec
from algoperf.jax_sharding_utils import replicate
from algoperf.training.common import data_selection, get_batch_size  # noqa: F401

OPTIMIZER = optax.adamw(1e-3)
wait = jax.block_until_ready


def init_optimizer_state(workload: spec.Workload, params: Any, *_: Any) -> Any:
    return replicate(jax.jit(OPTIMIZER.init)(params))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def _step(workload: spec.Workload, state: Any, params: Any, batch: Any, rng: Any) -> Any:
    def loss(params: Any) -> Any:
        logits, _ = workload.model_fn(params, batch, None, spec.ForwardPassMode.TRAIN, rng, True)
        losses = workload.loss_fn(batch["targets"], logits, batch.get("weights"))
        return losses["summed"] / losses["n_valid_examples"]

    updates, state = OPTIMIZER.update(jax.grad(loss)(params), state, params)
    return state, optax.apply_updates(params, updates), None


def update_params(**arguments: Any) -> spec.UpdateReturn:
    names = ("workload", "optimizer_state", "current_param_container", "batch", "rng")
    return _step(*(arguments[name] for name in names))
