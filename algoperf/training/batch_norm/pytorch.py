"""Measures the running statistics of a PyTorch model anew."""

from typing import Any

import torch

from algoperf.training.passes.pytorch import Passes, average_over_ranks


def batch_norms(model: torch.nn.Module) -> list[Any]:
    """Returns the layers that keep running statistics."""
    return [layer for layer in model.modules() if layer._buffers.get("running_mean") is not None]


def refresh(batches: list[Passes]) -> None:
    """Sets the running statistics to their means over some batches, at the present weights.

    The random generators are put back, so that the later steps do not depend on when evals come.
    """
    momenta = {layer: layer.momentum for layer in batch_norms(batches[0].model)}
    device = next(iter(momenta)).running_mean.device
    parts = [(passes, part) for passes in batches for part in passes.micro_batches()]
    with (
        torch.compiler.set_stance("force_eager"),  # Each momentum would be compiled separately.
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.no_grad(),
    ):
        for count, (passes, part) in enumerate(parts, 1):
            for layer in momenta:
                layer.momentum = 1 / count
            passes.forward(part, update_batch_norm=True)
    for layer, momentum in momenta.items():
        layer.momentum = momentum
        average_over_ranks([layer.running_mean, layer.running_var])
