"""The last stage of image input, which runs on the device: normalisation and mixup.

The formulas are arranged so that fusing a multiply with an add cannot change a bit, which is what
makes batches identical across frameworks and compilers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import numpy as np

from algoperf.data.order import MIXUP_SCALE
from algoperf.spec import Batch, Tensor


class ArrayOps(Protocol):
    """The few operations that frameworks spell differently."""

    def float_images(self, pixels: Tensor) -> Tensor:
        """A float32 copy, with the channels where the framework wants them."""

    def per_channel(self, values: tuple[float, ...]) -> Tensor:
        """A float32 constant that broadcasts against `float_images`."""

    def previous_row(self, array: Tensor) -> Tensor:
        """Each row replaced by the one before it in its batch, cyclically."""

    def one_hot(self, labels: Tensor, num_classes: int) -> Tensor:
        """As float32."""

    def mask(self, flags: Tensor) -> Tensor:
        """Booleans as the framework's submissions expect them."""

    def floats(self, array: Tensor) -> Tensor:
        """As float32."""

    def positions(self, array: Tensor) -> Tensor:
        """The indices along its last axis."""


Finish: TypeAlias = Callable[[ArrayOps, Batch], Batch]


@dataclass(frozen=True, kw_only=True)
class Normalise:
    mean: tuple[float, ...]  # By channel, in the units of the stored pixels.
    stddev: tuple[float, ...]
    num_classes: int

    def __call__(self, ops: ArrayOps, block: Batch) -> Batch:
        """Takes one batch or a block of them, whichever the `ops` are made for."""
        block = dict(block)
        images, scale = ops.float_images(block["inputs"]), 1
        if (weight := block.pop("mixup", None)) is not None:
            # Whole-number weights keep each product and their sum below 2^24, and so exact.
            images, scale = _mix(ops, images, weight[..., None, None, None]), MIXUP_SCALE
            labels = ops.one_hot(block["targets"], self.num_classes)
            block["targets"] = _mix(ops, labels, weight[..., None]) * (1 / MIXUP_SCALE)
        mean = ops.per_channel(tuple(scale * value for value in self.mean))
        inverse = ops.per_channel(tuple(1 / float(np.float32(s)) / scale for s in self.stddev))
        images -= mean  # In place where the framework allows it, which spares two large arrays.
        images *= inverse
        return block | {"inputs": images}


def _mix(ops: ArrayOps, array: Tensor, weight: Tensor) -> Tensor:
    return weight * array + (MIXUP_SCALE - weight) * ops.previous_row(array)
