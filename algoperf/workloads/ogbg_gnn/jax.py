"""Implements the graph network in JAX, with Flax's default initialisation.

In the names of arrays, S is the shards of the batch, N the nodes, E the edges, G the graphs, I a
shard's indices, D the features and T the tasks, of which there is one for each property. v, e and g
are the features of the nodes, of the edges and of whole graphs.
"""

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax import Array
from jax.ops import segment_sum

from algoperf import spec
from algoperf.data.datasets.ogbg import ATOM_FEATURES, BOND_FEATURES, MISSING, TASKS, shard_count
from algoperf.data.pipeline.batches import GraphsTuple
from algoperf.workloads.jax import JaxWorkload, Pass, dropout
from algoperf.workloads.ogbg_gnn.task import LAYER_NORM_EPS, GnnConfig, require_label_shapes

# Arrays of indices have the shards on their first axis, and count from the start of their shard.
# From that, XLA can tell that a device needs only its own rows. Given indices into the whole batch,
# it would gather all rows on every device.


def _by_shard(rows: Array, shards: int) -> Array:
    return rows.reshape(shards, len(rows) // shards, *rows.shape[1:])


def _take(rows: Array, indices_SI: Array) -> Array:
    """Returns the row that each index names in its shard."""
    take_in_each_shard = jax.vmap(lambda rows, indices: rows[indices])
    return jax.lax.collapse(take_in_each_shard(_by_shard(rows, len(indices_SI)), indices_SI), 0, 2)


def _sums(rows: Array, owners_SI: Array, count: int) -> Array:
    """Returns, for each of the batch's `count` nodes or graphs, the sum of the rows it owns."""
    shards = len(owners_SI)
    sum_in_each_shard = jax.vmap(lambda rows, owners: segment_sum(rows, owners, count // shards))
    return jax.lax.collapse(sum_in_each_shard(_by_shard(rows, shards), owners_SI), 0, 2)


def _owners(counts_G: Array, total: int, shards: int) -> Array:
    """Returns the graph of each of the batch's `total` nodes or edges."""

    def in_a_shard(counts: Array) -> Array:
        return jnp.repeat(jnp.arange(len(counts)), counts, total_repeat_length=total // shards)

    return jax.vmap(in_a_shard)(_by_shard(counts_G, shards))


class Gnn(nn.Module):
    """Returns each graph's logits, after several steps of message passing.

    A step updates the edges, then the nodes, then each graph's global features, each by an MLP.
    """

    config: GnnConfig

    @nn.compact
    def __call__(self, graphs: GraphsTuple, forward_pass: Pass) -> Array:
        config, dtype = self.config, forward_pass.dtype
        activation = getattr(nn, config.activation_fn_name)  # Flax's GELU approximates with tanh.

        def mlp(*parts: Array) -> Array:
            x = jnp.concatenate(parts, axis=1)
            for width in config.hidden_dims:
                x = nn.LayerNorm(LAYER_NORM_EPS, dtype)(nn.Dense(width, dtype=dtype)(x))
                x = dropout(self, activation(x), forward_pass.dropout_rate)
            return x

        v_ND = nn.Dense(config.latent_dim, dtype=dtype, name="node_embedding")(graphs.nodes)
        e_ED = nn.Dense(config.latent_dim, dtype=dtype, name="edge_embedding")(graphs.edges)
        N, E, G = len(v_ND), len(e_ED), len(graphs.n_node)
        g_GD = jnp.zeros((G, TASKS), v_ND.dtype)
        S = shard_count(N, E, G)
        graph_SN, graph_SE = _owners(graphs.n_node, N, S), _owners(graphs.n_edge, E, S)
        ends = [_by_shard(end, S) % (N // S) for end in (graphs.senders, graphs.receivers)]
        for _ in range(config.num_message_passing_steps):
            e_ED = mlp(e_ED, *(_take(v_ND, end) for end in ends), _take(g_GD, graph_SE))
            v_ND = mlp(v_ND, *(_sums(e_ED, end, N) for end in ends), _take(g_GD, graph_SN))
            g_GD = mlp(_sums(v_ND, graph_SN, G), _sums(e_ED, graph_SE, G), g_GD)
        return nn.Dense(TASKS, dtype=dtype)(g_GD)


class Workload(JaxWorkload):
    """Trains the graph network on ogbg-molpcba in JAX."""

    def build_model(self) -> nn.Module:
        return Gnn(self.task.model)

    def example_inputs(self) -> GraphsTuple:
        nodes, edges = jnp.zeros((1, ATOM_FEATURES)), jnp.zeros((1, BOND_FEATURES))
        zero = jnp.zeros(1, jnp.int32)
        return GraphsTuple(nodes, edges, zero, zero, {}, zero + 1, zero + 1)

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        config = self.task.model
        hidden_layers = 3 * config.num_message_passing_steps * len(config.hidden_dims)
        return param_key == f"Dense_{hidden_layers}"

    def loss_fn(
        self,
        label_batch: Array,
        logits_batch: Array,
        mask_batch: Array | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, Array]:
        """Returns the binary cross-entropy of each known label, and counts labels, not graphs.

        As in the benchmark, label smoothing is divided by the number of tasks, and not by 2.
        """
        require_label_shapes(label_batch, logits_batch, mask_batch)
        assert mask_batch is not None
        y_GT = jnp.where(mask_batch, label_batch, 0)
        y_GT = (1 - label_smoothing) * y_GT + label_smoothing / y_GT.shape[1]
        loss_GT = jnp.where(mask_batch, optax.sigmoid_binary_cross_entropy(logits_batch, y_GT), 0)
        count = mask_batch.sum()
        return {"summed": loss_GT.sum(), "n_valid_examples": count, "per_example": loss_GT}

    def _output_metrics(self, z_GT: Array, batch: spec.Batch) -> dict[str, Array]:
        y_GT, known_GT = batch["targets"], batch["weights"]
        return {
            "accuracy": jnp.where(jnp.isfinite(z_GT), (z_GT > 0) == y_GT, jnp.nan),
            "loss": self.loss_fn(y_GT, z_GT, known_GT)["per_example"],
            "scores": jnp.where(jnp.isfinite(z_GT), nn.sigmoid(z_GT), jnp.nan),
            "labels": jnp.where(known_GT, y_GT, MISSING),
        }
