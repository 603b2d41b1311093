"""Implements the Conformer in PyTorch.

In the names of tensors, B is the batch, T the frames, D the model's width and S the size of an
attention head. `valid` is 1 on data and 0 on padding.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from algoperf.workloads.common.attention.positions import sinusoids
from algoperf.workloads.common.attention.pytorch import attend
from algoperf.workloads.common.speech.layers.pytorch import (
    BatchNorm,
    FrontEnd,
    LayerNorm,
    Pair,
    Subsample,
    dense,
)
from algoperf.workloads.common.speech.pytorch import Recogniser
from algoperf.workloads.common.speech.task import MAX_OUTPUTS
from algoperf.workloads.librispeech_conformer.task import EXPANSION, KERNEL_FRAMES, ConformerConfig
from algoperf.workloads.pytorch import DropoutRate, dropout


class FeedForward(nn.Module):
    """Applies a layer norm and a two-layer MLP to each frame, and zeroes the padding."""

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        D = config.encoder_dim
        self.ln = LayerNorm(D)
        self.linear1, self.linear2 = dense(D, EXPANSION * D), dense(EXPANSION * D, D)
        self.activation = (
            functools.partial(F.gelu, approximate="tanh") if config.use_gelu else F.silu
        )

    def forward(self, x_BTD: Tensor, valid_BT1: Tensor) -> Tensor:
        return self.linear2(self.activation(self.linear1(self.ln(x_BTD)))) * valid_BT1


class SelfAttention(nn.Module):
    """Attends over the frames that are not padding, with a learnt gain on the queries."""

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        D, self.heads = config.encoder_dim, config.num_attention_heads
        self.temperature = config.attention_temperature
        self.in_proj, self.out_proj = dense(D, 3 * D), dense(D, D)
        self.qs = nn.Module()
        self.qs.scale = nn.Parameter(torch.zeros(D // self.heads))

    def forward(self, x_BTD: Tensor, valid_BT1: Tensor) -> Tensor:
        q_BTD, k_BTD, v_BTD = self.in_proj(x_BTD).chunk(3, dim=-1)
        gain_S = F.softplus(self.get_parameter("qs.scale")) / math.log(2)
        q_BTD = q_BTD * gain_S.repeat(self.heads).to(q_BTD.dtype)
        y_BTD = attend(q_BTD, k_BTD, v_BTD, self.heads, visible_BLM=valid_BT1.mT > 0)
        return self.out_proj(self.temperature * y_BTD)


class Attention(nn.Module):
    """Applies a layer norm, and then self-attention."""

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.ln, self.self_attention = LayerNorm(config.encoder_dim), SelfAttention(config)

    def forward(self, x_BTD: Tensor, valid_BT1: Tensor) -> Tensor:
        return self.self_attention(self.ln(x_BTD), valid_BT1)


class Convolution(nn.Module):
    """Applies a gated linear unit, a depthwise convolution in time, batch norm and a projection."""

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        D = config.encoder_dim
        self.ln, self.lin1, self.lin2 = LayerNorm(D), dense(D, D), dense(D, D)
        self.conv1 = nn.Conv1d(
            D, D, KERNEL_FRAMES, padding=KERNEL_FRAMES // 2, groups=D, bias=False
        )
        nn.init.xavier_uniform_(self.conv1.weight)
        self.bn, self.lin3 = BatchNorm(D, "scale", over_ranks=False), dense(D, D)
        # The benchmark uses the exact GELU here, although its MLPs use the tanh approximation.
        self.activation = F.gelu if config.use_gelu else F.silu

    def forward(self, x_BTD: Tensor, valid_BT1: Tensor) -> Tensor:
        x_BTD = self.ln(x_BTD)
        x_BTD = self.lin1(x_BTD) * self.lin2(x_BTD).sigmoid() * valid_BT1
        return self.lin3(self.activation(self.bn(self.conv1(x_BTD.mT).mT, valid_BT1)))


class Block(nn.Module):
    """Adds four residual branches: half an MLP, attention, a convolution, and half an MLP."""

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.ff1, self.mhsa = FeedForward(config), Attention(config)
        self.conv, self.ff2 = Convolution(config), FeedForward(config)
        self.ln = LayerNorm(config.encoder_dim) if config.use_post_layer_norm else nn.Identity()

    def forward(
        self, x_BTD: Tensor, valid_BT1: Tensor, rate: DropoutRate, conv_rate: DropoutRate
    ) -> Tensor:
        x_BTD = x_BTD + dropout(self.ff1(x_BTD, valid_BT1), rate) / 2
        x_BTD = x_BTD + dropout(self.mhsa(x_BTD, valid_BT1), rate)
        x_BTD = x_BTD + dropout(self.conv(x_BTD, valid_BT1), conv_rate)
        return self.ln(x_BTD + dropout(self.ff2(x_BTD, valid_BT1), rate) / 2)


class Conformer(nn.Module):
    """Turns audio and its paddings into the logits of each frame and their paddings."""

    positions: Tensor

    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        D = config.encoder_dim
        self.front_end, self.subsample = FrontEnd(config), Subsample(D, F.relu, "linear")
        self.register_buffer("positions", torch.tensor(sinusoids(MAX_OUTPUTS, D)), False)
        self.conformers = nn.ModuleList(Block(config) for _ in range(config.num_encoder_layers))
        self.ln, self.lin = LayerNorm(D), dense(D, config.vocab_size)

    def forward(
        self,
        inputs: Pair,
        rate: DropoutRate = 0.0,
        input_rate: DropoutRate = 0.0,
        conv_rate: DropoutRate = 0.0,
    ) -> Pair:
        x_BTD, paddings_BT = self.subsample(*self.front_end(*inputs))
        x_BTD = dropout(x_BTD + self.positions[: x_BTD.shape[1]], input_rate)
        for block in self.conformers:
            x_BTD = block(x_BTD, 1 - paddings_BT[..., None], rate, conv_rate)
        return self.lin(self.ln(x_BTD)), paddings_BT


class Workload(Recogniser):
    """Trains the Conformer on LibriSpeech in PyTorch."""

    def build_model(self) -> nn.Module:
        return Conformer(self.task.model)

    def dropout_rates(self, dropout_rate: float | None) -> list[float]:
        """Adds a third rate, which is for the output of the convolutions.

        Under rules 0.5 it was 0 unless a dropout rate was given.
        """
        rates = super().dropout_rates(dropout_rate)
        return [*rates, rates[0] if self.aux_dropout_rate is None else dropout_rate or 0.0]
