"""Saves how each XLA tensor is sharded, because that decides in which order XLA sums."""

import math
import re
from typing import Any

import numpy as np
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import Tensor

from algoperf.backends.serialization.pytorch import PyTorchSaver


class XlaSaver(PyTorchSaver):
    """Saves tensors as `PyTorchSaver` does, and restores their sharding as well."""

    def _sharding_of(self, tensor: Tensor) -> tuple[Any, ...] | None:
        """Returns the number of tiles along each axis, and the device of each tile.

        If tiles are replicated, a last number counts the copies. An unsplit tensor gives None.
        """
        text = torch_xla._XLAC._get_xla_sharding_spec(tensor) if tensor.device.type == "xla" else ""
        # The text is like {devices=[2,1,2]0,2,1,3 last_tile_dim_replicate}. In place of the list of
        # devices it may have a transposed grid, such as <=[2,2]T(1,0).
        form = r"devices=\[([\d,]+)\](?:([\d,]+)|<=\[([\d,]+)\](?:T\(([\d,]+)\))?)"
        if not (match := re.search(form, text)):
            return None
        tiles, devices, grid, order = (
            tuple(map(int, re.findall(r"\d+", g or ""))) for g in match.groups()
        )
        if grid:
            numbers = np.arange(math.prod(grid)).reshape(grid)
            devices = tuple(numbers.transpose(order or range(len(grid))).ravel().tolist())
        return tiles, devices

    def _shard(self, tensor: Tensor, sharding: tuple[Any, ...] | None) -> Tensor:
        if sharding and len(sharding[1]) == xr.global_runtime_device_count():
            mesh = xs.Mesh(np.array(sharding[1]), sharding[0])
            xs.mark_sharding(tensor, mesh, tuple(range(tensor.ndim)))
        return tensor
