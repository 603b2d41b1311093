"""Implements DLRM in JAX.

In the names of arrays, B is the batch, C the categorical features, V the rows of the embedding
table, E the width of an embedding and D any other width.
"""

import math

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

from algoperf import spec
from algoperf.data.datasets.criteo import CATEGORIES, NUMBERS
from algoperf.workloads.criteo_dlrm.task import LAYER_NORM_EPS, DlrmConfig
from algoperf.workloads.jax import JaxWorkload, Pass, dropout, masked_losses

_BOTTOM_INIT = nn.initializers.glorot_uniform()
_TOP_INIT = nn.initializers.variance_scaling(1, "fan_avg", "normal")


class Dlrm(nn.Module):
    """Predicts the logit of a click from 13 numeric and 26 categorical features.

    The bottom MLP turns the numeric features into one vector, and the table gives one for each
    categorical feature. The top MLP takes the first vector and the dot products of all pairs. With
    `use_resnet`, it takes the embeddings themselves in place of the products.
    """

    config: DlrmConfig

    @nn.compact
    def __call__(self, x_BD: Array, forward_pass: Pass) -> Array:
        config, dtype = self.config, forward_pass.dtype

        def linear(x_BD: Array, width: int, init: nn.initializers.Initializer) -> Array:
            bias_init = nn.initializers.normal(math.sqrt(1 / width))
            return nn.Dense(width, kernel_init=init, bias_init=bias_init, dtype=dtype)(x_BD)

        def norm(x: Array) -> Array:
            return nn.LayerNorm(LAYER_NORM_EPS, dtype)(x) if config.use_layer_norm else x

        def mlp(x_BD: Array, widths: tuple[int, ...], is_top: bool) -> Array:
            for number, width in enumerate(widths):
                h_BD = norm(nn.relu(linear(x_BD, width, _TOP_INIT if is_top else _BOTTOM_INIT)))
                if is_top and number == len(widths) - 1:
                    h_BD = dropout(self, h_BD, forward_pass.dropout_rate)
                x_BD = x_BD + h_BD if config.use_resnet and number else h_BD
            return x_BD

        dense_BD = mlp(x_BD[:, :NUMBERS], config.mlp_bottom_dims, is_top=False)
        table_init = nn.initializers.uniform(config.table_scale)
        table_VE = self.param("embedding_table", table_init, (config.vocab_size, config.embed_dim))
        rows_BC = x_BD[:, NUMBERS:].astype(jnp.int32) % config.vocab_size
        embedded_BCE = norm(table_VE[rows_BC]).astype(dense_BD.dtype)
        if config.use_resnet:
            combined_BD = embedded_BCE.reshape(len(x_BD), -1)
        else:
            z_BCE = jnp.concatenate([dense_BD[:, None], embedded_BCE], axis=1)
            # Each vector's product with itself counts too.
            combined_BD = (z_BCE @ z_BCE.mT)[:, *np.triu_indices(1 + CATEGORIES)]
        x_BD = jnp.concatenate([dense_BD, combined_BD], axis=1)
        return linear(mlp(x_BD, config.mlp_top_dims[:-1], is_top=True), 1, _TOP_INIT)


class Workload(JaxWorkload):
    """Trains DLRM on Criteo in JAX."""

    def build_model(self) -> nn.Module:
        return Dlrm(self.task.model)

    def example_inputs(self) -> Array:
        return jnp.zeros((1, NUMBERS + CATEGORIES))

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        layers = self.task.model.mlp_bottom_dims + self.task.model.mlp_top_dims
        return param_key == f"Dense_{len(layers) - 1}"

    def loss_fn(
        self,
        label_batch: Array,
        logits_batch: Array,
        mask_batch: Array | None = None,
        label_smoothing: float = 0.0,
    ) -> dict[str, Array]:
        """Returns the binary cross-entropy, and like the benchmark ignores label smoothing.

        The labels, the logits and the mask may each have the shape [B] or [B, 1].
        """
        z_B, y_B = logits_batch.reshape(-1), label_batch.reshape(-1)
        loss_B = -(y_B * nn.log_sigmoid(z_B) + (1 - y_B) * nn.log_sigmoid(-z_B))
        return masked_losses(loss_B, None if mask_batch is None else mask_batch.reshape(-1))
