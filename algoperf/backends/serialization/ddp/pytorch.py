"""Saves DDP's communication hook with its state, and the order of the gradients in its buckets.

After its first backward pass, DDP regroups the gradients in the order in which they became ready.
That order decides how a sum over more than two ranks rounds, and what a communication hook sees.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from algoperf.backends.pytorch import current
from algoperf.backends.serialization.handlers import Parts

_SWITCHES = ("training", "require_backward_grad_sync", "require_forward_param_sync")


def order_matters(model: nn.Module) -> bool:
    """Returns whether the model is in DDP, and the order in the buckets can change a result."""
    ddp = _ddp_of(model)
    return ddp is not None and (current().group.size > 2 or bool(ddp._comm_hooks))


def bucket_order(model: nn.Module) -> tuple[int, ...]:
    """Returns the parameters' numbers in the order of DDP's buckets. All ranks must call it.

    The result is empty if the order does not matter, or if DDP has yet to choose one.
    """
    if not order_matters(model):
        return ()
    ddp = _ddp_of(model)
    if ddp.reducer._rebuild_buckets():  # The next forward pass would do this.
        ddp._has_rebuilt_buckets = True
    if not ddp._has_rebuilt_buckets:
        return ()
    numbers = {param: number for number, param in enumerate(ddp.parameters())}
    buckets = ddp.reducer._get_zeros_like_grad_buckets()
    return tuple(numbers[param] for bucket in buckets for param in bucket.parameters())


def arrange_buckets(model: nn.Module, order: Sequence[int]) -> None:
    """Makes a new DDP choose a saved order, by handing it a zero gradient for each parameter.

    This runs the model's hooks, so their state has to be restored afterwards.
    """
    if not order or (ddp := _ddp_of(model)) is None:
        return
    params = list(ddp.parameters())
    ddp.reducer.prepare_for_backward([])
    grads = [param.grad for param in params]
    ddp.zero_grad()
    for number in order:
        params[number].backward(torch.zeros_like(params[number]))
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad


def wrapper_state(model: nn.Module) -> Parts:
    """Returns what a submission can set on DDP, which is nothing if the model is not in DDP."""
    if (ddp := _ddp_of(model)) is None:
        return {}
    return {"hooks": tuple(ddp._comm_hooks), **{name: getattr(ddp, name) for name in _SWITCHES}}


def fill_wrapper(model: nn.Module, state: Parts) -> None:
    """Restores a `wrapper_state`. Only a hook that training added has to be registered again."""
    if state and (ddp := _ddp_of(model)) is not None:
        for hook, hook_state in state.pop("hooks")[len(ddp._comm_hooks) :]:
            ddp.register_comm_hook(hook_state, hook)
        vars(ddp).update(state)


def _ddp_of(model: nn.Module) -> Any:
    """Returns the model's DDP wrapper, or None. The stand-in of `estimate` has no reducer."""
    model = getattr(model, "_orig_mod", model)
    is_ddp = isinstance(model, nn.parallel.DistributedDataParallel) and hasattr(model, "reducer")
    return model if is_ddp else None
