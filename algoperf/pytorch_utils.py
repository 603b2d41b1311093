"""Helpers that PyTorch submissions import by name."""

from typing import Any

import torch
import torch.distributed as dist
from absl import logging

from algoperf.backends import pytorch
from algoperf.distributed.env import read_launch


def pytorch_setup() -> tuple[bool, int, torch.device, int]:
    """(use_ddp, local rank, device, number of GPUs). Changes nothing."""
    return pytorch.current().setup()


def pytorch_init(use_pytorch_ddp: bool, rank: int, profiler: Any = None) -> None:
    """Joins the ranks' process group. For scripts of your own: a run has done this already."""
    if use_pytorch_ddp:
        read_launch().export()
        pytorch.join_process_group(pytorch_setup()[2])
        if rank != 0:
            logging.set_verbosity(logging.WARNING)


def sync_ddp_time(time: float, device: torch.device) -> float:
    """The largest of the ranks' times."""
    latest = torch.tensor(time, dtype=torch.float64, device=device)
    if dist.is_initialized():
        dist.all_reduce(latest, dist.ReduceOp.MAX)
    return latest.item()


def update_batch_norm_fn(module: Any, update_batch_norm: bool) -> None:
    """For `Module.apply`: False sets a batch norm's momentum to 0, and True puts it back."""
    if hasattr(module, "running_mean") and hasattr(module, "momentum"):
        if update_batch_norm:
            module.momentum = vars(module).pop("_own_momentum", module.momentum)
        else:
            vars(module).setdefault("_own_momentum", module.momentum)
            module.momentum = 0.0
