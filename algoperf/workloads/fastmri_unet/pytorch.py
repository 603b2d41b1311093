"""Implements the U-Net in PyTorch.

In the names of tensors, B is the batch, C the channels, H the height and W the width.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from algoperf import spec
from algoperf.workloads.fastmri_unet.ssim import WINDOW, ssim
from algoperf.workloads.fastmri_unet.task import INSTANCE_NORM_EPS, LAYER_NORM_EPS, LEAK, UNetConfig
from algoperf.workloads.pytorch import (
    Dropout,
    DropoutModule,
    DropoutRate,
    PyTorchWorkload,
    SequentialWithDropout,
    lecun_normal_,
    masked_losses,
)


def _activation(config: UNetConfig) -> nn.Module:
    return nn.Tanh() if config.use_tanh else nn.LeakyReLU(LEAK)


class ConvBlock(DropoutModule):
    """Applies a 3 x 3 convolution, a norm, the activation and dropout of channels, twice."""

    def __init__(self, config: UNetConfig, inputs: int, width: int) -> None:
        super().__init__()
        self.conv_layers = SequentialWithDropout()
        for channels in (inputs, width):
            self.conv_layers.append(nn.Conv2d(channels, width, 3, padding=1, bias=False))
            if config.use_layer_norm:
                self.conv_layers.append(nn.GroupNorm(1, width, LAYER_NORM_EPS))
            else:
                self.conv_layers.append(nn.InstanceNorm2d(width, INSTANCE_NORM_EPS))
            self.conv_layers.extend([_activation(config), Dropout(whole_channels=True)])

    def forward(self, x_BCHW: Tensor, rate: DropoutRate = 0.0) -> Tensor:
        return self.conv_layers(x_BCHW, rate)


class TransposeConvBlock(nn.Module):
    """Doubles the height and width by a transposed convolution, then normalises and activates."""

    def __init__(self, config: UNetConfig, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.ConvTranspose2d(2 * width, width, 2, stride=2, bias=False),
            nn.InstanceNorm2d(width, INSTANCE_NORM_EPS),
            _activation(config),
        )

    def forward(self, x_BCHW: Tensor) -> Tensor:
        return self.layers(x_BCHW)


class UNet(nn.Module):
    """Halves the image at each level, then doubles it again, joining in each level's features."""

    def __init__(self, config: UNetConfig) -> None:
        super().__init__()
        widths, deepest_first = config.widths, config.widths[::-1]
        down = (ConvBlock(config, *pair) for pair in itertools.pairwise([1, *widths]))
        self.down_sample_layers = nn.ModuleList(down)
        self.conv = ConvBlock(config, widths[-1], 2 * widths[-1])
        *up, last = (ConvBlock(config, 2 * width, width) for width in deepest_first)
        self.up_conv = nn.ModuleList(
            [*up, SequentialWithDropout(last, head := nn.Conv2d(widths[0], 1, 1))]
        )
        self.up_transpose_conv = nn.ModuleList(TransposeConvBlock(config, w) for w in deepest_first)
        for layer in self.modules():
            # As in the benchmark, the fan-in of a transposed kernel counts its output channels.
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                lecun_normal_(layer.weight)
        assert head.bias is not None
        nn.init.zeros_(head.bias)

    def forward(self, x_BHW: Tensor, rate: DropoutRate = 0.0) -> Tensor:
        x_BCHW, skips = x_BHW[:, None], []
        for block in self.down_sample_layers:
            skips.append(block(x_BCHW, rate))
            x_BCHW = F.avg_pool2d(skips[-1], 2)
        x_BCHW = self.conv(x_BCHW, rate)
        for upsample, block in zip(self.up_transpose_conv, self.up_conv, strict=True):
            x_BCHW, skip_BCHW = upsample(x_BCHW), skips.pop()
            rows, columns = (skip_BCHW.shape[axis] - x_BCHW.shape[axis] for axis in (2, 3))
            if rows or columns:
                x_BCHW = F.pad(x_BCHW, (0, columns, 0, rows), "reflect")
            x_BCHW = block(torch.cat([x_BCHW, skip_BCHW], dim=1), rate)
        return x_BCHW[:, 0]


def window_mean(x_BHW: Tensor) -> Tensor:
    """Returns the mean of each SSIM window that lies wholly inside the image."""
    return F.avg_pool2d(x_BHW[:, None], WINDOW, stride=1)[:, 0]


class Workload(PyTorchWorkload):
    """Trains the U-Net on fastMRI in PyTorch, with the mean absolute error as its loss."""

    uses_dropout = True

    def build_model(self) -> nn.Module:
        return UNet(self.task.model)

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        return param_key.startswith(f"up_conv.{self.task.model.num_pool_layers - 1}.1.")

    def loss_fn(
        self,
        label_batch: Tensor,
        logits_batch: Tensor,
        mask_batch: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, Tensor]:
        return masked_losses((logits_batch - label_batch).abs().mean((1, 2)), mask_batch)

    def _output_metrics(self, outputs_BHW: Tensor, batch: spec.Batch) -> dict[str, Tensor]:
        loss_B = self.loss_fn(batch["targets"], outputs_BHW)["per_example"]
        return {"ssim": ssim(outputs_BHW, batch, window_mean), "loss": loss_B}
