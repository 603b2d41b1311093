"""Our NAdamW against PyTorch's AdamW, on ResNet-50: `python -m benchmarks.optimizer_speed`."""

import sys

import torch
from algoperf.algorithms.baselines.external_tuning.pytorch_nadamw_full_budget import NAdamW

from algoperf.workloads import registry
from algoperf.workloads.resnet.pytorch import ResNet
from benchmarks.common import compare, interleaved

ROUNDS, LIMIT = 30, 1.3


def parameters() -> list[torch.Tensor]:
    task = registry.TASKS["imagenet_resnet"]
    model = ResNet(task.model, channels=3, classes=1000)
    params: list[torch.Tensor] = list(
        model.to("cuda" if torch.cuda.is_available() else "cpu").parameters()
    )
    for p in params:
        p.grad = torch.randn_like(p)
    return params


def main() -> bool:
    def step(optimizer: torch.optim.Optimizer) -> None:
        optimizer.step()
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    nadamw = NAdamW(parameters(), 0.9, 0.999, weight_decay=0.1)
    nadamw.param_groups[0]["lr"] = 1e-3
    adamw = torch.optim.AdamW(parameters(), 1e-3, weight_decay=0.1, foreach=True)
    ours, peer = interleaved([lambda: step(nadamw), lambda: step(adamw)], ROUNDS)
    return compare(
        "a NAdamW step, against AdamW(foreach=True)", 1e3 * ours, 1e3 * peer, "ms", LIMIT
    )


if __name__ == "__main__":
    sys.exit(not main())
