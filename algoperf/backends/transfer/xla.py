"""Brings batches to the devices of torch_xla, sharded as --spmd_sharding asks."""

from typing import Any

import torch
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
from torch import Tensor

from algoperf import spec
from algoperf.backends.transfer.base import DeviceTransfer
from algoperf.backends.transfer.pytorch import PyTorchArrayOps, to_batch_dtype
from algoperf.data.pipeline.batches import DevicePreprocess
from algoperf.data.source import Arrays

# The mesh axis along which each axis of an image is split, with its channels last or first.
_BHWC, _BCHW = ("batch", "rows", "columns", None), ("batch", None, "rows", "columns")


class XlaTransfer(DeviceTransfer):
    """Sends blocks of one batch, whose preprocessing joins the program of the step.

    Images are split over `image_mesh`, and all other arrays by rows over `row_mesh`.
    """

    is_lazy = True

    def __init__(
        self,
        device: torch.device,
        image_mesh: xs.Mesh,
        row_mesh: xs.Mesh,
        preprocess: DevicePreprocess | None,
        *,
        is_multi_process: bool,
    ) -> None:
        self._device = device
        self._image_mesh, self._row_mesh = image_mesh, row_mesh
        self._preprocess = preprocess
        self._is_multi_process = is_multi_process
        self._ops = PyTorchArrayOps(device, row_axis=0)

    def send(self, block: Arrays) -> spec.Batch:
        batch = {}
        for name, (array,) in block.items():
            tensor = to_batch_dtype(torch.from_numpy(array))
            mesh, axes = self._partition(name, tensor, _BHWC if self._preprocess else _BCHW)
            sharding = xs.ShardingSpec(mesh, axes, minibatch=self._is_multi_process)
            (batch[name],) = xm.send_cpu_data_to_device(tensor, self._device, sharding)
        return batch

    def finish(self, sent: spec.Batch) -> list[spec.Batch]:
        batch = self._preprocess(self._ops, sent) if self._preprocess else sent
        for name, tensor in batch.items():
            if tensor is not sent.get(name):
                xs.mark_sharding(tensor, *self._partition(name, tensor, _BCHW))
        return [batch]

    def _partition(self, name: str, tensor: Tensor, image_axes: Any) -> tuple[xs.Mesh, Any]:
        """Returns the mesh and the partition spec for one array of a batch.

        The spec must have an entry for each axis, or torch_xla silently leaves the array whole.
        """
        if name == "inputs" and tensor.ndim == 4:
            return self._image_mesh, image_axes
        return self._row_mesh, ("batch", *[None] * (tensor.ndim - 1))
