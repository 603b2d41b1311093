"""Trains with LAMB (You et al., 2020), which scales AdamW's update to the norm of each tensor.

At step t, counted from 1, each parameter p with gradient g is updated as follows:

    m <- b1 m + (1 - b1) g
    v <- b2 v + (1 - b2) g^2
    u = m / (1 - b1^t) / (sqrt(v / (1 - b2^t)) + eps) + weight_decay p
    p <- p - lr u |p| / |u|

The ratio |p| / |u| is taken as 1 if either norm is 0. Here b1 is 1 - `one_minus_beta1` and b2 is
`beta2`. The learning rate lr warms up linearly, and then follows a cosine to 0 at the workload's
step hint.
"""

from typing import Any

import torch

from algoperf import spec
from algoperf.training import common, pytorch
from algoperf.training.pytorch import Tensors

get_batch_size = common.get_batch_size
data_selection = common.data_selection
update_params = pytorch.update_params


class Lamb(pytorch.Rule):
    """Applies the update rule at the top of this file."""

    buffers = ("m", "v")
    is_per_tensor = True

    def update(self, params: Tensors, grads: Tensors, *buffers: Tensors, **group: Any) -> None:
        (m, v), b1, t = buffers, group["b1"], group["t"]
        torch._foreach_lerp_(m, grads, 1 - b1)
        u = torch._foreach_div(m, pytorch.adam_denominator(v, grads, group["b2"], t))
        torch._foreach_div_(u, 1 - b1**t)
        torch._foreach_add_(u, params, alpha=group["weight_decay"])
        p_norms, u_norms = (torch.stack(torch._foreach_norm(tensors)) for tensors in (params, u))
        ratios = torch.where((p_norms > 0) & (u_norms > 0), p_norms / u_norms, 1)
        torch._foreach_mul_(u, ratios.unbind())
        torch._foreach_add_(params, u, alpha=-group["lr"])


def init_optimizer_state(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    h = hyperparameters
    optimizer = Lamb(
        model_params.parameters(), b1=1 - h.one_minus_beta1, b2=h.beta2, weight_decay=h.weight_decay
    )
    schedule = common.warmup_cosine(h.learning_rate, h.warmup_factor, workload.step_hint)
    return pytorch.optimizer_state(optimizer, schedule)
