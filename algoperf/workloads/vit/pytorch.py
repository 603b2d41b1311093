"""Implements the Vision Transformer in PyTorch.

In the names of tensors, B is the batch, C the channels, H and W the rows and columns, L the tokens,
D the model's width and F the MLP's width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from algoperf.workloads.common.attention.pytorch import attend
from algoperf.workloads.common.classification.pytorch import Classifier
from algoperf.workloads.pytorch import DropoutRate, HasFastMode, dropout, lecun_normal_
from algoperf.workloads.vit.task import LAYER_NORM_EPS, ViTConfig


def _xavier_linear(inputs: int, outputs: int, bias_stddev: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.normal_(layer.bias, std=bias_stddev)
    return layer


def position_embedding(rows: int, columns: int, width: int, device: torch.device) -> Tensor:
    """Returns a fixed embedding for each patch: sinusoids of its column, then of its row."""
    frequencies = 10000 ** -torch.linspace(0, 1, width // 4, device=device)
    token_L = torch.arange(rows * columns, device=device)
    column, row = (token_L % columns)[:, None], (token_L // columns)[:, None]
    x, y = column * frequencies, row * frequencies
    return torch.cat([x.sin(), x.cos(), y.sin(), y.cos()], dim=-1)


class Mlp(nn.Module):
    """Applies a two-layer MLP with a GELU to each token, and a gate if `gated`."""

    def __init__(self, config: ViTConfig, gated: bool) -> None:
        super().__init__()
        hidden = config.mlp_width
        self.linear1 = _xavier_linear(config.width, hidden, 1e-6)
        self.glu_linear = _xavier_linear(hidden, hidden, 1e-6) if gated else None
        self.linear2 = _xavier_linear(hidden, config.width, 1e-6)

    def forward(self, x_BLD: Tensor, rate: DropoutRate) -> Tensor:
        h_BLF = F.gelu(self.linear1(x_BLD), approximate="tanh")
        if self.glu_linear is not None:
            # Unlike the usual GLU, the benchmark computes the gate from the activated vector.
            h_BLF = h_BLF * self.glu_linear(h_BLF)
        return self.linear2(dropout(h_BLF, rate))


def _has_hooks(layer: nn.Module) -> bool:
    """Returns whether an optimizer such as K-FAC watches the layer, which must then be called."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)


class SelfAttention(HasFastMode):
    """Applies multi-head self-attention. The fast mode projects q, k and v in one product."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.heads = config.num_heads
        self.query, self.key, self.value, self.out = (
            _xavier_linear(config.width, config.width, 0.0) for _ in range(4)
        )

    def forward(self, x_BLD: Tensor) -> Tensor:
        layers = self.query, self.key, self.value
        if self.is_fast and not any(map(_has_hooks, layers)):
            # One product in place of three reads the tokens once, and so does its backward pass.
            weight = torch.cat([layer.weight for layer in layers])
            bias = torch.cat([layer.bias for layer in layers])
            q_BLD, k_BLD, v_BLD = F.linear(x_BLD, weight, bias).chunk(3, dim=-1)
        else:
            q_BLD, k_BLD, v_BLD = (layer(x_BLD) for layer in layers)
        return self.out(attend(q_BLD, k_BLD, v_BLD, self.heads))


class Block(nn.Module):
    """Applies self-attention and then an MLP, each with a residual connection and a layer norm."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.post_norm = config.use_post_layer_norm
        self.layer_norm0 = nn.LayerNorm(config.width, LAYER_NORM_EPS)
        self.self_attention1 = SelfAttention(config)
        self.layer_norm2 = nn.LayerNorm(config.width, LAYER_NORM_EPS)
        self.mlp3 = Mlp(config, config.use_glu)

    def forward(self, x_BLD: Tensor, rate: DropoutRate) -> Tensor:
        if self.post_norm:
            x_BLD = self.layer_norm0(x_BLD + dropout(self.self_attention1(x_BLD), rate))
            return self.layer_norm2(x_BLD + dropout(self.mlp3(x_BLD, rate), rate))
        x_BLD = x_BLD + dropout(self.self_attention1(self.layer_norm0(x_BLD)), rate)
        return x_BLD + dropout(self.mlp3(self.layer_norm2(x_BLD), rate), rate)


class Encoder(nn.Module):
    """Runs the blocks, and then a last layer norm unless each block ends with one."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.net = nn.ModuleList(Block(config) for _ in range(config.depth))
        norm = nn.LayerNorm(config.width, LAYER_NORM_EPS)
        self.encoder_norm = nn.Identity() if config.use_post_layer_norm else norm

    def forward(self, x_BLD: Tensor, rate: DropoutRate) -> Tensor:
        for block in self.net:
            x_BLD = block(x_BLD, rate)
        return self.encoder_norm(x_BLD)


class ProbeAttention(nn.Module):
    """Lets a single query, the probe, attend to all tokens."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.heads = config.num_heads
        self.q_proj = _xavier_linear(config.width, config.width, 1e-6)
        self.kv_proj = _xavier_linear(config.width, 2 * config.width, 1e-6)
        self.out_proj = _xavier_linear(config.width, config.width, 1e-6)

    def forward(self, probe_11D: Tensor, x_BLD: Tensor) -> Tensor:
        q_B1D = self.q_proj(probe_11D).expand(x_BLD.shape[0], -1, -1)
        k_BLD, v_BLD = self.kv_proj(x_BLD).chunk(2, dim=-1)
        return self.out_proj(attend(q_B1D, k_BLD, v_BLD, self.heads))


class AttentionPool(nn.Module):
    """Pools the tokens into one vector, by letting a learnt probe attend to them."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.probe = nn.Parameter(nn.init.xavier_uniform_(torch.empty(1, 1, config.width)))
        self.mha = ProbeAttention(config)
        self.layer_norm = nn.LayerNorm(config.width, LAYER_NORM_EPS)
        self.mlp = Mlp(config, gated=False)

    def forward(self, x_BLD: Tensor) -> Tensor:
        z_BD = self.mha(self.probe, x_BLD)[:, 0]
        return z_BD + self.mlp(self.layer_norm(z_BD), 0.0)


class ViT(HasFastMode):
    """Cuts each image into patches, encodes and pools them, and returns the logits."""

    def __init__(self, config: ViTConfig, channels: int, classes: int) -> None:
        super().__init__()
        # The order of these lines is the benchmark's order of parameters.
        self.pre_logits = nn.Linear(config.width, config.width)
        patch = config.patch_size
        self.conv_patch_extract = nn.Conv2d(channels, config.width, patch, stride=patch)
        self.encoder = Encoder(config)
        self.head = nn.Linear(config.width, classes)
        self.map = AttentionPool(config) if config.use_map else None

        lecun_normal_(self.pre_logits.weight)
        lecun_normal_(self.conv_patch_extract.weight)
        for parameter in (
            self.pre_logits.bias,
            self.conv_patch_extract.bias,
            *self.head.parameters(),
        ):
            assert parameter is not None
            nn.init.zeros_(parameter)

    def forward(self, x_BCHW: Tensor, dropout_rate: DropoutRate = 0.0) -> Tensor:
        rate = dropout_rate if self.training else 0.0
        x_BDHW = self.conv_patch_extract(self.for_convolutions(x_BCHW))
        _, width, rows, columns = x_BDHW.shape
        # Left as a transposed view, the tokens would be copied again by every layer norm.
        x_BLD = x_BDHW.flatten(2).transpose(1, 2).contiguous()
        x_BLD = dropout(x_BLD + position_embedding(rows, columns, width, x_BLD.device), rate)
        x_BLD = self.encoder(x_BLD, rate)
        x_BD = x_BLD.mean(1) if self.map is None else self.map(x_BLD)
        return self.head(torch.tanh(self.pre_logits(x_BD)))


class Workload(Classifier):
    """Trains a Vision Transformer in PyTorch."""

    output_layer = "head"
    uses_dropout = True

    def build_model(self) -> nn.Module:
        return ViT(self.task.model, self.task.input_shape[-1], self.task.num_classes)
