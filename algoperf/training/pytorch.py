"""The train step of the built-in PyTorch algorithms."""

from collections.abc import Callable
from typing import Any

import torch

from algoperf import spec
from algoperf.training.common import loss_options


def optimizer_state(
    optimizer: torch.optim.Optimizer, schedule: Callable[[int], float]
) -> spec.OptimizerState:
    """What `update_params` needs: an optimizer, and its learning rate at each step."""
    return {"optimizer": optimizer, "schedule": schedule}


def update_params(
    workload: spec.Workload,
    current_param_container: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    batch: spec.Batch,
    optimizer_state: spec.OptimizerState,
    global_step: int,
    rng: spec.RandomState,
    **_: Any,
) -> spec.UpdateReturn:
    """Reads `label_smoothing`, `dropout_rate` and `grad_clip`, each of which is optional."""
    model, optimizer = current_param_container, optimizer_state["optimizer"]
    label_smoothing, dropout = loss_options(hyperparameters)

    optimizer.zero_grad()
    logits, model_state = workload.model_fn(
        model, batch, model_state, spec.ForwardPassMode.TRAIN, rng, True, **dropout
    )
    losses = workload.loss_fn(batch["targets"], logits, batch.get("weights"), label_smoothing)
    loss = losses["summed"] / losses["n_valid_examples"]
    loss.backward()

    if (clip := getattr(hyperparameters, "grad_clip", None)) is not None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
    if workload.metrics_logger is not None and (global_step <= 100 or global_step % 500 == 0):
        grads = [p.grad for p in model.parameters() if p.grad is not None]
        metrics = {"loss": loss, "grad_norm": torch.nn.utils.get_total_norm(grads)}
        workload.metrics_logger.append_scalar_metrics(metrics, global_step)

    for group in optimizer.param_groups:
        group["lr"] = optimizer_state["schedule"](global_step)
    optimizer.step()
    return optimizer_state, model, model_state
