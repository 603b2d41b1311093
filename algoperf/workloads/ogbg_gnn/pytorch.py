"""Implements the graph network in PyTorch.

In the names of tensors, N is the nodes, E the edges, G the graphs, D the features and T the tasks,
of which there is one for each property. v, e and g are the features of the nodes, of the edges and
of whole graphs.
"""

import functools
import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from algoperf import spec
from algoperf.data.datasets.ogbg import ATOM_FEATURES, BOND_FEATURES, MISSING, TASKS
from algoperf.data.pipeline.batches import GraphsTuple
from algoperf.workloads.ogbg_gnn.task import LAYER_NORM_EPS, GnnConfig, require_label_shapes
from algoperf.workloads.pytorch import (
    Dropout,
    DropoutRate,
    PyTorchWorkload,
    SequentialWithDropout,
    lecun_normal_,
)

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": functools.partial(nn.GELU, "tanh"),
    "silu": nn.SiLU,
}


def _linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    lecun_normal_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _mlp(config: GnnConfig, inputs: int) -> SequentialWithDropout:
    mlp = SequentialWithDropout()
    for number, widths in enumerate(itertools.pairwise([inputs, *config.hidden_dims])):
        mlp.add_module(f"dense_{number}", _linear(*widths))
        mlp.add_module(f"norm_{number}", nn.LayerNorm(widths[1], LAYER_NORM_EPS))
        mlp.add_module(f"activation_{number}", _ACTIVATIONS[config.activation_fn_name]())
        mlp.add_module(f"dropout_{number}", Dropout())
    return mlp


def _sums(rows: Tensor, owners: Tensor, count: int) -> Tensor:
    """Returns, for each of `count` nodes or graphs, the sum of the rows that it owns."""
    return rows.new_zeros(count, *rows.shape[1:]).index_add(0, owners, rows)


def _owners(counts_G: Tensor, total: int) -> Tensor:
    """Returns the graph of each of the batch's `total` nodes or edges.

    `repeat_interleave` would do the same, but would leave an XLA device for the host.
    """
    return _sums(torch.ones_like(counts_G), counts_G.cumsum(0), total + 1)[:-1].cumsum(0)


class Round(nn.Module):
    """Passes messages once: it updates the edges, then the nodes, then the global features."""

    def __init__(self, config: GnnConfig, width: int, global_width: int) -> None:
        super().__init__()
        new_width = config.hidden_dims[-1]
        self.update_edge_fn = _mlp(config, 3 * width + global_width)
        self.update_node_fn = _mlp(config, width + 2 * new_width + global_width)
        self.update_global_fn = _mlp(config, 2 * new_width + global_width)

    def forward(
        self, graphs: GraphsTuple, graph_N: Tensor, graph_E: Tensor, rate: DropoutRate
    ) -> GraphsTuple:
        v_ND, e_ED, g_GD = graphs.nodes, graphs.edges, graphs.globals
        ends = graphs.senders, graphs.receivers
        parts = [e_ED, *(v_ND.index_select(0, end) for end in ends), g_GD.index_select(0, graph_E)]
        e_ED = self.update_edge_fn(torch.cat(parts, dim=1), rate)
        parts = [
            v_ND,
            *(_sums(e_ED, end, len(v_ND)) for end in ends),
            g_GD.index_select(0, graph_N),
        ]
        v_ND = self.update_node_fn(torch.cat(parts, dim=1), rate)
        parts = [_sums(v_ND, graph_N, len(g_GD)), _sums(e_ED, graph_E, len(g_GD)), g_GD]
        g_GD = self.update_global_fn(torch.cat(parts, dim=1), rate)
        return graphs._replace(nodes=v_ND, edges=e_ED, globals=g_GD)


class Gnn(nn.Module):
    """Returns each graph's logits, after several rounds of message passing."""

    def __init__(self, config: GnnConfig) -> None:
        super().__init__()
        width, later_rounds = config.hidden_dims[-1], config.num_message_passing_steps - 1
        self.node_embedder = _linear(ATOM_FEATURES, config.latent_dim)
        self.edge_embedder = _linear(BOND_FEATURES, config.latent_dim)
        widths = [(config.latent_dim, TASKS), *[(width, width)] * later_rounds]
        self.graph_network = nn.ModuleList(Round(config, *pair) for pair in widths)
        self.decoder = _linear(width, TASKS)

    def forward(self, graphs: GraphsTuple, rate: DropoutRate = 0.0) -> Tensor:
        v_ND, e_ED = self.node_embedder(graphs.nodes), self.edge_embedder(graphs.edges)
        graph_N, graph_E = _owners(graphs.n_node, len(v_ND)), _owners(graphs.n_edge, len(e_ED))
        g_GD = v_ND.new_zeros(len(graphs.n_node), TASKS)
        graphs = graphs._replace(nodes=v_ND, edges=e_ED, globals=g_GD)
        for step in self.graph_network:
            graphs = step(graphs, graph_N, graph_E, rate)
        return self.decoder(graphs.globals)


class Workload(PyTorchWorkload):
    """Trains the graph network on ogbg-molpcba in PyTorch."""

    output_layer = "decoder"
    uses_dropout = True

    def build_model(self) -> nn.Module:
        return Gnn(self.task.model)

    def loss_fn(
        self,
        label_batch: Tensor,
        logits_batch: Tensor,
        mask_batch: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, Tensor]:
        """Returns the binary cross-entropy of each known label, and counts labels, not graphs.

        As in the benchmark, label smoothing is divided by the number of tasks, and not by 2.
        """
        require_label_shapes(label_batch, logits_batch, mask_batch)
        assert mask_batch is not None
        known_GT = mask_batch.bool()
        y_GT = torch.where(known_GT, label_batch, 0).to(logits_batch.dtype)
        y_GT = (1 - label_smoothing) * y_GT + label_smoothing / y_GT.shape[1]
        loss_GT = F.binary_cross_entropy_with_logits(logits_batch, y_GT, reduction="none")
        loss_GT = torch.where(known_GT, loss_GT, 0)
        return {"summed": loss_GT.sum(), "n_valid_examples": known_GT.sum(), "per_example": loss_GT}

    def _output_metrics(self, z_GT: Tensor, batch: spec.Batch) -> dict[str, Tensor]:
        y_GT, known_GT = batch["targets"], batch["weights"]
        return {
            "accuracy": torch.where(z_GT.isfinite(), ((z_GT > 0) == y_GT).float(), torch.nan),
            "loss": self.loss_fn(y_GT, z_GT, known_GT)["per_example"],
            "scores": torch.where(z_GT.isfinite(), z_GT.sigmoid(), torch.nan),
            "labels": torch.where(known_GT.bool(), y_GT, MISSING),
        }
