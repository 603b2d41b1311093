"""Trains with NAdamW, the benchmark's baseline.

NAdamW is Adam with Nesterov momentum (Dozat, 2016) and decoupled weight decay (Loshchilov and
Hutter, 2019), as Dahl et al. (2023) define it. At step t, counted from 1, each parameter p with
gradient g is updated as follows:

    m <- b1 m + (1 - b1) g
    v <- b2 v + (1 - b2) g^2
    p <- p - lr ((b1 m + (1 - b1) g) / (1 - b1^t) / (sqrt(v / (1 - b2^t)) + eps) + weight_decay p)

Here b1 is 1 - `one_minus_beta1` and b2 is `beta2`. Unlike torch.optim.NAdam, it applies the same
bias correction to both terms of the momentum. The learning rate lr warms up linearly, and then
follows a cosine to 0 at the workload's step hint.
"""

from collections.abc import Iterable
from typing import Any

import torch

from algoperf import spec
from algoperf.training import common, pytorch

get_batch_size = common.get_batch_size
data_selection = common.data_selection
update_params = pytorch.update_params


class NAdamW(torch.optim.Optimizer):
    """Applies the update rule at the top of this file.

    The train step sets `lr` before each step.
    """

    def __init__(
        self, params: Iterable[torch.Tensor], b1: float, b2: float, weight_decay: float
    ) -> None:
        settings = {"b1": b1, "b2": b2, "eps": 1e-8, "weight_decay": weight_decay}
        super().__init__(params, {"lr": 0.0, "t": 0, **settings})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            group["t"] += 1
            for params in pytorch.in_groups([p for p in group["params"] if p.grad is not None]):
                self._update(params, group)

    def _update(self, params: list[torch.Tensor], group: dict[str, Any]) -> None:
        lr, t, b1, b2 = group["lr"], group["t"], group["b1"], group["b2"]
        for p in params:
            if not self.state[p]:
                self.state[p] = {"m": torch.zeros_like(p), "v": torch.zeros_like(p)}
        g: list[Any] = [p.grad for p in params]
        m, v = ([self.state[p][name] for p in params] for name in "mv")

        torch._foreach_lerp_(m, g, 1 - b1)
        torch._foreach_mul_(v, b2)
        torch._foreach_addcmul_(v, g, g, 1 - b2)
        # With root = sqrt(1 - b2^t), dividing by (sqrt(v) + eps root) / root saves a pass.
        root = (1 - b2**t) ** 0.5
        denominator = torch._foreach_sqrt(v)
        torch._foreach_add_(denominator, group["eps"] * root)
        lookahead = torch._foreach_lerp(m, g, 1 - b1)
        torch._foreach_mul_(params, 1 - lr * group["weight_decay"])
        torch._foreach_addcdiv_(params, lookahead, denominator, -lr * root / (1 - b1**t))


def init_optimizer_state(
    workload: spec.Workload,
    model_params: spec.ParameterContainer,
    model_state: spec.ModelAuxiliaryState,
    hyperparameters: spec.Hyperparameters,
    rng: spec.RandomState,
) -> spec.OptimizerState:
    h = hyperparameters
    optimizer = NAdamW(model_params.parameters(), 1 - h.one_minus_beta1, h.beta2, h.weight_decay)
    schedule = common.warmup_cosine(h.learning_rate, h.warmup_factor, workload.step_hint)
    return pytorch.optimizer_state(optimizer, schedule)
