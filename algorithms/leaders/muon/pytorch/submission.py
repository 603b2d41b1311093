"""Trains with Muon (Jordan et al., 2024), which orthogonalises the momentum of each matrix.

At each step, each matrix or kernel p with gradient g is updated as follows:

    m <- muon_beta m + (1 - muon_beta) g
    U = (1 - muon_beta) g + muon_beta m if `nesterov` is set, and otherwise m
    X = five Newton-Schulz iterations on U, which bring its singular values close to 1
    p <- p - lr muon_factor (X max(1, sqrt(fan_out / fan_in)) + muon_weight_decay p)

A kernel is first flattened to the matrix [first axis, rest]. Embeddings and vectors are updated by
AdamW instead. The learning rate lr warms up linearly, and then follows a cosine to 0 at the
workload's step hint. The trial ends there.

Under self-tuning, the values at the end of this file are used.
"""

from typing import Any

import torch

from algoperf import spec
from algoperf.training import common, pytorch
from algoperf.training.pytorch import Tensors

get_batch_size = common.get_batch_size
data_selection = common.data_selection


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """Returns the matrix with its singular values brought close to 1, by Newton-Schulz."""
    x = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x.T if matrix.shape[0] > matrix.shape[1] else x


class Muon(pytorch.Rule):
    """Applies AdamW to a parameter group that has the setting `b2`, and Muon to any other."""

    buffers = ("m", "v")
    is_per_tensor = True

    def update(self, params: Tensors, grads: Tensors, *buffers: Tensors, **group: Any) -> None:
        (m, v), lr, t, b1 = buffers, group["lr"], group["t"], group["b1"]
        torch._foreach_lerp_(m, grads, 1 - b1)
        torch._foreach_mul_(params, 1 - lr * group["weight_decay"])
        if "b2" in group:
            denominator = pytorch.adam_denominator(v, grads, group["b2"], t)
            torch._foreach_addcdiv_(params, m, denominator, -lr / (1 - b1**t))
            return
        directions = torch._foreach_lerp(grads, m, b1) if group["nesterov"] else m
        for p, u in zip(params, directions, strict=True):
            x = orthogonalised(u.flatten(1).bfloat16()).reshape(p.shape).float()
            p.add_(x, alpha=-lr * max(1, p.shape[0] / p.shape[1]) ** 0.5)


def _update(workload: spec.Workload, global_step: int, **arguments: Any) -> spec.UpdateReturn:
    """Takes a step, or ends the trial at the step hint, where the learning rate has reached 0."""
    if global_step >= workload.step_hint:
        raise spec.TrainingCompleteError
    return pytorch.update_params(workload=workload, global_step=global_step, **arguments)


def _init(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    h = hyperparameters
    matrices = {"b1": h.muon_beta, "nesterov": h.nesterov, "weight_decay": h.muon_weight_decay}
    matrices |= {"params": [], "lr_factor": h.muon_factor}
    others = {"params": [], "b1": 1 - h.one_minus_beta1, "b2": h.beta2}
    others["weight_decay"] = h.weight_decay
    for name, p in model_params.named_parameters():
        (matrices if p.ndim > 1 and "embed" not in name else others)["params"].append(p)
    optimizer = Muon([matrices, others])
    for p in matrices["params"]:
        optimizer.state[p] = {"m": torch.zeros_like(p), "v": None}
    schedule = common.warmup_cosine(h.learning_rate, h.warmup_factor, workload.step_hint)
    return pytorch.optimizer_state(optimizer, schedule)


init_optimizer_state, update_params = common.or_self_tuned(
    _init,
    _update,
    learning_rate=0.01,
    muon_factor=1.0,
    muon_beta=0.9,
    nesterov=True,
    muon_weight_decay=0.0,
    one_minus_beta1=0.1,
    beta2=0.999,
    weight_decay=0.0,
    warmup_factor=0.05,
    dropout_rate=0.1,
    label_smoothing=0.1,
)
