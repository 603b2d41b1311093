"""Implements ResNet v1.5 in PyTorch, with torchvision's parameter names.

In the names of tensors, B is the batch, C the channels, H the height and W the width.
"""

import collections
import math

from torch import Tensor, nn

from algoperf.workloads.common.classification.pytorch import Classifier
from algoperf.workloads.pytorch import HasFastMode, lecun_normal_
from algoperf.workloads.resnet.task import Conv, ResNetConfig


def _conv(channels: int, conv: Conv) -> nn.Conv2d:
    layer = nn.Conv2d(channels, conv.width, conv.kernel, conv.stride, conv.kernel // 2, bias=False)
    lecun_normal_(layer.weight)
    return layer


def _activation(config: ResNetConfig) -> nn.Module:
    if config.use_gelu:
        return nn.GELU(approximate="tanh")
    return nn.SiLU() if config.use_silu else nn.ReLU(inplace=True)


class Block(nn.Module):
    """Adds a branch of convolutions to its input, which is projected if the shapes differ."""

    def __init__(self, config: ResNetConfig, channels: int, branch: tuple[Conv, ...]) -> None:
        super().__init__()
        self.depth = len(branch)
        self.act = _activation(config)
        width = channels
        for number, conv in enumerate(branch, 1):
            norm = nn.BatchNorm2d(conv.width)
            self.add_module(f"conv{number}", _conv(width, conv))
            self.add_module(f"bn{number}", norm)
            width = conv.width
        nn.init.constant_(norm.weight, config.bn_init_scale)

        stride = math.prod(conv.stride for conv in branch)
        self.downsample: nn.Module = nn.Identity()
        if stride != 1 or width != channels:
            layers = {"conv": _conv(channels, Conv(width, 1, stride)), "bn": nn.BatchNorm2d(width)}
            self.downsample = nn.Sequential(collections.OrderedDict(layers))

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y))
            if number < self.depth:
                y = self.act(y)
        return self.act(y.add_(self.downsample(x)))


class ResNet(HasFastMode):
    """Returns each image's logits, from a stem, stages of residual blocks and average pooling."""

    def __init__(self, config: ResNetConfig, channels: int, classes: int) -> None:
        super().__init__()
        self.num_stages = len(config.stage_sizes)
        self.conv1 = _conv(channels, config.stem)
        self.bn1 = nn.BatchNorm2d(config.width)
        self.act = _activation(config)
        self.maxpool = nn.MaxPool2d(3, 2, padding=1) if config.use_large_stem else nn.Identity()
        channels = config.width
        for number, branches in enumerate(config.stages(), 1):
            stage = nn.Sequential()
            for branch in branches:
                stage.append(Block(config, channels, branch))
                channels = branch[-1].width
            self.add_module(f"layer{number}", stage)
        self.fc = nn.Linear(channels, classes)
        nn.init.normal_(self.fc.weight, std=0.01)
        nn.init.zeros_(self.fc.bias)

    def forward(self, x_BCHW: Tensor) -> Tensor:
        x_BCHW = self.maxpool(self.act(self.bn1(self.conv1(self.for_convolutions(x_BCHW)))))
        for number in range(1, self.num_stages + 1):
            x_BCHW = getattr(self, f"layer{number}")(x_BCHW)
        return self.fc(x_BCHW.mean((2, 3)))


class Workload(Classifier):
    """Trains a ResNet in PyTorch."""

    output_layer = "fc"

    def build_model(self) -> nn.Module:
        return ResNet(self.task.model, self.task.input_shape[-1], self.task.num_classes)
