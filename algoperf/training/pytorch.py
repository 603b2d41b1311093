"""The train step of the built-in PyTorch algorithms."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from algoperf import spec
from algoperf.backends import pytorch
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
    optimizer.zero_grad()
    loss, model_state = _backward(workload, model, model_state, hyperparameters, batch, rng)
    if (clip := getattr(hyperparameters, "grad_clip", None)) is not None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)

    logger = workload.metrics_logger if global_step <= 100 or global_step % 500 == 0 else None
    on_xla = loss.device.type == "xla"
    if logger is not None or on_xla:
        metrics = {"loss": loss, "grad_norm": _gradient_norm(model)}
    if on_xla:  # A step whose results differ from the others' would be another program.
        optimizer_state["metrics"] = metrics

    for group in optimizer.param_groups:
        group["lr"] = optimizer_state["schedule"](global_step)
    optimizer.step()
    if logger is not None:
        pytorch.current().flush()
        logger.append_scalar_metrics(metrics, global_step)
    return optimizer_state, model, model_state


def _backward(
    workload: spec.Workload,
    model: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    batch: spec.Batch,
    rng: spec.RandomState,
) -> tuple[torch.Tensor, spec.ModelAuxiliaryState]:
    """Leaves the gradient of the global batch's mean loss on the model, and returns that loss."""
    label_smoothing, dropout = loss_options(hyperparameters)
    logits, model_state = workload.model_fn(
        model, batch, model_state, spec.ForwardPassMode.TRAIN, rng, True, **dropout
    )
    losses = workload.loss_fn(batch["targets"], logits, batch.get("weights"), label_smoothing)
    summed, count = losses["summed"], losses["n_valid_examples"]
    mean_sum = summed.detach()
    if dist.is_available() and dist.is_initialized():
        # DDP takes the mean of the ranks' gradients, so each divides by the mean of their counts.
        totals = torch.stack([mean_sum, torch.as_tensor(count).to(mean_sum)])
        dist.all_reduce(totals)
        mean_sum, count = totals / dist.get_world_size()
    (summed / count).backward()
    return mean_sum / count, model_state


def _gradient_norm(model: torch.nn.Module) -> torch.Tensor:
    return torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
