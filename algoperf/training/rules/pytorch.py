"""Helps to write a PyTorch optimizer as an update rule on lists of tensors."""

from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

Tensors: TypeAlias = list[Tensor]

_GROUP_BYTES = 1 << 29


def in_groups(params: Tensors) -> Iterator[Tensors]:
    """Yields the parameters in order, in groups of at most 0.5 GiB or of one larger tensor.

    A `torch._foreach_` operation allocates all of its results at once. An update that takes one
    group at a time needs temporaries of a group's size, and not of the whole model's.

    Args:
        params: The tensors to divide into groups.

    >>> [len(group) for group in in_groups([torch.ones(2), torch.ones(3)])]
    [2]
    """
    group: Tensors = []
    size = 0
    for p in params:
        if group and size + p.nbytes > _GROUP_BYTES:
            yield group
            group, size = [], 0
        group.append(p)
        size += p.nbytes
    if group:
        yield group


class Rule(torch.optim.Optimizer):
    """Serves as the base of an optimizer that defines only `update`, on lists of tensors.

    Args:
        params: The parameters or parameter groups, as for any torch.optim.Optimizer.
        **settings: Hyperparameters, which `update` receives as keywords.

    >>> class HeavyBall(Rule):
    ...     buffers = ("m",)
    ...
    ...     def update(self, params, grads, m, *, lr, beta, **_):
    ...         torch._foreach_mul_(m, beta)
    ...         torch._foreach_add_(m, grads)
    ...         torch._foreach_add_(params, m, alpha=-lr)
    >>> p = torch.nn.Parameter(torch.tensor(1.0))
    >>> p.grad = torch.tensor(2.0)
    >>> HeavyBall([p], lr=0.25, beta=0.9).step()
    >>> p.item()
    0.5
    """

    # These name the state tensors of each parameter, which start as zeros of its shape.
    buffers: ClassVar[tuple[str, ...]] = ()
    # Set this if no tensor's update depends on another's. `update` is then called once for each
    # of `in_groups(params)`, which saves memory and changes no result.
    is_per_tensor: ClassVar[bool] = False

    def __init__(self, params: Iterable[Any], **settings: Any) -> None:
        super().__init__(params, {"lr": 0.0, "t": 0, **settings})

    def update(self, params: Tensors, grads: Tensors, *buffers: Any, **group: Any) -> None:
        """Updates the parameters and the buffers in place.

        Args:
            params: The parameters that have a gradient.
            grads: Their gradients.
            *buffers: One list of tensors for each name in `self.buffers`.
            **group: The settings, the learning rate `lr`, and the number `t` of this update, which
                counts from 1.
        """
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            group["t"] += 1
            params = [p for p in group["params"] if p.grad is not None]
            for p in params:
                if self.buffers and self.buffers[0] not in self.state[p]:
                    self.state[p] |= {name: torch.zeros_like(p) for name in self.buffers}
            settings = {name: value for name, value in group.items() if name != "params"}
            for part in in_groups(params) if self.is_per_tensor else filter(None, [params]):
                buffers = ([self.state[p][name] for p in part] for name in self.buffers)
                grads: list[Any] = [p.grad for p in part]
                self.update(part, grads, *buffers, **settings)


def adam_denominator(v: Tensors, grads: Tensors, b2: float, t: int, eps: float = 1e-8) -> Tensors:
    """Updates Adam's second moment in place, and returns sqrt(v / (1 - b2^t)) + eps.

    Args:
        v: The second moments. Each becomes b2 v + (1 - b2) g^2.
        grads: The gradients g.
        b2: The decay rate of the second moment.
        t: The number of this update, which counts from 1.
        eps: A small number that keeps the result above 0.

    >>> adam_denominator([torch.zeros(1)], [torch.tensor([3.0])], b2=0.75, t=1)
    [tensor([3.])]
    """
    torch._foreach_mul_(v, b2)
    torch._foreach_addcmul_(v, grads, grads, 1 - b2)
    root = list(torch._foreach_sqrt(v))
    torch._foreach_div_(root, (1 - b2**t) ** 0.5)
    torch._foreach_add_(root, eps)
    return root
