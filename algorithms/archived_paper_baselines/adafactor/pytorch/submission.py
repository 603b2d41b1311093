"""Trains with Adafactor (Shazeer and Stern, 2018), which factors Adam's second moment.

This version has momentum, and does not scale updates by the size of the parameters. At step t,
counted from 1, each parameter p with gradient g is updated as follows:

    V = a running average of g^2 + 1e-30, with the decay b2 (1 - b2^(t-1)) / (1 - b2^t)
    u = g / sqrt(V), divided by its root mean square if that is above 1
    m <- b1 m + (1 - b1) lr u
    p <- p - m - lr weight_decay p

For a matrix, only the averages over its rows and columns are stored, and V is the outer product of
rows / mean(rows) and columns. Here b1 is 1 - `one_minus_beta1` and b2 is 0.99. The learning rate lr
warms up linearly, and then follows a cosine to 0 at the workload's step hint.
"""

from typing import Any

import torch

from algoperf import spec
from algoperf.training import common, pytorch
from algoperf.training.pytorch import Tensors

get_batch_size = common.get_batch_size
data_selection = common.data_selection
update_params = pytorch.update_params

B2 = 0.99


def _inverse_root(state: dict[str, torch.Tensor], g: torch.Tensor, decay: float) -> torch.Tensor:
    """Updates one parameter's running averages of g^2, and returns 1 / sqrt(V)."""

    def average(name: str, value: torch.Tensor) -> torch.Tensor:
        state[name] = state[name].lerp_(value, 1 - decay) if name in state else value
        return state[name]

    squares = g.square() + 1e-30
    if g.ndim < 2:
        return average("v", squares).rsqrt()
    rows = average("rows", squares.mean(-1, keepdim=True))
    columns = average("columns", squares.mean(-2, keepdim=True))
    # The two roots are taken separately, since the product of two tiny means would round to 0.
    return (rows / rows.mean(-2, keepdim=True)).rsqrt() * columns.rsqrt()


class Adafactor(pytorch.Rule):
    """Applies the update rule at the top of this file."""

    buffers = ("m",)
    is_per_tensor = True

    def update(self, params: Tensors, grads: Tensors, *buffers: Tensors, **group: Any) -> None:
        (m,), lr, t = buffers, group["lr"], group["t"]
        decay = B2 * (1 - B2 ** (t - 1)) / (1 - B2**t)
        u = [g * _inverse_root(self.state[p], g, decay) for p, g in zip(params, grads, strict=True)]
        norms = zip(torch._foreach_norm(u), u, strict=True)
        torch._foreach_div_(u, [(norm / x.numel() ** 0.5).clamp(min=1) for norm, x in norms])
        torch._foreach_mul_(u, lr)
        torch._foreach_lerp_(m, u, 1 - group["b1"])
        torch._foreach_mul_(params, 1 - lr * group["weight_decay"])
        torch._foreach_sub_(params, m)


def init_optimizer_state(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    h = hyperparameters
    optimizer = Adafactor(
        model_params.parameters(), b1=1 - h.one_minus_beta1, weight_decay=h.weight_decay
    )
    schedule = common.warmup_cosine(h.learning_rate, h.warmup_factor, workload.step_hint)
    return pytorch.optimizer_state(optimizer, schedule)
