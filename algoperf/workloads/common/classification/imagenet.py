"""Defines the task of classifying ImageNet (ILSVRC 2012), with ImageNet-v2 as its test set."""

from dataclasses import dataclass

from algoperf.data.datasets.imagenet import open_imagenet
from algoperf.data.images.transforms import ImageTransform
from algoperf.data.options import DataOptions
from algoperf.data.source import Splits
from algoperf.workloads.common.classification.task import ImageTask
from algoperf.workloads.task import require_positive

TINY_INPUTS = {"center_crop_size": 32, "resize_size": 36}


@dataclass(frozen=True, kw_only=True)
class ImageNetTask(ImageTask):
    """Holds the sizes of ImageNet's splits, and the settings of its crops and augmentation."""

    num_classes: int = 1000
    num_train_examples: int = 1_281_167
    num_validation_examples: int = 50_000
    num_test_examples: int | None = 10_000
    train_mean: float | tuple[float, ...] = (0.485 * 255, 0.456 * 255, 0.406 * 255)
    train_stddev: float | tuple[float, ...] = (0.229 * 255, 0.224 * 255, 0.225 * 255)
    center_crop_size: int = 224
    resize_size: int = 256
    scale_ratio_range: tuple[float, float] = (0.08, 1.0)
    aspect_ratio_range: tuple[float, float] = (0.75, 4 / 3)
    use_randaugment: bool = False
    mixup_alpha: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "center_crop_size", "scale_ratio_range", "aspect_ratio_range")
        if self.resize_size < self.center_crop_size:
            raise ValueError(
                f"resize_size ({self.resize_size}) must be at least center_crop_size "
                f"({self.center_crop_size})"
            )
        if not 0 <= self.mixup_alpha <= 1:
            raise ValueError(f"mixup_alpha is {self.mixup_alpha}, but must be from 0 to 1")

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return self.center_crop_size, self.center_crop_size, 3

    @property
    def train_mixup_alpha(self) -> float:
        return self.mixup_alpha

    def open_splits(self, data: DataOptions) -> Splits:
        transform = ImageTransform(
            crop_size=self.center_crop_size,
            resize_size=self.resize_size,
            scale_range=self.scale_ratio_range,
            aspect_range=self.aspect_ratio_range,
            use_randaugment=self.use_randaugment,
        )
        return open_imagenet(data, transform, self.num_classes)
