"""Implements ResNet v1.5 in JAX.

In the names of arrays, B is the batch, H the height, W the width and C the channels.
"""

import functools
import math

from flax import linen as nn
from jax import Array

from algoperf.workloads.common.classification.jax import Classifier
from algoperf.workloads.jax import Pass
from algoperf.workloads.resnet.task import Conv, ResNetConfig


def _conv_norm(
    x: Array, conv: Conv, forward_pass: Pass, *, suffix: str, pad_evenly: bool, scale: float = 1.0
) -> Array:
    """Applies a convolution and a batch norm, whose gain starts at `scale`."""
    x = nn.Conv(
        conv.width,
        (conv.kernel, conv.kernel),
        conv.stride,
        padding=conv.kernel // 2 if pad_evenly else "SAME",
        use_bias=False,
        dtype=forward_pass.dtype,
        name=f"Conv_{suffix}",
    )(x)
    return nn.BatchNorm(
        forward_pass.use_running_average,
        momentum=0.9,
        epsilon=1e-5,
        scale_init=nn.initializers.constant(scale),
        dtype=forward_pass.dtype,
        name=f"BatchNorm_{suffix}",
    )(x)


def _activate(config: ResNetConfig, x: Array) -> Array:
    if config.use_gelu:
        return nn.gelu(x, approximate=True)
    return nn.silu(x) if config.use_silu else nn.relu(x)


class Block(nn.Module):
    """Adds a branch of convolutions to its input, which is projected if the shapes differ."""

    config: ResNetConfig
    branch: tuple[Conv, ...]

    @nn.compact
    def __call__(self, x: Array, forward_pass: Pass) -> Array:
        layer = functools.partial(
            _conv_norm, forward_pass=forward_pass, pad_evenly=self.config.use_pytorch_padding
        )
        *inner, last = self.branch
        y = x
        for number, conv in enumerate(inner):
            y = _activate(self.config, layer(y, conv, suffix=str(number)))
        y = layer(y, last, suffix=str(len(inner)), scale=self.config.bn_init_scale)

        stride = math.prod(conv.stride for conv in self.branch)
        if stride != 1 or last.width != x.shape[-1]:
            x = layer(x, Conv(last.width, 1, stride), suffix="proj")
        return _activate(self.config, x + y)


class ResNet(nn.Module):
    """Returns each image's logits, from a stem, stages of residual blocks and average pooling."""

    config: ResNetConfig
    classes: int

    @nn.compact
    def __call__(self, x_BHWC: Array, forward_pass: Pass) -> Array:
        config = self.config
        x_BHWC = _conv_norm(x_BHWC, config.stem, forward_pass, suffix="init", pad_evenly=True)
        x_BHWC = _activate(config, x_BHWC)
        if config.use_large_stem:
            x_BHWC = nn.max_pool(x_BHWC, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        prefix = "BottleneckResNetBlock" if config.use_bottleneck else "ResNetBlock"
        for number, branch in enumerate(branch for stage in config.stages() for branch in stage):
            x_BHWC = Block(config, branch, name=f"{prefix}_{number}")(x_BHWC, forward_pass)
        head = nn.Dense(
            self.classes, kernel_init=nn.initializers.normal(0.01), dtype=forward_pass.dtype
        )
        return head(x_BHWC.mean((1, 2)))


class Workload(Classifier):
    """Trains a ResNet in JAX."""

    output_layer = "Dense_0"

    def build_model(self) -> nn.Module:
        return ResNet(self.task.model, self.task.num_classes)
