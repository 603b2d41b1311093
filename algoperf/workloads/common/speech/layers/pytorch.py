"""Implements the layers that both speech models use, in PyTorch.

In the names of tensors, B is the batch, N the audio samples, T the frames, W the samples of one
frame, K the frequencies, F the mel bands and D the model's width. `valid` is 1 on data and 0 on
padding, and `paddings` is the opposite.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from algoperf.workloads.common.speech import features
from algoperf.workloads.common.speech.task import (
    BATCH_NORM_EPS,
    BATCH_NORM_MOMENTUM,
    LAYER_NORM_EPS,
    SpeechConfig,
)

Pair: TypeAlias = tuple[Tensor, Tensor]  # Values, and their paddings.
Activation: TypeAlias = Callable[[Tensor], Tensor]


def dense(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def recur(step: Callable[..., Tensor], state: Tensor, xs: Tensor, fixed: Tensor) -> Tensor:
    """Runs `state = step(state, x, fixed)` for each x in `xs`, and returns the stacked states.

    Under XLA this becomes one loop in the program, so `step` may use no tensors but its arguments.
    """
    if xs.device.type == "xla":
        from algoperf.workloads.common.speech.layers.xla import Recurrence

        return Recurrence.apply(step, state, xs, fixed)
    return torch.stack([state := step(state, x, fixed) for x in xs])


def power_by_products(x_BTW: Tensor) -> Tensor:
    """Returns the power spectrum by matrix products, for torch_xla, which has no FFT.

    A TPU rounds each factor to 8 bits, which would drown the quiet bands. So each factor is split
    into its top bits and a remainder, and three of the four partial products are added.
    """

    def top_bits(x: Tensor) -> Tensor:
        return (scaled := x * (2**16 + 1)) - (scaled - x)  # Veltkamp's method.

    size, steps = features.FFT_SIZE, torch.arange(features.FFT_SIZE, device=x_BTW.device)
    angles_WK = steps[: x_BTW.shape[-1], None] * steps[: size // 2 + 1] % size * (math.tau / size)
    waves = torch.cat([angles_WK.cos(), angles_WK.sin()], dim=1)
    x_top, waves_top = top_bits(x_BTW), top_bits(waves)
    products = x_top @ waves_top + x_top @ (waves - waves_top) + (x_BTW - x_top) @ waves
    return products.square().unflatten(-1, (2, -1)).sum(-2)


class FrontEnd(nn.Module):
    """Turns audio into log-mel features, and applies SpecAugment in training.

    It computes in float32 under any precision, because a spectrum has a wide range.
    """

    def __init__(self, config: SpeechConfig) -> None:
        super().__init__()
        self.mask_counts = config.mask_counts
        for name, values in features.constants().items():
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def forward(self, audio_BN: Tensor, paddings_BN: Tensor) -> Pair:
        power = power_by_products if (device := audio_BN.device.type) == "xla" else None
        with torch.autocast(device, enabled=False):
            x_BTF, paddings_BT = features.log_mel(
                torch, self._buffers, audio_BN, paddings_BN, power
            )
        if self.training and self.mask_counts:
            draws = (torch.rand(2, len(x_BTF), n, device=x_BTF.device) for n in self.mask_counts)
            x_BTF = features.spec_augment(torch, x_BTF, paddings_BT, *draws)
        return x_BTF, paddings_BT


class Halving(nn.Module):
    """Applies a 3 x 3 convolution of stride 2, with TensorFlow's "SAME" padding."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.kernel = nn.Parameter(nn.init.xavier_uniform_(torch.empty(width, inputs, 3, 3)))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x_BDTF: Tensor) -> Tensor:
        frames, bands = x_BDTF.shape[2:]
        return F.conv2d(F.pad(x_BDTF, (bands % 2, 1, frames % 2, 1)), self.kernel, self.bias, 2)


class Subsample(nn.Module):
    """Reduces the frames to a quarter with two strided convolutions, then projects to `width`.

    The benchmark's two models give that projection different names, hence `dense_name`.
    """

    def __init__(self, width: int, activation: Activation, dense_name: str) -> None:
        super().__init__()
        self.activation, self.dense_name = activation, dense_name
        self.conv1, self.conv2 = Halving(1, width), Halving(width, width)
        self.add_module(dense_name, dense(features.BANDS // 4 * width, width))

    def forward(self, x_BTF: Tensor, paddings_BT: Tensor) -> Pair:
        x_BDTF = x_BTF[:, None]
        for conv in (self.conv1, self.conv2):
            x_BDTF, paddings_BT = self.activation(conv(x_BDTF)), paddings_BT[:, ::2]
            x_BDTF = x_BDTF * (1 - paddings_BT[:, None, :, None]).to(x_BDTF.dtype)
        return getattr(self, self.dense_name)(x_BDTF.permute(0, 2, 3, 1).flatten(2)), paddings_BT


class LayerNorm(nn.Module):
    """Normalises each frame over its features, in float32.

    The gain is 1 + scale, so weight decay pulls it towards 1.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale, self.bias = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x_BTD: Tensor) -> Tensor:
        return F.layer_norm(
            x_BTD.float(), self.bias.shape, 1 + self.scale, self.bias, LAYER_NORM_EPS
        )


class BatchNorm(nn.Module):
    """Normalises each feature over the frames of the batch that are not padding.

    Each rank uses only its own examples, unless `over_ranks` is set. Either way, the running
    statistics are averaged over the ranks, so that all ranks evaluate the same model.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int, scale_name: str, over_ranks: bool) -> None:
        super().__init__()
        self.scale_name, self.over_ranks = scale_name, over_ranks
        self.momentum, self.track_running_stats = BATCH_NORM_MOMENTUM, True
        self.register_parameter(scale_name, nn.Parameter(torch.zeros(width)))
        self.bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))

    def forward(self, x_BTD: Tensor, valid_BT1: Tensor) -> Tensor:
        x_BTD, mean_D, var_D = x_BTD.float(), self.running_mean, self.running_var
        if self.training:
            mean_D = self._mean(x_BTD, valid_BT1)
            var_D = self._mean((x_BTD - mean_D).square(), valid_BT1)
            if self.track_running_stats:
                self._track(torch.stack([mean_D, var_D]).detach())
        gain_D = (1 + getattr(self, self.scale_name)) * torch.rsqrt(var_D + BATCH_NORM_EPS)
        return ((x_BTD - mean_D) * gain_D + self.bias) * valid_BT1

    def _mean(self, x_BTD: Tensor, valid_BT1: Tensor) -> Tensor:
        """Returns each feature's mean over the frames that are not padding."""
        totals = torch.cat([(x_BTD * valid_BT1).sum((0, 1)), valid_BT1.sum((0, 1))])
        if self.over_ranks:
            totals = _mean_over_ranks(totals)
        return totals[:-1] / totals[-1]

    def _track(self, statistics_2D: Tensor) -> None:
        """Moves the running statistics towards the batch's mean and variance, which are stacked."""
        if not self.over_ranks:
            statistics_2D = _mean_over_ranks(statistics_2D)
        self.running_mean.add_(self.momentum * (statistics_2D[0] - self.running_mean))
        self.running_var.add_(self.momentum * (statistics_2D[1] - self.running_var))


def _mean_over_ranks(x: Tensor) -> Tensor:
    has_other_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return _MeanOverRanks.apply(x) if has_other_ranks else x


class _MeanOverRanks(torch.autograd.Function):
    """Averages a tensor over all ranks, and does the same to its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        share = x / dist.get_world_size()
        dist.all_reduce(share)
        return share

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _MeanOverRanks.apply(gradient)
