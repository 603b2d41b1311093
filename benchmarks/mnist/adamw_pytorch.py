"""Does the same work as bare_pytorch.py, but as a submission to the harness."""

from typing import Any

import torch

from algoperf import spec
from algoperf.training.common import data_selection, get_batch_size  # noqa: F401


def wait(params: Any) -> None:
    """Does nothing: on a CPU, PyTorch has finished its work when a call returns."""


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
