"""Trains with Schedule-Free AdamW (Defazio et al., 2024), which averages instead of decaying.

The optimizer state holds the iterate z. The model holds x, a weighted average of the iterates, and
x is what gets evaluated. Step t, counted from 1, does the following:

    g = the gradient at y = b1 x + (1 - b1) z
    v <- b2 v + (1 - b2) g^2
    z <- z - lr sqrt(1 - b2^t) (g / (sqrt(v) + eps) + weight_decay y)
    x <- x + (z - x) w / (the sum of all w so far), with w = lr^2

Here b1 is 1 - `one_minus_beta1` and b2 is `beta2`. The learning rate lr warms up and then stays
constant. Batch norm's statistics are updated at x, on every third step.

The hyperparameter `version` = 1 selects the earlier form. It decays x instead of y, uses w = t^0.75
lr^2, keeps v in bfloat16, and takes the batch statistics at y.

Under self-tuning, the values at the end of this file are used.
"""

from typing import Any

import jax.numpy as jnp
import optax
from jax import lax, tree

from algoperf import spec
from algoperf.training import common, jax

get_batch_size = common.batch_sizes(
    fastmri=16, librispeech_conformer=224, librispeech_deepspeech=128
)
data_selection = common.data_selection


def _init(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    h = hyperparameters
    b1, b2, is_first_version = 1 - h.one_minus_beta1, h.beta2, getattr(h, "version", 2) == 1
    v_dtype = jnp.bfloat16 if is_first_version else jnp.float32
    warmup = max(1, int(h.warmup_factor * workload.step_hint))

    def schedule(step: int) -> float:
        return h.learning_rate * min(1, (step + 1) / warmup)

    def init(x: Any) -> Any:
        return jnp.int32(0), jnp.float32(0), x, optax.tree.zeros_like(x, v_dtype)

    def between(x: Any, z: Any) -> Any:
        return tree.map(lambda x, z: b1 * x + (1 - b1) * z, x, z)

    def gradient(passes: jax.Passes, x: Any, state: Any) -> jax.Gradient:
        step, _, z, _ = state
        loss, at_y, grads = passes.backward(between(x, z))
        if is_first_version or not passes.model_state:
            return loss, at_y, grads
        at_x = lax.cond(step % 3 == 0, passes.updated_batch_norm, lambda _: passes.model_state, x)
        return loss, at_x, grads

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        (step, weights, z, v), x, lr = state, params, extra["rate"]
        t = step + 1
        v = tree.map(lambda v, g: b2 * v.astype(g.dtype) + (1 - b2) * g**2, v, grads)
        decayed = x if is_first_version else between(x, z)
        u = tree.map(lambda g, v, q: g / (v**0.5 + 1e-8) + h.weight_decay * q, grads, v, decayed)
        z = optax.tree.add_scale(z, -lr * (1 - b2**t) ** 0.5, u)
        weight = lr**2 * (t**0.75 if is_first_version else 1)
        weights += weight
        updates = optax.tree.scale(weight / jnp.maximum(weights, 1e-37), optax.tree.sub(z, x))
        return updates, (t, weights, z, optax.tree.cast(v, v_dtype))

    rule = optax.GradientTransformationExtraArgs(init, update)
    return jax.optimizer_state(
        workload, model_params, h, rule, schedule, gradient, applies_rate=True
    )


init_optimizer_state, update_params = common.or_self_tuned(
    _init,
    jax.update_params,
    learning_rate=0.0025,
    one_minus_beta1=0.1,
    beta2=0.9955159689799007,
    weight_decay=0.08121616522670176,
    warmup_factor=0.02 * 0.75,
    label_smoothing=0.2,
)
