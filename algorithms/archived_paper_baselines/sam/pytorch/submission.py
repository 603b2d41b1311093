"""Trains with sharpness-aware minimisation (Foret et al., 2021) around AdamW.

Each step takes two gradients of the same batch. The second is taken a distance `rho` uphill of the
parameters p:

    g = the gradient at p
    g' = the gradient at p + rho g / |g|, where the norm is over all parameters
    p <- AdamW's update of p with the gradient g'

The second pass leaves the batch statistics alone. The learning rate lr warms up linearly, and then
follows a cosine to 0 at the workload's step hint.
"""

import torch

from algoperf import spec
from algoperf.training import common, pytorch

get_batch_size = common.get_batch_size
data_selection = common.data_selection
update_params = pytorch.update_params


def sharpened_gradient(passes: pytorch.Passes) -> torch.Tensor:
    """Sets each `.grad` to the uphill gradient g', and returns the loss at the parameters p."""
    loss = passes.backward()
    with torch.no_grad():
        params = [p for p in passes.model.parameters() if p.grad is not None]
        grads, before = [p.grad for p in params], [p.clone() for p in params]
        norm = torch.nn.utils.get_total_norm(grads)
        torch._foreach_mul_(grads, passes.hyperparameters.rho / (norm + 1e-12))
        torch._foreach_add_(params, grads)
    passes.backward(update_batch_norm=False)
    with torch.no_grad():
        torch._foreach_copy_(params, before)
    return loss


def init_optimizer_state(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    h = hyperparameters
    betas = 1.0 - h.one_minus_beta1, float(h.beta2)
    optimizer = torch.optim.AdamW(
        model_params.parameters(), betas=betas, weight_decay=h.weight_decay, fused=True
    )
    schedule = common.warmup_cosine(h.learning_rate, h.warmup_factor, workload.step_hint)
    return pytorch.optimizer_state(optimizer, schedule, sharpened_gradient)
