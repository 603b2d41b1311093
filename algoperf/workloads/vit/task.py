"""Defines the model's config, and the tasks that train a Vision Transformer."""

from dataclasses import dataclass
from typing import Any

from algoperf import rules
from algoperf.workloads.common.classification.imagenet import TINY_INPUTS, ImageNetTask
from algoperf.workloads.common.classification.small import FashionMnistTask
from algoperf.workloads.task import require_positive, variants

LAYER_NORM_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class ViTConfig:
    """Holds the sizes and switches of a Vision Transformer. The defaults are those of ViT-S/16."""

    width: int = 384
    depth: int = 12
    num_heads: int = 6
    mlp_width: int = 1536
    patch_size: int = 16
    use_glu: bool = False
    use_post_layer_norm: bool = False
    use_map: bool = False  # If true, the tokens are pooled by attention, and not averaged.

    def __post_init__(self) -> None:
        require_positive(self, "width", "depth", "num_heads", "mlp_width", "patch_size")
        if self.width < 8 or self.width % 4 or self.width % self.num_heads:
            raise ValueError(
                f"width is {self.width}, but must be at least 8, and a multiple of both 4 and "
                f"num_heads ({self.num_heads})"
            )


@dataclass(frozen=True, kw_only=True)
class ViTTask(ImageNetTask):
    """Extends the ImageNet task, to turn on RandAugment and mixup."""

    use_randaugment: bool = True
    mixup_alpha: float = 0.2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.center_crop_size < self.model.patch_size:
            raise ValueError(
                f"center_crop_size is {self.center_crop_size}, but must be at least patch_size "
                f"({self.model.patch_size})"
            )


_TINY = {"width": 32, "depth": 2, "num_heads": 2, "mlp_width": 64, "patch_size": 8}
_VARIANTS: dict[str, dict[str, Any]] = {
    "imagenet_vit": {},
    "imagenet_vit_glu": {"use_glu": True},
    "imagenet_vit_post_ln": {"use_post_layer_norm": True},
    "imagenet_vit_map": {"use_map": True},
}

TASKS = variants(
    ViTTask,
    ViTConfig(),
    _VARIANTS,
    eval_batch_size=2048,
    step_hint_batch_size=1024,
    tiny=_TINY | TINY_INPUTS,
)
TASKS["fashion_mnist_vit"] = FashionMnistTask(
    **rules.load().workloads["fashion_mnist_vit"],
    model=ViTConfig(width=64, depth=2, num_heads=4, mlp_width=128, patch_size=7),
    eval_batch_size=500,
    step_hint_batch_size=64,
    tiny=_TINY | {"patch_size": 7},
)
