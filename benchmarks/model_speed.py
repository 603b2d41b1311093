"""Our PyTorch models against timm's: `python -m benchmarks.model_speed`, in .venv-peers."""

import sys
from collections.abc import Callable

import numpy as np
import timm
import torch

from algoperf import spec
from algoperf.diagnose.selftest.pytorch import TIMM_MODELS
from algoperf.workloads import registry
from benchmarks.common import compare, interleaved

BATCH = 8
ROUNDS = 25
LIMIT = 1.05


def stepper(model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    return step


def against_timm(name: str) -> bool:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = torch.randn(BATCH, 3, 224, 224, device=device)
    targets = torch.randint(1000, (BATCH,), device=device)
    workload = registry.model_class(name, "pytorch")(registry.task_for(name))
    rng = np.zeros(2, np.int32)
    ours, _ = workload.init_model_fn(rng)
    peer_name, options = TIMM_MODELS[name]
    peer = timm.create_model(peer_name, **options).to(device)

    def our_loss() -> torch.Tensor:
        train = spec.ForwardPassMode.TRAIN
        logits, _ = workload.model_fn(ours, {"inputs": inputs}, None, train, rng, True)
        losses = workload.loss_fn(targets, logits)
        return losses["summed"] / losses["n_valid_examples"]

    def peer_loss() -> torch.Tensor:
        return torch.nn.functional.cross_entropy(peer(inputs), targets)

    our_sec, peer_sec = interleaved([stepper(ours, our_loss), stepper(peer, peer_loss)], ROUNDS)
    title = f"{name} step against {peer_name}"
    return compare(title, 1e3 * our_sec, 1e3 * peer_sec, "ms", LIMIT)


def compiles_whole(name: str) -> bool:
    model, _ = registry.model_class(name, "pytorch")(registry.task_for(name)).init_model_fn([0, 0])
    found = torch._dynamo.explain(model.cpu())(torch.randn(2, 3, 224, 224), 0.1)
    print(
        f"{name} under torch.compile: {found.graph_count} graph, {found.graph_break_count} breaks"
    )
    return found.graph_count == 1


if __name__ == "__main__":
    vits = [name for name in registry.TASKS if name.startswith("imagenet_vit")]
    sys.exit(not all([*map(against_timm, TIMM_MODELS), *map(compiles_whole, vits)]))
