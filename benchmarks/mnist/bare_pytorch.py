"""Trains in a plain PyTorch loop, with no harness, on tensors that are already in memory."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from benchmarks.mnist.probes import report_first_step


def make_loop(batches: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Callable[[], None]:
    """Builds the model, and returns a function that takes one step on each of the batches."""
    layers = nn.Flatten(), nn.Linear(784, 128), nn.Sigmoid(), nn.Linear(128, 10)
    model: nn.Module = nn.Sequential(*layers)
    if torch.distributed.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

    def loop() -> None:
        for inputs, targets in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()

    return loop


if __name__ == "__main__":
    make_loop([(torch.randn(16, 1, 28, 28), torch.randint(10, (16,)))])()
    report_first_step()
