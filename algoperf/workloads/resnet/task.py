"""Defines the model's config, and the tasks that train a ResNet."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from algoperf import rules
from algoperf.workloads.common.classification.imagenet import TINY_INPUTS, ImageNetTask
from algoperf.workloads.common.classification.small import CifarTask, FashionMnistTask
from algoperf.workloads.task import require_positive, variants


class Conv(NamedTuple):
    """Describes a square convolution by its output channels, kernel size and stride."""

    width: int
    kernel: int
    stride: int


@dataclass(frozen=True, kw_only=True)
class ResNetConfig:
    """Holds the sizes and switches of a ResNet, and lays out its convolutions."""

    stage_sizes: tuple[int, ...]  # The number of blocks in each stage.
    width: int = 64  # The channels of the first stage. Each later stage has twice as many.
    use_bottleneck: bool
    use_large_stem: bool  # A 7x7 convolution and a max-pool, which together divide the size by 4.
    stem_stride: int = 1  # Only the small stem, a 3x3 convolution, uses this.
    use_silu: bool = False
    use_gelu: bool = False
    bn_init_scale: float = 0.0  # The initial gain of the last batch norm in each branch.
    # JAX pads strided convolutions only below and to the right. This makes it pad like PyTorch,
    # on all sides, so that weights can move between the two.
    use_pytorch_padding: bool = False

    def __post_init__(self) -> None:
        require_positive(self, "stage_sizes", "width", "stem_stride")
        if self.use_silu and self.use_gelu:
            raise ValueError("use_silu and use_gelu cannot both be true")

    @property
    def stem(self) -> Conv:
        return (
            Conv(self.width, 7, 2) if self.use_large_stem else Conv(self.width, 3, self.stem_stride)
        )

    def stages(self) -> Iterator[list[tuple[Conv, ...]]]:
        """Yields a list for each stage, with the convolutions of each of its blocks' branches."""
        for stage, blocks in enumerate(self.stage_sizes):
            strides = [2 if stage else 1] + [1] * (blocks - 1)
            yield [self._branch(self.width * 2**stage, stride) for stride in strides]

    def _branch(self, width: int, stride: int) -> tuple[Conv, ...]:
        if self.use_bottleneck:
            return Conv(width, 1, 1), Conv(width, 3, stride), Conv(4 * width, 1, 1)
        return Conv(width, 3, stride), Conv(width, 3, 1)


RESNET_18 = ResNetConfig(stage_sizes=(2, 2, 2, 2), use_bottleneck=False, use_large_stem=False)
RESNET_8 = replace(RESNET_18, stage_sizes=(1, 1, 1), width=16, stem_stride=2)
RESNET_50 = ResNetConfig(stage_sizes=(3, 4, 6, 3), use_bottleneck=True, use_large_stem=True)

_TINY = {"stage_sizes": (1, 1), "width": 8}
_VARIANTS: dict[str, dict[str, Any]] = {
    "imagenet_resnet": {},
    "imagenet_resnet_silu": {"use_silu": True},
    "imagenet_resnet_gelu": {"use_gelu": True},
    "imagenet_resnet_large_bn_init": {"bn_init_scale": 8.0},
}

TASKS = {
    "cifar": CifarTask(
        **rules.load().workloads["cifar"], model=RESNET_18, batch_size_name="cifar", tiny=_TINY
    ),
    "fashion_mnist_resnet": FashionMnistTask(
        **rules.load().workloads["fashion_mnist_resnet"],
        model=RESNET_8,
        eval_batch_size=500,
        step_hint_batch_size=64,
        tiny=_TINY,
    ),
    **variants(
        ImageNetTask,
        RESNET_50,
        _VARIANTS,
        eval_batch_size=1024,
        step_hint_batch_size=1024,
        tiny=_TINY | TINY_INPUTS,
    ),
}
