"""Trains with Schedule-Free AdamW (Defazio et al., 2024), which averages instead of decaying.

The optimizer state holds the iterate z. The model holds x, a weighted average of the iterates, and
x is what gets evaluated. Step t, counted from 1, does the following:

    g = the gradient at y = b1 x + (1 - b1) z
    v <- b2 v + (1 - b2) g^2
    z <- z - lr sqrt(1 - b2^t) (g / (sqrt(v) + eps) + weight_decay y)
    x <- x + (z - x) w / (the sum of all w so far), with w = lr^2

Here b1 is 1 - `one_minus_beta1` and b2 is `beta2`. The learning rate lr warms up and then stays
constant. Batch norm's statistics are updated at x, on every third step.

The hyperparameter `version` = 1 selects the earlier form. It decays x instead of y, uses w = t^0.75
lr^2, keeps v in bfloat16, and takes the batch statistics at y.

Like the published version 2, it never calls `model.train()`. So on `wmt` it has no dropout after
the first eval, which is how that entry was timed.

Under self-tuning, the values at the end of this file are used.
"""

from typing import Any

import torch

from algoperf import spec
from algoperf.training import common, pytorch
from algoperf.training.pytorch import Tensors

get_batch_size = common.batch_sizes(
    fastmri=16, librispeech_conformer=224, librispeech_deepspeech=128
)
data_selection = common.data_selection


class ScheduleFree(pytorch.Rule):
    """Applies the update rule at the top of this file. `weights` is the sum of all w so far."""

    def __init__(self, params: Tensors, **settings: Any) -> None:
        super().__init__(params, **settings)
        self.weights = 0.0
        dtype = torch.bfloat16 if settings["is_first_version"] else None
        for p in params:
            self.state[p] = {"z": p.detach().clone(), "v": torch.zeros_like(p, dtype=dtype)}

    def gradient(self, passes: pytorch.Passes) -> torch.Tensor:
        """Moves the model to y, takes the gradient there, and moves the model back to x."""
        passes.sets_train_mode = False
        (group,) = self.param_groups
        params, is_first_version = group["params"], group["is_first_version"]
        if not is_first_version and passes.global_step % 3 == 0:
            passes.update_batch_norm()
        with torch.no_grad():
            x = [p.clone() for p in params]
            torch._foreach_lerp_(params, [self.state[p]["z"] for p in params], 1 - group["b1"])
        loss = passes.backward(update_batch_norm=is_first_version)
        with torch.no_grad():
            torch._foreach_copy_(params, x)
        return loss

    def update(self, params: Tensors, grads: Tensors, *_: Any, **group: Any) -> None:
        weight = group["lr"] ** 2 * (group["t"] ** 0.75 if group["is_first_version"] else 1)
        self.weights += weight
        for part in pytorch.in_groups(params):
            self._move_z(part, group)
        z = [self.state[p]["z"] for p in params]
        torch._foreach_lerp_(params, z, weight / (self.weights or 1))

    def _move_z(self, params: Tensors, group: dict[str, Any]) -> None:
        lr, t, b2 = group["lr"], group["t"], group["b2"]
        is_first_version = group["is_first_version"]
        grads: list[Any] = [p.grad for p in params]
        z, v = ([self.state[p][name] for p in params] for name in "zv")
        exact_v = [tensor.float() for tensor in v]  # This makes copies only in version 1.
        torch._foreach_mul_(exact_v, b2)
        torch._foreach_addcmul_(exact_v, grads, grads, 1 - b2)
        if is_first_version:
            torch._foreach_copy_(v, exact_v)
        denominator = torch._foreach_sqrt(exact_v)
        torch._foreach_add_(denominator, 1e-8)

        rate = lr * (1 - b2**t) ** 0.5
        decayed = params if is_first_version else torch._foreach_lerp(params, z, 1 - group["b1"])
        torch._foreach_add_(z, decayed, alpha=-rate * group["weight_decay"])
        torch._foreach_addcdiv_(z, grads, denominator, -rate)


def _init(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    h = hyperparameters
    warmup = max(1, int(h.warmup_factor * workload.step_hint))

    def schedule(step: int) -> float:
        return h.learning_rate * min(1, (step + 1) / warmup)

    optimizer = ScheduleFree(
        list(model_params.parameters()),
        **{"b1": 1 - h.one_minus_beta1, "b2": h.beta2, "weight_decay": h.weight_decay},
        is_first_version=getattr(h, "version", 2) == 1,
    )
    return pytorch.optimizer_state(optimizer, schedule, optimizer.gradient)


init_optimizer_state, update_params = common.or_self_tuned(
    _init,
    pytorch.update_params,
    learning_rate=0.0025,
    one_minus_beta1=0.1,
    beta2=0.9955159689799007,
    weight_decay=0.08121616522670176,
    warmup_factor=0.02 * 0.75,
    label_smoothing=0.2,
)
