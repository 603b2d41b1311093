"""DeepSpeech in JAX. B batch, T frames, D width."""

from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from algoperf.workloads.deepspeech.task import DeepSpeechConfig
from algoperf.workloads.jax import Pass, dropout
from algoperf.workloads.speech.jax import Recogniser
from algoperf.workloads.speech.layers.jax import (
    Activation,
    BatchNorm,
    FrontEnd,
    LayerNorm,
    Pair,
    Subsample,
    dense,
)


def _activation(config: DeepSpeechConfig) -> Activation:
    return jnp.tanh if config.use_tanh else nn.relu


def _normalised(config: DeepSpeechConfig, x_BTD: Array, valid_BT1: Array, this: Pass) -> Array:
    if config.layernorm_everywhere:
        return LayerNorm()(x_BTD)
    return BatchNorm(over_devices=True)(x_BTD, valid_BT1, this)


class LSTM(nn.Module):
    """Both ways. The benchmark's parameters lie one level deeper than they need to."""

    is_inner: bool = False

    @nn.compact
    def __call__(self, x_BTD: Array, lengths_B: Array, this: Pass) -> Array:
        if not self.is_inner:
            return LSTM(is_inner=True, name="LSTM")(x_BTD, lengths_B, this)
        halves: list[Any] = []
        for number, reverse in enumerate((False, True)):
            cell = nn.OptimizedLSTMCell(x_BTD.shape[-1] // 2, dtype=this.dtype, parent=None)
            rnn = nn.RNN(
                cell, reverse=reverse, keep_order=True, name=f"LSTMSequenceEncoder_{number}"
            )
            halves.append(rnn(x_BTD, seq_lengths=lengths_B))
        return jnp.concatenate(halves, axis=-1)


class BatchRNN(nn.Module):
    config: DeepSpeechConfig

    @nn.compact
    def __call__(self, x_BTD: Array, valid_BT1: Array, this: Pass) -> Array:
        lengths_B = valid_BT1.sum((1, 2)).astype(jnp.int32)
        return LSTM()(_normalised(self.config, x_BTD, valid_BT1, this), lengths_B, this)


class FeedForwardModule(nn.Module):
    config: DeepSpeechConfig

    @nn.compact
    def __call__(self, x_BTD: Array, valid_BT1: Array, this: Pass) -> Array:
        x_BTD = dense(x_BTD.shape[-1], this)(_normalised(self.config, x_BTD, valid_BT1, this))
        return dropout(self, _activation(self.config)(x_BTD) * valid_BT1, this.dropout_rate)


class DeepSpeech(nn.Module):
    config: DeepSpeechConfig

    @nn.compact
    def __call__(self, inputs: Pair, this: Pass) -> Pair:
        config = self.config
        subsample = Subsample(config.encoder_dim, _activation(config))
        x_BTD, paddings_BT = subsample(*FrontEnd(config)(*inputs, this), this)
        x_BTD = dropout(self, x_BTD, this.aux_or_dropout_rate)
        for layer in [BatchRNN] * config.num_lstm_layers + [
            FeedForwardModule
        ] * config.num_ffn_layers:
            y_BTD = layer(config)(x_BTD, 1 - paddings_BT[..., None], this)
            x_BTD = x_BTD + y_BTD if config.enable_residual_connections else y_BTD
        x_BTD = LayerNorm()(x_BTD) if config.enable_decoder_layer_norm else x_BTD
        return dense(config.vocab_size, this)(x_BTD), paddings_BT


class Workload(Recogniser):
    def build_model(self) -> nn.Module:
        return DeepSpeech(self.task.model)
