"""The work of bare_pytorch.py, as a submission."""

from typing import Any

import torch

from algoperf import spec
from algoperf.training.common import data_selection, get_batch_size  # noqa: F401


def wait(params: Any) -> None:
    """PyTorch queues nothing on a CPU."""


def init_optimizer_state(workload: spec.Workload, model: torch.nn.Module, *_: Any) -> Any:
    return torch.optim.AdamW(model.parameters(), 1e-3)


def update_params(
    workload: spec.Workload,
    current_param_container: Any,
    batch: Any,
    optimizer_state: Any,
    rng: Any,
    **_: Any,
) -> spec.UpdateReturn:
    model, train = current_param_container, spec.ForwardPassMode.TRAIN
    optimizer_state.zero_grad()
    logits, state = workload.model_fn(model, batch, None, train, rng, update_batch_norm=True)
    losses = workload.loss_fn(batch["targets"], logits, batch.get("weights"))
    (losses["summed"] / losses["n_valid_examples"]).backward()
    optimizer_state.step()
    return optimizer_state, model, state
