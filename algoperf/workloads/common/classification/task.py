"""Defines what all tasks of image classification have in common."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from algoperf import spec
from algoperf.data.images.normalise import Normalise
from algoperf.data.pipeline import rng
from algoperf.data.source import Arrays, ArraySource, Selection, Source, Splits
from algoperf.errors import UsageError
from algoperf.workloads.task import Task, require_metric, require_positive

FAKE_IMAGES = 64


@dataclass(frozen=True, kw_only=True)
class ImageTask(Task):
    """Serves as the base class of the tasks that classify images.

    Its sources give "inputs" as uint8 [height, width, channels], and "targets" as integers. The
    images are normalised on the device.
    """

    image_shape: ClassVar[tuple[int, int, int]]
    # The factor on train_mean and train_stddev. It is 255 if they are given for pixels in 0..1.
    pixel_unit: ClassVar[int] = 1

    target_metric_name: str = "accuracy"
    higher_is_better: bool = True
    loss_type: spec.LossType = spec.LossType.SOFTMAX_CROSS_ENTROPY
    num_classes: int
    train_mean: float | tuple[float, ...]
    train_stddev: float | tuple[float, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "num_classes", "train_stddev")
        require_metric(self, "accuracy", "loss")
        if {np.size(self.train_mean), np.size(self.train_stddev)} - {1, self.input_shape[-1]}:
            raise ValueError(
                f"train_mean is {self.train_mean} and train_stddev is {self.train_stddev}, but "
                "they need one value, or one for each channel"
            )

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return self.image_shape

    @property
    def finish(self) -> Normalise:
        mean, stddev = (
            tuple((self.pixel_unit * np.ravel(values)).tolist())
            for values in (self.train_mean, self.train_stddev)
        )
        return Normalise(mean=mean, stddev=stddev, num_classes=self.num_classes)

    def fake_splits(self) -> Splits:
        return self.splits_from(self._fake)

    def _fake(self, split: str, count: int) -> Source:
        """Returns a few images of noise with random labels, repeated to `count` examples.

        The splits share no images, so what a model learns from one is of no use on another.
        """
        values = FAKE_IMAGES * int(np.prod(self.input_shape))
        noise = rng.hashes(rng.derive_seed("fake", split), np.arange(values // 8))
        images = noise.astype("<u8").view(np.uint8).reshape(FAKE_IMAGES, *self.input_shape)
        labels = rng.hashes(rng.derive_seed("fake labels", split), np.arange(FAKE_IMAGES))
        targets = (labels % np.uint64(self.num_classes)).astype(np.int32)
        pool = ArraySource({"inputs": images, "targets": targets})
        return Selection(pool, np.arange(count) % FAKE_IMAGES)

    def check_examples(self, examples: Arrays, origin: object) -> Arrays:
        """Returns the examples, or raises UsageError if their shape or labels do not fit."""
        shape, labels = examples["inputs"].shape[1:], examples["targets"]
        if shape != self.input_shape:
            raise UsageError(
                f"The images in {origin} have the shape {shape}, where this workload needs "
                f"{self.input_shape}. Check --data_dir."
            )
        if not len(labels) or labels.min() < 0 or labels.max() >= self.num_classes:
            raise UsageError(
                f"The labels in {origin} are not all in 0..{self.num_classes - 1}. "
                "Check --data_dir."
            )
        return examples
