"""Provides the helpers that PyTorch submissions import, under the reference's names.

>>> use_ddp, rank, device, gpu_count = pytorch_setup()
>>> use_ddp, rank  # This process was not started by torchrun.
(False, 0)
>>> pytorch_init(use_ddp, rank)
>>> sync_ddp_time(1.5, device)
1.5
"""

from typing import Any

import torch
import torch.distributed as dist
from absl import logging

from algoperf.backends import pytorch
from algoperf.distributed.env import read_launch

__all__ = ["pytorch_init", "pytorch_setup", "sync_ddp_time", "update_batch_norm_fn"]


def pytorch_setup() -> tuple[bool, int, torch.device, int]:
    """Returns (use_ddp, local rank, device, number of GPUs) for this process.

    On a CPU, each of this host's ranks counts as a GPU, because submissions scale their batch size
    by that number. Under torch_xla it is 1. The call changes nothing.
    """
    return pytorch.current().setup()


def pytorch_init(use_pytorch_ddp: bool, rank: int, profiler: Any = None) -> None:
    """Joins the process group of the ranks. Only your own scripts need it: a run has done so.

    Args:
        use_pytorch_ddp: The first result of `pytorch_setup`. If it is false, nothing happens.
        rank: This process's rank. All ranks but 0 log only warnings and errors from then on.
        profiler: This is ignored. The reference has the argument.
    """
    if use_pytorch_ddp:
        read_launch().export()
        pytorch.join_process_group(pytorch_setup()[2])
        if rank != 0:
            logging.set_verbosity(logging.WARNING)


def sync_ddp_time(time: float, device: torch.device) -> float:
    """Returns the largest of the times that the ranks pass in. Every rank must call it.

    Args:
        time: This rank's time.
        device: This rank's device.
    """
    latest = torch.tensor(time, dtype=torch.float64, device=device)
    if dist.is_initialized():
        dist.all_reduce(latest, dist.ReduceOp.MAX)
    return latest.item()


def update_batch_norm_fn(module: Any, update_batch_norm: bool) -> None:
    """Freezes or unfreezes the running statistics of a batch norm layer. Use it with `apply`.

    Args:
        module: Any module. One that is not a batch norm is left alone.
        update_batch_norm: False sets the layer's momentum to 0, and True restores it.

    >>> model = torch.nn.Sequential(torch.nn.BatchNorm1d(4))
    >>> model = model.apply(lambda module: update_batch_norm_fn(module, False))
    >>> model[0].momentum
    0.0
    """
    if hasattr(module, "running_mean") and hasattr(module, "momentum"):
        if update_batch_norm:
            module.momentum = vars(module).pop("_own_momentum", module.momentum)
        else:
            vars(module).setdefault("_own_momentum", module.momentum)
            module.momentum = 0.0
