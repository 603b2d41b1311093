"""Implements DLRM in PyTorch.

In the names of tensors, B is the batch, C the categorical features, E the width of an embedding and
D any other width.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from algoperf import spec
from algoperf.data.datasets.criteo import CATEGORIES, NUMBERS
from algoperf.workloads.criteo_dlrm.task import LAYER_NORM_EPS, TABLE_CHUNKS, DlrmConfig
from algoperf.workloads.pytorch import (
    Dropout,
    DropoutModule,
    DropoutRate,
    PyTorchWorkload,
    SequentialWithDropout,
    masked_losses,
)

_VECTORS = 1 + CATEGORIES
_PAIRS = _VECTORS * (_VECTORS + 1) // 2  # Each vector's product with itself counts too.


def _upper_triangle(products_BCC: Tensor) -> Tensor:
    """Returns the upper triangle of each matrix, with its diagonal, flattened row by row.

    The indices are computed in each call, because DDP would broadcast a buffer in every step.
    """
    pair = torch.arange(_PAIRS, device=products_BCC.device)
    row_ends = torch.arange(_VECTORS, 0, -1, device=pair.device).cumsum(0)
    row = (pair[:, None] >= row_ends).sum(1)
    return products_BCC.flatten(1).index_select(1, pair + (row * (row + 1) >> 1))


def _linears(widths: tuple[int, ...], is_top: bool) -> list[nn.Linear]:
    layers = [nn.Linear(*pair) for pair in itertools.pairwise(widths)]
    for layer in layers:
        (nn.init.xavier_normal_ if is_top else nn.init.xavier_uniform_)(layer.weight)
        nn.init.normal_(layer.bias, std=math.sqrt(1 / layer.out_features))
    return layers


class Block(DropoutModule):
    """Runs some layers of an MLP, and adds its input to the result if `is_residual`."""

    def __init__(self, *layers: nn.Module, is_residual: bool) -> None:
        super().__init__()
        self.module, self.is_residual = SequentialWithDropout(*layers), is_residual

    def forward(self, x_BD: Tensor, rate: DropoutRate = 0.0) -> Tensor:
        return x_BD + self.module(x_BD, rate) if self.is_residual else self.module(x_BD, rate)


def _mlp(config: DlrmConfig, widths: tuple[int, ...], is_top: bool) -> SequentialWithDropout:
    """Builds the bottom or the top MLP.

    The layers' nesting and positions decide the parameters' names, which must be the benchmark's.
    """
    blocks: list[list[nn.Module]] = []
    hidden = _linears(widths, is_top)
    head = [hidden.pop()] if is_top else []
    for linear in hidden:
        blocks.append([linear, nn.ReLU()])
        if config.use_layer_norm:
            blocks[-1].append(nn.LayerNorm(linear.out_features, LAYER_NORM_EPS))
    if is_top:
        blocks[-1].append(Dropout())
    if not config.use_resnet:
        return SequentialWithDropout(*itertools.chain(*blocks), *head)
    residual = (Block(*layers, is_residual=n > 0) for n, layers in enumerate(blocks))
    return SequentialWithDropout(*residual, *(Block(layer, is_residual=False) for layer in head))


class Dlrm(nn.Module):
    """Predicts the logit of a click from 13 numeric and 26 categorical features.

    The bottom MLP turns the numeric features into one vector, and the table gives one for each
    categorical feature. The top MLP takes the first vector and the dot products of all pairs. With
    `use_resnet`, it takes the embeddings themselves in place of the products.
    """

    def __init__(self, config: DlrmConfig) -> None:
        super().__init__()
        self.config = config
        for number in range(TABLE_CHUNKS):
            chunk = torch.rand(config.vocab_size // TABLE_CHUNKS, config.embed_dim)
            setattr(self, f"embedding_chunk_{number}", nn.Parameter(chunk.mul_(config.table_scale)))
        combined_width = CATEGORIES * config.embed_dim if config.use_resnet else _PAIRS
        top_widths = (config.mlp_bottom_dims[-1] + combined_width, *config.mlp_top_dims)
        self.bot_mlp = _mlp(config, (NUMBERS, *config.mlp_bottom_dims), is_top=False)
        self.top_mlp = _mlp(config, top_widths, is_top=True)
        norm = nn.LayerNorm(config.embed_dim, LAYER_NORM_EPS)
        self.embed_ln = norm if config.use_layer_norm else nn.Identity()

    def forward(self, x_BD: Tensor, rate: DropoutRate = 0.0) -> Tensor:
        dense_BD = self.bot_mlp(x_BD[:, :NUMBERS], rate)
        embedded_BCE = self.embed_ln(self._embed(x_BD[:, NUMBERS:].long() % self.config.vocab_size))
        if self.config.use_resnet:
            combined_BD = embedded_BCE.flatten(1)
        else:
            z_BCE = torch.cat([dense_BD[:, None], embedded_BCE], dim=1)
            combined_BD = _upper_triangle(z_BCE @ z_BCE.mT)
        return self.top_mlp(torch.cat([dense_BD, combined_BD], dim=1), rate)

    def _embed(self, rows_BC: Tensor) -> Tensor:
        """Looks up rows of the embedding table, which is stored as several parameters."""
        chunks = [getattr(self, f"embedding_chunk_{n}") for n in range(TABLE_CHUNKS)]
        if torch.is_grad_enabled():
            # At the benchmark's batch size, joining the chunks moves fewer bytes than looking up
            # every row in each chunk.
            return F.embedding(rows_BC, torch.cat(chunks))
        # An eval has no room for the joined table, because the gradients are still in memory.
        size = len(chunks[0])
        embedded_BCE = F.embedding(rows_BC % size, chunks[0])
        for number, chunk in enumerate(chunks[1:], 1):
            later_BC1 = rows_BC[..., None] >= number * size
            embedded_BCE = torch.where(later_BC1, F.embedding(rows_BC % size, chunk), embedded_BCE)
        return embedded_BCE


class Workload(PyTorchWorkload):
    """Trains DLRM on Criteo in PyTorch."""

    uses_dropout = True

    def build_model(self) -> nn.Module:
        return Dlrm(self.task.model)

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        config = self.task.model
        num_hidden = len(config.mlp_top_dims) - 1
        index = num_hidden if config.use_resnet else num_hidden * (2 + config.use_layer_norm) + 1
        return param_key.startswith(f"top_mlp.{index}.")

    def loss_fn(
        self,
        label_batch: Tensor,
        logits_batch: Tensor,
        mask_batch: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, Tensor]:
        """Returns the binary cross-entropy, and like the benchmark ignores label smoothing.

        The labels, the logits and the mask may each have the shape [B] or [B, 1].
        """
        z_B, y_B = logits_batch.reshape(-1), label_batch.reshape(-1)
        loss_B = -(y_B * F.logsigmoid(z_B) + (1 - y_B) * F.logsigmoid(-z_B))
        return masked_losses(loss_B, None if mask_batch is None else mask_batch.reshape(-1))
