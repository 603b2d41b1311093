"""Supports PyTorch submissions that only ever ran under torchrun, or on an older PyTorch."""

import contextlib
import functools
import os
import re
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.optim import lr_scheduler

from algoperf.backends.base import Backend
from algoperf.backends.pytorch import PyTorchBackend, join_process_group
from algoperf.compat import patching
from algoperf.compat.source_scan import SourceScan

_NEED_A_GROUP = {"get_rank", "get_world_size", "new_group", "new_subgroups", "init_device_mesh"}
_COLLECTIVE = re.compile(r"(dist|distributed)\.(all_\w+|reduce\w*|broadcast\w*|barrier|gather\w*)")
_TORCHRUN_VARIABLES = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


def prepare(scan: SourceScan, backend: Backend, undo: contextlib.ExitStack) -> None:
    """Restores the names that PyTorch has removed, and imitates torchrun if it is absent."""
    assert isinstance(backend, PyTorchBackend)
    _restore_removed_names(undo)
    if not (backend.group.launch.launcher or backend.is_spmd):
        _stand_in_for_torchrun(scan, backend, undo)


def _restore_removed_names(undo: contextlib.ExitStack) -> None:
    """Restores the private names that PyTorch has removed, and the schedulers' `verbose`."""

    def without_verbose(
        init: Callable[..., None], max_positional: int | None
    ) -> Callable[..., None]:
        @functools.wraps(init)
        def old_init(*arguments: Any, verbose: Any = None, **keywords: Any) -> None:
            init(*arguments[:max_positional], **keywords)

        return old_init

    removed = {"torch.optim.optimizer._dispatch_sqrt": lambda x: x**0.5}
    patching.restore_removed_names(
        {**removed, "torch.optim.optimizer.params_t": Any, **patching.NUMPY}, undo
    )
    for name in lr_scheduler.__all__:
        cls = getattr(lr_scheduler, name)
        max_positional = (
            3 if cls is lr_scheduler.LRScheduler else None
        )  # Subclasses passed `verbose` to the base class by position.
        patching.patch(cls, "__init__", without_verbose(cls.__init__, max_positional), undo)


def _stand_in_for_torchrun(
    scan: SourceScan, backend: PyTorchBackend, undo: contextlib.ExitStack
) -> None:
    """Gives a single process the variables, process group or DDP that the submission uses."""
    names, variables = (
        scan.union_of("names"),
        scan.union_of("variables") & _TORCHRUN_VARIABLES.keys(),
    )
    needs_group = names & _NEED_A_GROUP or any(map(_COLLECTIVE.fullmatch, scan.union_of("dotted")))
    # Once LOCAL_RANK is set, `pytorch_setup()` tells the submission that the model is in DDP.
    backend.uses_ddp = "register_comm_hook" in names or "LOCAL_RANK" in variables
    for name in (_TORCHRUN_VARIABLES.keys() if backend.uses_ddp else variables) - os.environ.keys():
        os.environ[name] = _TORCHRUN_VARIABLES[name]
        undo.callback(os.environ.pop, name, None)
    if (backend.uses_ddp or needs_group) and not dist.is_initialized():
        join_process_group(backend.device, backend.group)
        undo.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
