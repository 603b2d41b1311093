"""Holds submissions in the styles of the benchmark's earlier versions, as text that tests vary."""

SIGNATURES = """
def get_batch_size(workload_name):
    if workload_name not in ("mnist", "cifar", "imagenet_resnet", "imagenet_vit"):
        raise ValueError(workload_name)
    return 8

def data_selection(workload, input_queue, optimizer_state, current_param_container, model_state,
                   hyperparameters, global_step, rng):
    return next(input_queue)

def update_params(workload, current_param_container, current_params_types, model_state,
                  hyperparameters, batch, loss_type, optimizer_state, eval_results, global_step,
                  rng):
"""

PYTORCH = (
    """
import torch
import torch.distributed.nn as dist_nn
from algorithmic_efficiency import spec
from algorithmic_efficiency.pytorch_utils import pytorch_setup
USE_DDP, RANK, DEVICE, GPUS = pytorch_setup()

def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    return {"optimizer": torch.optim.SGD(model_params.parameters(), hyperparameters.rate, 0.9)}
"""
    + SIGNATURES
    + """
    model = current_param_container
    optimizer_state["optimizer"].zero_grad()
    logits, state = workload.model_fn(
        params=model, augmented_and_preprocessed_input_batch=batch, model_state=model_state,
        mode=spec.ForwardPassMode.TRAIN, rng=rng, update_batch_norm=True)
    losses = workload.loss_fn(label_batch=batch["targets"], logits_batch=logits,
                              mask_batch=batch.get("weights"), label_smoothing=0.0)
    total, count = losses["summed"], losses["n_valid_examples"]
    if USE_DDP:
        total, count = dist_nn.all_reduce(total), dist_nn.all_reduce(count)
    loss = total / count
    loss.backward()
    optimizer_state["optimizer"].step()
    if global_step <= 100 and workload.metrics_logger is not None:
        workload.metrics_logger.append_scalar_metrics({"loss": loss.item()}, global_step)
    return optimizer_state, model, state
"""
)

PMAP = (
    """
import functools
import chex, jax, jax.numpy as jnp, jraph, optax
from flax import jax_utils
from algorithmic_efficiency import spec

def init_optimizer_state(workload, model_params, model_state, hyperparameters,
                         rng: jax.random.KeyArray):
    zeros = jax.tree_map(lambda shape: jnp.zeros(shape.shape_tuple), workload.param_shapes)
    init, update = optax.sgd(hyperparameters.rate, 0.9)
    return jax_utils.replicate(init(zeros)), update

@functools.partial(jax.pmap, axis_name="batch", in_axes=(None, None, 0, 0, 0, 0, 0),
                   static_broadcasted_argnums=(0, 1), donate_argnums=(2, 3, 4))
def step(workload, update, model_state, state, params, batch, rng):
    def summed_loss(params):
        logits, new = workload.model_fn(params, batch, model_state, spec.ForwardPassMode.TRAIN, rng,
                                        update_batch_norm=True)
        losses = workload.loss_fn(label_batch=batch["targets"], logits_batch=logits)
        return losses["summed"], (losses["n_valid_examples"], new)
    (total, (count, new)), grads = jax.value_and_grad(summed_loss, has_aux=True)(params)
    total, count, grads = jax.lax.psum((total, count, grads), axis_name="batch")
    grads = jax.tree_map(lambda g: jnp.clip(g / count, a_min=-99, a_max=99), grads)
    updates, state = update(grads, state, params)
    return state, optax.apply_updates(params, updates), new, total / count
"""
    + SIGNATURES
    + """
    state, update = optimizer_state
    keys = jax.random.split(rng, jax.local_device_count())
    state, params, model_state, loss = step(
        workload, update, model_state, state, current_param_container, batch, keys)
    if global_step <= 100:
        workload.metrics_logger.append_scalar_metrics({"loss": loss[0]}, global_step)
    return (state, update), params, model_state
"""
)

JIT = (
    """
import jax, optax
from algoperf import jax_sharding_utils, spec
WHOLE = jax_sharding_utils.get_replicate_sharding()
SPLIT = jax_sharding_utils.get_batch_dim_sharding()

def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    init, update = optax.sgd(hyperparameters.rate, 0.9)
    return init(model_params), update

def step(workload, update, model_state, state, params, batch, rng):
    def mean_loss(params):
        logits, new = workload.model_fn(params, batch, model_state, spec.ForwardPassMode.TRAIN, rng,
                                        update_batch_norm=True)
        losses = workload.loss_fn(label_batch=batch["targets"], logits_batch=logits)
        return losses["summed"] / losses["n_valid_examples"], new
    (loss, new), grads = jax.value_and_grad(mean_loss, has_aux=True)(params)
    updates, state = update(grads, state, params)
    return state, optax.apply_updates(params, updates), new, loss
"""
    + SIGNATURES
    + """
    state, update = optimizer_state
    jitted = jax.jit(step, static_argnums=(0, 1), donate_argnums=(2, 3, 4), out_shardings=WHOLE,
                     in_shardings=(WHOLE, WHOLE, WHOLE, SPLIT, WHOLE))
    state, params, model_state, loss = jitted(
        workload, update, model_state, state, current_param_container, batch, rng)
    if global_step <= 100:
        workload.metrics_logger.append_scalar_metrics({"loss": loss.item()}, global_step)
    return (state, update), params, model_state
"""
)


def changed(text, *pairs):
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text
