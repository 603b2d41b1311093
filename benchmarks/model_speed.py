"""Compares a training step of our PyTorch ResNet and ViT with one of timm's.

Run it with `.venv-peers/bin/python -m benchmarks.model_speed`.
"""

import sys
from collections.abc import Callable

import numpy as np
import timm
import torch

from algoperf import spec
from algoperf.diagnose.selftest.pytorch import TIMM_MODELS
from algoperf.workloads import registry
from benchmarks.measure import at_most, check, time_rounds

BATCH, ROUNDS = 8, 15
LIMITS = {"imagenet_resnet": at_most(1.1, goal=1.05), "imagenet_vit": at_most(1.16, goal=1.05)}


def make_step(model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> Callable[[], None]:
    """Returns a function that takes one AdamW step, and waits for the device to finish it."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    return step


def check_against_timm(name: str) -> bool:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = torch.randn(BATCH, 3, 224, 224, device=device)
    targets = torch.randint(1000, (BATCH,), device=device)
    workload = registry.model_class(name, "pytorch")(registry.task_for(name))
    rng = np.zeros(2, np.int32)
    model, _ = workload.init_model_fn(rng)
    timm_name, options = TIMM_MODELS[name]
    timm_model = timm.create_model(timm_name, **options).to(device)

    def workload_loss() -> torch.Tensor:
        train = spec.ForwardPassMode.TRAIN
        logits, _ = workload.model_fn(model, {"inputs": inputs}, None, train, rng, True)
        losses = workload.loss_fn(targets, logits)
        return losses["summed"] / losses["n_valid_examples"]

    def timm_loss() -> torch.Tensor:
        return torch.nn.functional.cross_entropy(timm_model(inputs), targets)

    sides = [make_step(model, workload_loss), make_step(timm_model, timm_loss)]
    workload_ms, timm_ms = 1e3 * time_rounds(sides, ROUNDS)
    title = f"a step of {name}, against timm's {timm_name}"
    return check(title, workload_ms, timm_ms, "ms", LIMITS[name])


def compiles_whole(name: str) -> bool:
    """Returns whether `torch.compile` captures the workload's model as one graph."""
    model, _ = registry.model_class(name, "pytorch")(registry.task_for(name)).init_model_fn([0, 0])
    explanation = torch._dynamo.explain(model.cpu())(torch.randn(2, 3, 224, 224), 0.1)
    graphs, breaks = explanation.graph_count, explanation.graph_break_count
    print(f"{name} under torch.compile: {graphs} graph, {breaks} breaks")
    return explanation.graph_count == 1


if __name__ == "__main__":
    vits = [name for name in registry.TASKS if name.startswith("imagenet_vit")]
    sys.exit(not all([*map(check_against_timm, LIMITS), *map(compiles_whole, vits)]))
