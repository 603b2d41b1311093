"""Trains with the PyTorch optimizer that the hyperparameters name, as its own manual says to."""

import warnings

import torch
import torch.distributed as dist

from algoperf import spec
from tests import optimizer_libraries

NEED_A_GRAPH = {"AdaHessian", "SophiaH"}
# These start from the gradients at the present point, and then call the closure elsewhere.
NEED_GRADIENTS_FIRST = {"SAM", "BSAM", "FriendlySAM", "LookSAM", "SSAM"}


def has_modes(optimizer):
    """Returns whether it has `train` and `eval`. HeavyBall's SAM only passes those calls on."""
    return hasattr(getattr(optimizer, "wrapped_optimizer", optimizer), "train")


def get_batch_size(workload_name):
    return 8


def init_optimizer_state(workload, model, model_state, point, rng):
    warnings.simplefilter("ignore")  # The libraries' advice on their defaults.
    if point.name in ("DistributedMuon", "DeMo"):
        dist.get_world_size()  # For a submission that asks, the harness makes a process group.
    optimizer = optimizer_libraries.build_pytorch(
        point.library, point.name, model, compiled=point.compiled, max_period=point.max_period
    )
    return {"optimizer": optimizer}


def data_selection(workload, input_queue, *_):
    return next(input_queue)


def update_params(
    workload, current_param_container, hyperparameters, batch, optimizer_state, rng, **_
):
    model, optimizer = current_param_container, optimizer_state["optimizer"]
    name = hyperparameters.name

    def losses():
        logits, _ = workload.model_fn(model, batch, None, spec.ForwardPassMode.TRAIN, rng, True)
        return workload.loss_fn(batch["targets"], logits)["per_example"]

    @torch.enable_grad()
    def closure():
        model.zero_grad()
        loss = losses().mean()
        loss.backward(create_graph=name in NEED_A_GRAPH)
        return loss

    if has_modes(optimizer):
        optimizer.train()
    if name in ("LOMO", "AdaLOMO"):
        optimizer.fused_backward(losses().mean(), optimizer_libraries.LEARNING_RATE)
    elif name == "PCGrad":
        optimizer.pc_backward([half.mean() for half in losses().chunk(2)])
        optimizer.step()
    elif name == "SafeFP16Optimizer":
        optimizer.zero_grad()
        optimizer.backward(losses().mean())
        optimizer.step()
    elif name == "GSAM":
        optimizer.step(lambda: (None, closure()))
        optimizer.rho_scheduler.lr_scheduler.step()
        optimizer.update_rho_t()
    elif name == "SparseAdam":
        closure()
        for param in model.parameters():
            param.grad = param.grad.to_sparse()
        optimizer.step()
    else:
        if name in NEED_GRADIENTS_FIRST:
            closure()
        optimizer.step(closure)
    return optimizer_state, model, None


def prepare_for_eval(current_param_container, optimizer_state, **_):
    if has_modes(optimizer_state["optimizer"]):
        optimizer_state["optimizer"].eval()
    return optimizer_state, current_param_container, None
