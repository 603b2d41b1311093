"""Compares a step of our NAdamW with one of PyTorch's AdamW, on ResNet-50's parameters.

Run it with `python -m benchmarks.optimizer_speed`.
"""

import ctypes
import platform
import sys

import torch
from algoperf.algorithms.baselines.external_tuning.pytorch_nadamw_full_budget import NAdamW

from algoperf.workloads import registry
from algoperf.workloads.resnet.pytorch import ResNet
from benchmarks.measure import at_most, check, time_rounds

ROUNDS = 60
LIMIT = at_most(1.24)


def keep_freed_memory() -> None:
    """Makes glibc reuse freed memory, as PyTorch's allocator does on a GPU.

    Otherwise the temporaries of each step may be new pages from the operating system. What those
    cost depends on the state of the heap, which differs from run to run.
    """
    if platform.libc_ver()[0] == "glibc":
        libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3  # From <malloc.h>.
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(mmap_threshold, 2**25)


def parameters() -> list[torch.Tensor]:
    """Returns the parameters of a new ResNet-50, each with a random gradient."""
    task = registry.TASKS["imagenet_resnet"]
    model = ResNet(task.model, channels=3, classes=1000)
    params: list[torch.Tensor] = list(
        model.to("cuda" if torch.cuda.is_available() else "cpu").parameters()
    )
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def main() -> bool:
    def step(optimizer: torch.optim.Optimizer) -> None:
        optimizer.step()
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    keep_freed_memory()
    torch.set_num_threads(1)  # Several threads would wait for whichever of them is interrupted.
    nadamw = NAdamW(parameters(), 0.9, 0.999, weight_decay=0.1)
    nadamw.param_groups[0]["lr"] = 1e-3
    adamw = torch.optim.AdamW(parameters(), 1e-3, weight_decay=0.1, foreach=True)
    nadamw_ms, adamw_ms = 1e3 * time_rounds([lambda: step(nadamw), lambda: step(adamw)], ROUNDS)
    return check("a NAdamW step, against AdamW(foreach=True)", nadamw_ms, adamw_ms, "ms", LIMIT)


if __name__ == "__main__":
    sys.exit(not main())
