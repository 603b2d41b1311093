"""Brings batches to a CPU or a CUDA device under PyTorch."""

from typing import TypeAlias

import torch
from torch import Tensor

from algoperf import spec
from algoperf.backends.transfer.base import DeviceTransfer, cut_into_batches
from algoperf.data.pipeline.batches import DevicePreprocess
from algoperf.data.source import Arrays

# A block on its way to the device, and on CUDA the event that marks its arrival.
_Sent: TypeAlias = tuple[dict[str, Tensor], torch.Event | None]

# PyTorch wants its labels as int64, and both frameworks compute in float32.
_BATCH_DTYPES = {torch.int32: torch.int64, torch.float64: torch.float32}


def to_batch_dtype(tensor: Tensor) -> Tensor:
    """Casts int32 to int64 and float64 to float32, and leaves other types as they are."""
    return tensor.to(_BATCH_DTYPES.get(tensor.dtype, tensor.dtype))


class PyTorchTransfer(DeviceTransfer):
    """Copies and preprocesses a whole block at once, and then cuts it into batches."""

    def __init__(self, device: torch.device, preprocess: DevicePreprocess | None) -> None:
        self._device = device
        self._preprocess = preprocess
        self._ops = PyTorchArrayOps(device, row_axis=1)
        # On a stream of its own, a copy overlaps with the steps that are already queued.
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def send(self, block: Arrays) -> _Sent:
        tensors = {name: torch.from_numpy(array) for name, array in block.items()}
        if self._copy_stream is None:
            return tensors, None
        with torch.cuda.device(self._device), torch.cuda.stream(self._copy_stream):
            tensors = {
                name: tensor.pin_memory().to(self._device, non_blocking=True)
                for name, tensor in tensors.items()
            }
            return tensors, self._copy_stream.record_event()

    def finish(self, sent: _Sent) -> list[spec.Batch]:
        block, arrival = sent
        if arrival is not None:
            main_stream = torch.cuda.current_stream(self._device)
            main_stream.wait_event(arrival)
            for tensor in block.values():
                # Without this, the next copy could reuse the memory while a step still reads it.
                tensor.record_stream(main_stream)
        block = {name: to_batch_dtype(tensor) for name, tensor in block.items()}
        if self._preprocess:
            block = self._preprocess(self._ops, block)
        # Plain views share a version counter, so that an in-place change to one batch would break
        # the backward pass of another. `.data` gives each view its own.
        batches = cut_into_batches(block)
        return [{name: view.data for name, view in batch.items()} for batch in batches]


class PyTorchArrayOps:
    """Implements `ArrayOps` for a block of K batches, or for one batch if `row_axis` is 0."""

    def __init__(self, device: torch.device, row_axis: int) -> None:
        self._device = device
        self._row_axis = row_axis
        self._constants: dict[tuple[float, ...], Tensor] = {}

    def float_images(self, pixels_KBHWC: Tensor) -> Tensor:
        pixels_KBCHW = pixels_KBHWC.movedim(-1, -3)
        images_KBCHW = torch.empty(pixels_KBCHW.shape, dtype=torch.float32, device=self._device)
        return images_KBCHW.copy_(pixels_KBCHW)

    def per_channel(self, values: tuple[float, ...]) -> Tensor:
        # The constants are cached, because sending one to a CUDA device waits for that device.
        if values not in self._constants:
            constant = torch.tensor(values, dtype=torch.float32)[:, None, None]
            self._constants[values] = constant.to(self._device)
        return self._constants[values]

    def previous_row(self, array: Tensor) -> Tensor:
        return array.roll(1, dims=self._row_axis)

    def one_hot(self, labels: Tensor, num_classes: int) -> Tensor:
        return (labels[..., None] == torch.arange(num_classes, device=self._device)).float()

    def mask(self, flags: Tensor) -> Tensor:
        return flags

    def floats(self, array: Tensor) -> Tensor:
        return array.float()

    def positions(self, array: Tensor) -> Tensor:
        return torch.arange(array.shape[-1], device=self._device)
