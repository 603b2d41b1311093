"""Implements the Conformer in JAX.

In the names of arrays, B is the batch, T the frames, D the model's width, N the heads and S the
size of a head. `valid` is 1 on data and 0 on padding.
"""

import math
from typing import Any

from flax import linen as nn
from jax import Array

from algoperf.workloads.common.attention.jax import attend
from algoperf.workloads.common.attention.positions import sinusoids
from algoperf.workloads.common.speech.jax import Recogniser
from algoperf.workloads.common.speech.layers.jax import (
    XAVIER,
    BatchNorm,
    FrontEnd,
    LayerNorm,
    Pair,
    Subsample,
    dense,
)
from algoperf.workloads.jax import Pass, dropout
from algoperf.workloads.librispeech_conformer.task import EXPANSION, KERNEL_FRAMES, ConformerConfig


def _activate(config: ConformerConfig, x: Array) -> Array:
    return nn.gelu(x) if config.use_gelu else nn.swish(x)  # Flax's GELU approximates with tanh.


class FeedForwardModule(nn.Module):
    """Applies a layer norm and a two-layer MLP to each frame, and zeroes the padding."""

    config: ConformerConfig

    @nn.compact
    def __call__(
        self, x_BTD: Array, valid_BT1: Array, forward_pass: Pass, hidden_rate: Any
    ) -> Array:
        D = self.config.encoder_dim
        hidden = _activate(self.config, dense(EXPANSION * D, forward_pass)(LayerNorm()(x_BTD)))
        return dense(D, forward_pass)(dropout(self, hidden, hidden_rate)) * valid_BT1


class QueryScaler(nn.Module):
    """Multiplies each feature of the queries by a learnt positive gain, which starts at 1."""

    @nn.compact
    def __call__(self, q_BTNS: Array) -> Array:
        scale_S = self.param("scale", nn.initializers.zeros, q_BTNS.shape[-1:])
        return q_BTNS * (nn.softplus(scale_S) / math.log(2))


class MultiHeadedSelfAttention(nn.Module):
    """Applies a layer norm, and self-attention over the frames that are not padding."""

    config: ConformerConfig

    @nn.compact
    def __call__(self, x_BTD: Array, valid_BT1: Array, forward_pass: Pass) -> Array:
        def attention_fn(q_BTNS: Array, k_BTNS: Array, v_BTNS: Array) -> Array:
            y_BTNS = attend(QueryScaler()(q_BTNS), k_BTNS, v_BTNS, visible_BLM=valid_BT1.mT > 0)
            return self.config.attention_temperature * y_BTNS

        return nn.MultiHeadDotProductAttention(
            self.config.num_attention_heads,
            forward_pass.dtype,
            kernel_init=XAVIER,
            attention_fn=attention_fn,
        )(LayerNorm()(x_BTD))


class ConvolutionBlock(nn.Module):
    """Applies a gated linear unit, a depthwise convolution in time, batch norm and a projection."""

    config: ConformerConfig

    @nn.compact
    def __call__(self, x_BTD: Array, valid_BT1: Array, forward_pass: Pass) -> Array:
        D, x_BTD = self.config.encoder_dim, LayerNorm()(x_BTD)
        value_BTD, gate_BTD = dense(D, forward_pass)(x_BTD), dense(D, forward_pass)(x_BTD)
        x_BTD = value_BTD * nn.sigmoid(gate_BTD) * valid_BT1
        depthwise = nn.Conv(
            D,
            KERNEL_FRAMES,
            feature_group_count=D,
            use_bias=False,
            dtype=forward_pass.dtype,
            kernel_init=XAVIER,
        )
        x_BTD = BatchNorm(over_devices=False)(depthwise(x_BTD), valid_BT1, forward_pass)
        return dense(D, forward_pass)(_activate(self.config, x_BTD))


class ConformerBlock(nn.Module):
    """Adds four residual branches: half an MLP, attention, a convolution, and half an MLP."""

    config: ConformerConfig

    @nn.compact
    def __call__(self, x_BTD: Array, valid_BT1: Array, forward_pass: Pass) -> Array:
        config, rate = self.config, forward_pass.dropout_rate
        # Under rules 0.5 there was no dropout inside the MLPs or after the convolution.
        newer_rate = rate if forward_pass.aux_dropout_rate is None else 0.0
        y_BTD = FeedForwardModule(config)(x_BTD, valid_BT1, forward_pass, newer_rate)
        x_BTD += dropout(self, y_BTD, rate) / 2
        y_BTD = MultiHeadedSelfAttention(config)(x_BTD, valid_BT1, forward_pass)
        x_BTD += dropout(self, y_BTD, rate)
        y_BTD = ConvolutionBlock(config)(x_BTD, valid_BT1, forward_pass)
        x_BTD += dropout(self, y_BTD, newer_rate)
        y_BTD = FeedForwardModule(config)(x_BTD, valid_BT1, forward_pass, newer_rate)
        x_BTD += dropout(self, y_BTD, rate) / 2
        return LayerNorm()(x_BTD) if config.use_post_layer_norm else x_BTD


class Conformer(nn.Module):
    """Turns audio and its paddings into the logits of each frame and their paddings."""

    config: ConformerConfig

    @nn.compact
    def __call__(self, inputs: Pair, forward_pass: Pass) -> Pair:
        config, D = self.config, self.config.encoder_dim
        mel_features, paddings_BT = FrontEnd(config)(*inputs, forward_pass)
        x_BTD, paddings_BT = Subsample(D, nn.relu)(mel_features, paddings_BT, forward_pass)
        x_BTD = x_BTD + sinusoids(x_BTD.shape[1], D)
        x_BTD = dropout(self, x_BTD, forward_pass.aux_or_dropout_rate)
        for _ in range(config.num_encoder_layers):
            x_BTD = ConformerBlock(config)(x_BTD, 1 - paddings_BT[..., None], forward_pass)
        return dense(config.vocab_size, forward_pass)(LayerNorm()(x_BTD)), paddings_BT


class Workload(Recogniser):
    """Trains the Conformer on LibriSpeech in JAX."""

    def build_model(self) -> nn.Module:
        return Conformer(self.task.model)
