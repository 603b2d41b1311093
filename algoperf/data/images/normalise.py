"""Normalises images and applies mixup. This last stage of image input runs on the device.

The formulas are arranged so that fusing a multiply with an add cannot change a bit. That is what
makes the batches identical across frameworks and compilers.
"""

from dataclasses import dataclass

import numpy as np

from algoperf.data.pipeline.batches import ArrayOps
from algoperf.data.pipeline.samplers import MIXUP_SCALE
from algoperf.spec import Batch, Tensor


@dataclass(frozen=True, kw_only=True)
class Normalise:
    """Turns uint8 images into normalised floats, after blending them if the batch has `mixup`."""

    mean: tuple[float, ...]  # One value for each channel, in the units of the stored pixels.
    stddev: tuple[float, ...]
    num_classes: int

    def __call__(self, ops: ArrayOps, block: Batch) -> Batch:
        """Returns the finished batch, or block of batches if that is what `ops` is made for."""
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
    """Returns the blend of each row with the one before it, multiplied by `MIXUP_SCALE`."""
    return weight * array + (MIXUP_SCALE - weight) * ops.previous_row(array)
