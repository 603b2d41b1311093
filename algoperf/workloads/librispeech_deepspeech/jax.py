"""Implements DeepSpeech in JAX.

In the names of arrays, B is the batch, T the frames, D the model's width, H the width of one
direction (D / 2), G its four gates side by side (4H), and 2 the two directions. `valid` is 1 on
data and 0 on padding.
"""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from algoperf.workloads.common.speech.jax import Recogniser
from algoperf.workloads.common.speech.layers.jax import (
    Activation,
    BatchNorm,
    FrontEnd,
    LayerNorm,
    Pair,
    Subsample,
    dense,
)
from algoperf.workloads.jax import Pass, dropout
from algoperf.workloads.librispeech_deepspeech.task import DeepSpeechConfig


def _activation(config: DeepSpeechConfig) -> Activation:
    return jnp.tanh if config.use_tanh else nn.relu


def _normalised(
    config: DeepSpeechConfig, x_BTD: Array, valid_BT1: Array, forward_pass: Pass
) -> Array:
    if config.layernorm_everywhere:
        return LayerNorm()(x_BTD)
    return BatchNorm(over_devices=True)(x_BTD, valid_BT1, forward_pass)


class Direction(nn.Module):
    """Holds the weights of one direction, named and initialised as in Flax's LSTM cell."""

    @nn.compact
    def __call__(self, x_BTD: Array) -> tuple[Array, Array, Array]:
        """Returns the input kernel, the hidden kernel and the bias, with the gates side by side."""
        cell = nn.OptimizedLSTMCell(x_BTD.shape[-1] // 2, name="cell")
        if self.is_initializing():
            zeros_1H = jnp.zeros((1, cell.features))
            cell((zeros_1H, zeros_1H), x_BTD[:1, 0])
        weights = self.variables["params"]["cell"]

        def joined(source: str, name: str) -> Array:
            return jnp.concatenate([weights[source + gate][name] for gate in "ifgo"], axis=-1)

        return joined("i", "kernel"), joined("h", "kernel"), joined("h", "bias")


class LSTM(nn.Module):
    """Runs a bidirectional LSTM, and concatenates the outputs of its two directions.

    On a GPU, an LSTM's time goes to launching the small kernels of each frame. So both directions
    share one loop, and the inputs are multiplied by their kernel for all frames at once.

    The module wraps a copy of itself, because the benchmark's parameter names have that extra
    level.
    """

    is_inner: bool = False

    @nn.compact
    def __call__(self, x_BTD: Array, lengths_B: Array, forward_pass: Pass) -> Array:
        if not self.is_inner:
            return LSTM(is_inner=True, name="LSTM")(x_BTD, lengths_B, forward_pass)
        (_, T, D), dtype = x_BTD.shape, forward_pass.dtype or x_BTD.dtype
        directions = (Direction(name=f"LSTMSequenceEncoder_{n}")(x_BTD) for n in range(2))
        input_2DG, hidden_2HG, bias_2G = (
            jnp.stack(pair).astype(dtype) for pair in zip(*directions, strict=True)
        )
        # This order reverses each utterance, and leaves its padding at the end.
        order_BT1 = ((lengths_B[:, None] + T - 1 - jnp.arange(T)) % T)[..., None]

        def reverse(x: Array) -> Array:
            return jnp.take_along_axis(x, order_BT1, axis=1)

        def step(state: Pair, gates_2BG: Array) -> tuple[Pair, Array]:
            h_2BH, c_2BH = state
            i, f, g, o = jnp.split(gates_2BG + h_2BH.astype(dtype) @ hidden_2HG, 4, axis=-1)
            c_2BH = nn.sigmoid(f) * c_2BH + nn.sigmoid(i) * jnp.tanh(g)
            h_2BH = nn.sigmoid(o) * jnp.tanh(c_2BH)
            return (h_2BH, c_2BH), h_2BH

        x_2BTD = jnp.stack([x_BTD, reverse(x_BTD)]).astype(dtype)
        gates_T2BG = jnp.einsum("nbtd,ndg->tnbg", x_2BTD, input_2DG) + bias_2G[:, None]
        zeros_2BH = jnp.zeros_like(gates_T2BG[0, ..., : D // 2], jnp.float32)
        _, h_T2BH = jax.lax.scan(step, (zeros_2BH, zeros_2BH), gates_T2BG)
        forward_BTH, backward_BTH = h_T2BH.transpose(1, 2, 0, 3)
        return jnp.concatenate([forward_BTH, reverse(backward_BTH)], axis=-1)


class BatchRNN(nn.Module):
    """Applies a norm, and then a bidirectional LSTM."""

    config: DeepSpeechConfig

    @nn.compact
    def __call__(self, x_BTD: Array, valid_BT1: Array, forward_pass: Pass) -> Array:
        lengths_B = valid_BT1.sum((1, 2)).astype(jnp.int32)
        x_BTD = _normalised(self.config, x_BTD, valid_BT1, forward_pass)
        return LSTM()(x_BTD, lengths_B, forward_pass)


class FeedForwardModule(nn.Module):
    """Applies a norm, a dense layer, the activation and dropout to each frame."""

    config: DeepSpeechConfig

    @nn.compact
    def __call__(self, x_BTD: Array, valid_BT1: Array, forward_pass: Pass) -> Array:
        x_BTD = _normalised(self.config, x_BTD, valid_BT1, forward_pass)
        x_BTD = dense(x_BTD.shape[-1], forward_pass)(x_BTD)
        return dropout(self, _activation(self.config)(x_BTD) * valid_BT1, forward_pass.dropout_rate)


class DeepSpeech(nn.Module):
    """Turns audio and its paddings into the logits of each frame and their paddings."""

    config: DeepSpeechConfig

    @nn.compact
    def __call__(self, inputs: Pair, forward_pass: Pass) -> Pair:
        config = self.config
        subsample = Subsample(config.encoder_dim, _activation(config))
        x_BTD, paddings_BT = subsample(*FrontEnd(config)(*inputs, forward_pass), forward_pass)
        x_BTD = dropout(self, x_BTD, forward_pass.aux_or_dropout_rate)
        layers = [BatchRNN] * config.num_lstm_layers + [FeedForwardModule] * config.num_ffn_layers
        for layer in layers:
            y_BTD = layer(config)(x_BTD, 1 - paddings_BT[..., None], forward_pass)
            x_BTD = x_BTD + y_BTD if config.enable_residual_connections else y_BTD
        x_BTD = LayerNorm()(x_BTD) if config.enable_decoder_layer_norm else x_BTD
        return dense(config.vocab_size, forward_pass)(x_BTD), paddings_BT


class Workload(Recogniser):
    """Trains DeepSpeech on LibriSpeech in JAX."""

    def build_model(self) -> nn.Module:
        return DeepSpeech(self.task.model)
