"""Defines the task, the model's config and the variants of `fastmri`."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from algoperf import spec
from algoperf.data.datasets import fastmri, fastmri_kspace
from algoperf.data.options import DataOptions
from algoperf.data.pipeline import rng
from algoperf.data.pipeline.samplers import Epochs
from algoperf.data.pipeline.shuffling import EpochSampler, shuffle_buffer
from algoperf.data.pipeline.stream import Stream
from algoperf.data.source import Source, Splits
from algoperf.workloads.fastmri_unet.ssim import WINDOW
from algoperf.workloads.task import Task, require_metric, require_positive, variants

INSTANCE_NORM_EPS, LAYER_NORM_EPS, LEAK = 1e-5, 1e-6, 0.2

# These are the sizes of the shuffle buffers: in batches for training, and in slices for eval_train.
_SHUFFLE_BUFFER_BATCHES, _EVAL_TRAIN_BUFFER_SIZE = 16, 4096


@dataclass(frozen=True, kw_only=True)
class UNetConfig:
    """Holds the sizes and switches of the U-Net. The defaults are those of `fastmri`."""

    num_channels: int = 32
    num_pool_layers: int = 4
    use_tanh: bool = False
    use_layer_norm: bool = False

    def __post_init__(self) -> None:
        require_positive(self, "num_channels", "num_pool_layers")

    @property
    def widths(self) -> list[int]:
        """Returns the channels of each level from the top. The middle block has twice the last."""
        return [self.num_channels << level for level in range(self.num_pool_layers)]

    @property
    def smallest_image(self) -> int:
        """Returns the smallest image size that the pooling layers and the SSIM window allow."""
        return max(WINDOW, 2 << self.num_pool_layers)


@dataclass(frozen=True, kw_only=True)
class FastMriTask(Task):
    """Reads the slices of fastMRI's knee scans, and measures the SSIM and the loss."""

    higher_is_better: bool = True
    loss_type: spec.LossType = spec.LossType.MEAN_ABSOLUTE_ERROR
    num_train_examples: int = fastmri.TRAIN_SLICES
    num_validation_examples: int = fastmri.VALIDATION_SLICES
    num_test_examples: int | None = fastmri.TEST_SLICES
    eval_batch_size: int = 256
    image_size: int = fastmri.IMAGE_SIZE

    def __post_init__(self) -> None:
        super().__post_init__()
        require_metric(self, "ssim", "loss")
        if not self.model.smallest_image <= self.image_size <= fastmri.IMAGE_SIZE:
            raise ValueError(
                f"image_size is {self.image_size}, but with this num_pool_layers must be from "
                f"{self.model.smallest_image} to {fastmri.IMAGE_SIZE}"
            )

    def settings(self) -> dict[str, Any]:
        """Adds the two fixed settings of the undersampling, which the reference's class has."""
        return super().settings() | {
            "center_fractions": (fastmri_kspace.CENTER_FRACTION,),
            "accelerations": (fastmri_kspace.ACCELERATION,),
        }

    def open_splits(self, data: DataOptions) -> Splits:
        return fastmri.open_fastmri(data, self.image_size, self.model.smallest_image)

    def fake_splits(self) -> Splits:
        return self.splits_from(functools.partial(fastmri.fake_fastmri, image_size=self.image_size))

    def eval_train(self, train: Source, count: int) -> Source:
        """Returns the first `count` slices to come out of a shuffle buffer, in stored order."""
        seed = rng.derive_seed("eval_train")
        head = shuffle_buffer(np.arange(len(train)), _EVAL_TRAIN_BUFFER_SIZE, seed)[:count]
        return train.select(np.sort(head))

    def train_stream(self, train: Source, batch_size: int, seed: int, devices: int = 1) -> Stream:
        """Returns the training batches, which come through a small shuffle buffer.

        The volumes enter it in the same order in every epoch. Each slice keeps its undersampling
        mask for the whole trial.
        """
        buffer_size = _SHUFFLE_BUFFER_BATCHES * batch_size
        epoch = functools.partial(shuffle_buffer, np.arange(len(train)), buffer_size)
        mask_seed = rng.derive_seed(seed, "masks")
        sampler = EpochSampler(Epochs(epoch, len(train), seed), batch_size, mask_seed)
        return Stream(source=train, sampler=sampler)


_VARIANTS: dict[str, dict[str, Any]] = {
    "fastmri": {},
    "fastmri_model_size": {"num_channels": 64, "num_pool_layers": 3},
    "fastmri_tanh": {"use_tanh": True},
    "fastmri_layernorm": {"use_layer_norm": True},
}

TASKS = variants(
    FastMriTask,
    UNetConfig(),
    _VARIANTS,
    step_hint_batch_size=32,
    tiny={"num_channels": 4, "num_pool_layers": 1, "image_size": 32},
)
