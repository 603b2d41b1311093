"""Implements DeepSpeech in PyTorch.

In the names of tensors, B is the batch, T the frames, D the model's width, H the width of one
direction (D / 2), G its four gates side by side (4H), and 2 the two directions. `valid` is 1 on
data and 0 on padding.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from algoperf.workloads.common.speech.layers.pytorch import (
    Activation,
    BatchNorm,
    FrontEnd,
    LayerNorm,
    Pair,
    Subsample,
    dense,
    recur,
)
from algoperf.workloads.common.speech.pytorch import Recogniser
from algoperf.workloads.librispeech_deepspeech.task import DeepSpeechConfig
from algoperf.workloads.pytorch import DropoutRate, dropout


def _activation(config: DeepSpeechConfig) -> Activation:
    return torch.tanh if config.use_tanh else F.relu


def packed_lstm(lstm: nn.LSTM, x_BTD: Tensor, lengths_B: Tensor) -> Tensor:
    """Runs the LSTM on packed sequences. cuDNN skips the padding, but needs lengths on the host."""
    packed = pack_padded_sequence(x_BTD, lengths_B.clamp(min=1).cpu(), True, enforce_sorted=False)
    return pad_packed_sequence(lstm(packed)[0], True, total_length=x_BTD.shape[1])[0]


def stepwise_lstm(lstm: nn.LSTM, x_BTD: Tensor, lengths_B: Tensor) -> Tensor:
    """Runs the LSTM frame by frame, for XLA, with shapes that do not depend on the lengths.

    It agrees with `packed_lstm` on the frames that are not padding.
    """
    B, T, _ = x_BTD.shape
    # This order reverses each utterance, and leaves its padding at the end.
    order_BT1 = ((lengths_B[:, None] + T - 1 - torch.arange(T, device=x_BTD.device)) % T)[..., None]

    def reverse(x: Tensor) -> Tensor:
        return x.gather(1, order_BT1.expand_as(x))

    weights_by_direction: Any = lstm.all_weights
    input_2GD, hidden_2GH, *biases_2G = map(torch.stack, zip(*weights_by_direction, strict=True))
    gates_T2BG = torch.einsum("nbtd,ngd->tnbg", torch.stack([x_BTD, reverse(x_BTD)]), input_2GD)
    gates_T2BG = gates_T2BG + (biases_2G[0] + biases_2G[1])[:, None]
    zeros_22BH = gates_T2BG.new_zeros(2, 2, B, lstm.hidden_size)
    with torch.autocast(x_BTD.device.type, enabled=False):
        h_T2BH = recur(_lstm_step, zeros_22BH, gates_T2BG, hidden_2GH)[:, 0]
    forward_BTH, backward_BTH = h_T2BH.permute(1, 2, 0, 3)
    return torch.cat([forward_BTH, reverse(backward_BTH)], dim=-1)


def _lstm_step(state_22BH: Tensor, gates_2BG: Tensor, hidden_2GH: Tensor) -> Tensor:
    """Advances both directions by one frame. The state is h and c, stacked."""
    h_2BH, c_2BH = state_22BH
    i, f, g, o = (gates_2BG + h_2BH @ hidden_2GH.mT).chunk(4, dim=-1)
    c_2BH = f.sigmoid() * c_2BH + i.sigmoid() * g.tanh()
    return torch.stack([o.sigmoid() * c_2BH.tanh(), c_2BH])


@torch.compiler.disable  # Its shapes depend on the data.
def _bidirectional_lstm(lstm: nn.LSTM, x_BTD: Tensor, lengths_B: Tensor) -> Tensor:
    return (stepwise_lstm if x_BTD.device.type == "xla" else packed_lstm)(lstm, x_BTD, lengths_B)


class Layer(nn.Module):
    """Serves as the base class of the layers, which all begin with a batch norm or a layer norm.

    The two norms have different attribute names, because a parameter's type is told from its name.
    """

    def __init__(self, config: DeepSpeechConfig) -> None:
        super().__init__()
        self.has_batch_norm = not config.layernorm_everywhere
        if self.has_batch_norm:
            self.bn_normalization_layer = BatchNorm(config.encoder_dim, "weight", over_ranks=True)
        else:
            self.normalization_layer = LayerNorm(config.encoder_dim)

    def normalised(self, x_BTD: Tensor, valid_BT1: Tensor) -> Tensor:
        if self.has_batch_norm:
            return self.bn_normalization_layer(x_BTD, valid_BT1)
        return self.normalization_layer(x_BTD)


class Recurrent(Layer):
    """Applies a norm, and then a bidirectional LSTM."""

    def __init__(self, config: DeepSpeechConfig) -> None:
        super().__init__(config)
        D = config.encoder_dim
        self.lstm = nn.LSTM(D, D // 2, batch_first=True, bidirectional=True)

    def forward(self, x_BTD: Tensor, valid_BT1: Tensor, rate: DropoutRate) -> Tensor:
        lengths_B = valid_BT1.sum((1, 2)).long()
        return _bidirectional_lstm(self.lstm, self.normalised(x_BTD, valid_BT1), lengths_B)


class FeedForward(Layer):
    """Applies a norm, a dense layer, the activation and dropout to each frame."""

    def __init__(self, config: DeepSpeechConfig) -> None:
        super().__init__(config)
        self.lin = dense(config.encoder_dim, config.encoder_dim)
        self.activation = _activation(config)

    def forward(self, x_BTD: Tensor, valid_BT1: Tensor, rate: DropoutRate) -> Tensor:
        x_BTD = self.activation(self.lin(self.normalised(x_BTD, valid_BT1)))
        return dropout(x_BTD * valid_BT1, rate)


class DeepSpeech(nn.Module):
    """Turns audio and its paddings into the logits of each frame and their paddings."""

    def __init__(self, config: DeepSpeechConfig) -> None:
        super().__init__()
        D, self.has_residuals = config.encoder_dim, config.enable_residual_connections
        self.front_end, self.subsample = FrontEnd(config), Subsample(D, _activation(config), "lin")
        self.lstms = nn.ModuleList(Recurrent(config) for _ in range(config.num_lstm_layers))
        self.ffns = nn.ModuleList(FeedForward(config) for _ in range(config.num_ffn_layers))
        self.ln = LayerNorm(D) if config.enable_decoder_layer_norm else nn.Identity()
        self.lin = dense(D, config.vocab_size)

    def forward(self, inputs: Pair, rate: DropoutRate = 0.0, input_rate: DropoutRate = 0.0) -> Pair:
        x_BTD, paddings_BT = self.subsample(*self.front_end(*inputs))
        x_BTD = dropout(x_BTD, input_rate)
        for layer in (*self.lstms, *self.ffns):
            y_BTD = layer(x_BTD, 1 - paddings_BT[..., None], rate)
            x_BTD = x_BTD + y_BTD if self.has_residuals else y_BTD
        return self.lin(self.ln(x_BTD)), paddings_BT


class Workload(Recogniser):
    """Trains DeepSpeech on LibriSpeech in PyTorch."""

    def build_model(self) -> nn.Module:
        return DeepSpeech(self.task.model)
