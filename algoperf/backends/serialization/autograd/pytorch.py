"""Saves a tensor's gradient, and stands in for the graph that computed the tensor.

A state often holds a tensor that still has a graph, such as the last loss. Only its values are
saved, which is exact unless a later backward pass reaches it. So that event is reported.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from algoperf.backends.serialization.handlers import Parts


def autograd_state(tensor: Tensor) -> Parts:
    """Returns a leaf's gradient and whether it requires one, or else that there is a graph."""
    match _is_leaf(tensor):
        case True:
            return {"requires_grad": tensor.requires_grad, "grad": tensor.grad}
        case False:
            return {"has graph": True}
    return {"requires_grad": True}


def fill_autograd_state(
    tensor: Tensor, state: Parts, params: Iterable[Tensor], on_backward: Callable[[], None]
) -> None:
    """Takes the result of `autograd_state` out of `state`, and applies it to the tensor.

    If the tensor has lost its graph, a backward pass from it to `params` calls `on_backward`.
    """
    requires_grad, grad = state.pop("requires_grad", False), state.pop("grad", None)
    had_graph = state.pop("has graph", False)
    if _is_leaf(tensor):
        tensor.requires_grad_(requires_grad)
        tensor.grad = grad
        if had_graph:
            _LostGraph.apply(tensor, on_backward, *params)


def viewed_parameter(tensor: Tensor) -> nn.Parameter | None:
    """Returns the parameter to which the tensor passes its gradient, if it is just a view of it."""
    base = tensor._base
    if isinstance(base, nn.Parameter) and _is_leaf(tensor) is False and base.dtype == tensor.dtype:
        return base if base.untyped_storage() is tensor.untyped_storage() else None
    return None


def _is_leaf(tensor: Tensor) -> bool | None:
    """Returns whether the tensor has no graph, or None if autograd refuses to say.

    It refuses for a view that was made under `no_grad`, once the view's base has been updated. No
    graph can use such a view.
    """
    try:
        return tensor.is_leaf
    except RuntimeError:
        return None


class _LostGraph(torch.autograd.Function):
    """Makes a tensor depend on the parameters, with no change to its values and no gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, on_backward: Callable[[], None], *_: Tensor) -> Tensor:
        ctx.on_backward = on_backward
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[None, ...]:
        ctx.on_backward()
        return (None,) * len(ctx.needs_input_grad)
