"""Implements the language model in PyTorch.

The parameters have the benchmark's names, because submissions pick parameters by name.

In the names of tensors, B is the batch, L the tokens, D the model's width, V the vocabulary, N the
heads, S the size of a head and H half of that size.
"""

import torch
from torch import Tensor, nn

from algoperf.workloads.common.attention.pytorch import attend
from algoperf.workloads.finewebedu_transformer.task import (
    EPS,
    INIT_STDDEV,
    LmConfig,
    LmTask,
    first_attention_scale,
)
from algoperf.workloads.pytorch import PyTorchWorkload, token_losses


def _linear(inputs: int, outputs: int, stddev: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=stddev)
    return layer


class Attention(nn.Module):
    """Applies causal self-attention, with rotary positions and unit-length queries and keys.

    A learnt scalar takes the place of the usual 1 / sqrt(S).
    """

    def __init__(self, config: LmConfig, seq_len: int) -> None:
        super().__init__()
        self.heads = config.num_heads
        self.attn_scale = nn.Parameter(torch.tensor(first_attention_scale(seq_len)))
        self.w_qkv = _linear(config.emb_dim, 3 * config.emb_dim, INIT_STDDEV)
        self.w_out = _linear(config.emb_dim, config.emb_dim, config.residual_stddev)

    def forward(self, x_BLD: Tensor, cos_L1H: Tensor, sin_L1H: Tensor) -> Tensor:
        def rope_then_qk_norm(x_BLD: Tensor) -> Tensor:
            a, b = x_BLD.unflatten(-1, (self.heads, -1, 2)).unbind(-1)
            pairs = a * cos_L1H - b * sin_L1H, b * cos_L1H + a * sin_L1H
            x_BLNS = torch.stack(pairs, dim=-1).flatten(-2)
            # The benchmark adds EPS to the result in PyTorch, but to the norm in JAX.
            return (x_BLNS * x_BLNS.square().sum(-1, keepdim=True).rsqrt() + EPS).flatten(2)

        q_BLD, k_BLD, v_BLD = self.w_qkv(x_BLD).chunk(3, dim=-1)
        q_BLD, k_BLD = self.attn_scale * rope_then_qk_norm(q_BLD), rope_then_qk_norm(k_BLD)
        q_BLD, k_BLD = q_BLD.to(v_BLD.dtype), k_BLD.to(v_BLD.dtype)
        return self.w_out(attend(q_BLD, k_BLD, v_BLD, self.heads, causal=True, scale=1.0))


class Mlp(nn.Module):
    """Applies a feed-forward layer with a gated linear unit."""

    def __init__(self, config: LmConfig) -> None:
        super().__init__()
        self.fc1 = _linear(config.emb_dim, 2 * config.mlp_width, INIT_STDDEV)
        self.fc2 = _linear(config.mlp_width, config.emb_dim, config.residual_stddev)

    def forward(self, x_BLD: Tensor) -> Tensor:
        # The benchmark's gate is a sigmoid, so this is a plain GLU and not SwiGLU.
        values_and_gates = self.fc1(x_BLD)
        if x_BLD.device.type == "xla":  # torch_xla runs the backward pass of `glu` on the host.
            values, gates = values_and_gates.chunk(2, dim=-1)
            return self.fc2(values * gates.sigmoid())
        # As a single operation, it does not store the sigmoid for the backward pass.
        return self.fc2(nn.functional.glu(values_and_gates))


class Block(nn.Module):
    """Applies attention and then the MLP, each as a residual branch with an RMS norm first."""

    def __init__(self, config: LmConfig, seq_len: int) -> None:
        super().__init__()
        self.attn = Attention(config, seq_len)
        self.attn_norm = nn.RMSNorm(config.emb_dim, EPS)
        self.mlp = Mlp(config)
        self.mlp_norm = nn.RMSNorm(config.emb_dim, EPS)

    def forward(self, x_BLD: Tensor, cos_L1H: Tensor, sin_L1H: Tensor) -> Tensor:
        x_BLD = x_BLD + self.attn(self.attn_norm(x_BLD), cos_L1H, sin_L1H)
        return x_BLD + self.mlp(self.mlp_norm(x_BLD))


class Transformer(nn.Module):
    """Returns the logits of each next token. The output layer shares the embedding's weights."""

    rotations: Tensor

    def __init__(self, config: LmConfig, seq_len: int) -> None:
        super().__init__()
        table_VD = nn.init.normal_(torch.empty(config.vocab_size, config.emb_dim), std=INIT_STDDEV)
        self.embed_tokens = nn.Embedding.from_pretrained(table_VD, freeze=False)
        self.layers = nn.ModuleList(Block(config, seq_len) for _ in range(config.num_layers))
        self.out_norm = nn.RMSNorm(config.emb_dim, EPS)
        self.lm_head = nn.Linear(config.emb_dim, config.vocab_size, bias=False, device="meta")
        self.lm_head.weight = self.embed_tokens.weight
        self.register_buffer(
            "rotations", torch.tensor(config.rope_table(seq_len)), persistent=False
        )

    def forward(self, ids_BL: Tensor) -> Tensor:
        # The table is copied, because DDP overwrites buffers in each forward pass, and the backward
        # pass of an earlier one may still need it.
        cos_L1H, sin_L1H = self.rotations[:, : ids_BL.shape[1]].clone()
        x_BLD = self.embed_tokens(ids_BL)
        for block in self.layers:
            x_BLD = block(x_BLD, cos_L1H, sin_L1H)
        return self.lm_head(self.out_norm(x_BLD))


class Workload(PyTorchWorkload):
    """Trains the language model on FineWeb-Edu in PyTorch."""

    task: LmTask
    output_layer = "embed_tokens"  # `lm_head` shares its weights.
    loss_fn = staticmethod(token_losses)

    def build_model(self) -> nn.Module:
        return Transformer(self.task.model, self.task.seq_len)
