"""Gives a lone process what submissions that were only ever run under torchrun take for granted."""

import contextlib
import os

import torch.distributed as dist

from algoperf.backends.base import Backend
from algoperf.backends.pytorch import PyTorchBackend, join_process_group
from algoperf.compat.survey import Survey

_NEED_A_GROUP = {"get_rank", "get_world_size", "new_group", "new_subgroups", "init_device_mesh"}
_VARIABLES = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


def prepare(found: Survey, backend: Backend, is_old: bool, undo: contextlib.ExitStack) -> None:
    assert isinstance(backend, PyTorchBackend)
    if backend.team.launch.launcher or backend.is_spmd:
        return
    names, variables = found.all_of("names"), found.all_of("variables") & _VARIABLES.keys()
    # LOCAL_RANK is what makes `pytorch_setup()` promise DDP.
    backend.uses_ddp = "register_comm_hook" in names or "LOCAL_RANK" in variables
    for name in (_VARIABLES.keys() if backend.uses_ddp else variables) - os.environ.keys():
        os.environ[name] = _VARIABLES[name]
        undo.callback(os.environ.pop, name, None)
    if (backend.uses_ddp or names & _NEED_A_GROUP) and not dist.is_initialized():
        join_process_group(backend.device, backend.team)
        undo.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
