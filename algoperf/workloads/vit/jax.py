"""Implements the Vision Transformer in JAX.

The layers have the benchmark's names, because submissions pick parameters by name.

In the names of arrays, B is the batch, H and W the rows and columns, C the channels, L the tokens,
D the model's width, F the MLP's width, N the heads and S the size of a head.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

from algoperf import spec
from algoperf.workloads.common.attention.jax import attend_fused, can_fuse
from algoperf.workloads.common.attention.positions import sinusoids
from algoperf.workloads.common.classification.jax import Classifier
from algoperf.workloads.jax import Pass, dropout
from algoperf.workloads.vit.task import LAYER_NORM_EPS, ViTConfig

_XAVIER = nn.initializers.xavier_uniform()


def _layer_norm(forward_pass: Pass, name: str) -> nn.Module:
    return nn.LayerNorm(LAYER_NORM_EPS, dtype=forward_pass.dtype, name=name)


def _attention(config: ViTConfig, forward_pass: Pass, name: str) -> nn.Module:
    def attention_fn(q_BLNS: Array, k_BLNS: Array, v_BLNS: Array) -> Array:
        if can_fuse(forward_pass, q_BLNS, k_BLNS):
            return attend_fused(q_BLNS, k_BLNS, v_BLNS)
        return nn.dot_product_attention(q_BLNS, k_BLNS, v_BLNS, dtype=forward_pass.dtype)

    return nn.MultiHeadDotProductAttention(
        config.num_heads,
        dtype=forward_pass.dtype,
        kernel_init=_XAVIER,
        attention_fn=attention_fn,
        name=name,
    )


def position_embedding(rows: int, columns: int, width: int) -> np.ndarray:
    """Returns a fixed embedding for each patch: sinusoids of its column, then of its row."""
    table = sinusoids(max(rows, columns), width // 2)
    row, column = np.divmod(np.arange(rows * columns), columns)
    return np.concatenate([table[column], table[row]], axis=1)


class MlpBlock(nn.Module):
    """Applies a two-layer MLP with a GELU to each token, and a gate if `gated`."""

    config: ViTConfig
    gated: bool

    @nn.compact
    def __call__(self, x_BLD: Array, forward_pass: Pass, rate: float | Array) -> Array:
        if not self.gated:
            return self._layers(x_BLD, forward_pass, rate)
        # With the gate, a step would fill a V100's memory. So only the results of the matrix
        # products are kept for the backward pass, which computes the cheap operations again.
        layers = functools.partial(MlpBlock._layers, forward_pass=forward_pass, rate=rate)
        return nn.remat(layers, policy=jax.checkpoint_policies.dots_saveable)(self, x_BLD)

    @nn.nowrap
    def _layers(self, x_BLD: Array, forward_pass: Pass, rate: float | Array) -> Array:
        dense = functools.partial(
            nn.Dense,
            dtype=forward_pass.dtype,
            kernel_init=_XAVIER,
            bias_init=nn.initializers.normal(1e-6),
        )
        h_BLF = nn.gelu(dense(self.config.mlp_width)(x_BLD), approximate=True)
        if self.gated:
            # Unlike the usual GLU, the benchmark computes the gate from the activated vector.
            h_BLF = h_BLF * dense(self.config.mlp_width)(h_BLF)
        return dense(self.config.width)(dropout(self, h_BLF, rate))


class Block(nn.Module):
    """Applies self-attention and then an MLP, each with a residual connection and a layer norm."""

    config: ViTConfig

    @nn.compact
    def __call__(self, x_BLD: Array, forward_pass: Pass) -> Array:
        rate = forward_pass.dropout_rate
        norm0 = _layer_norm(forward_pass, "LayerNorm_0")
        norm2 = _layer_norm(forward_pass, "LayerNorm_2")
        attention = _attention(self.config, forward_pass, "MultiHeadDotProductAttention_1")
        mlp = MlpBlock(self.config, self.config.use_glu, name="MlpBlock_3")
        if self.config.use_post_layer_norm:
            x_BLD = norm0(x_BLD + dropout(self, attention(x_BLD), rate))
            return norm2(x_BLD + dropout(self, mlp(x_BLD, forward_pass, rate), rate))
        x_BLD = x_BLD + dropout(self, attention(norm0(x_BLD)), rate)
        return x_BLD + dropout(self, mlp(norm2(x_BLD), forward_pass, rate), rate)


class Encoder(nn.Module):
    """Runs the blocks, and then a last layer norm unless each block ends with one."""

    config: ViTConfig

    @nn.compact
    def __call__(self, x_BLD: Array, forward_pass: Pass) -> Array:
        for number in range(self.config.depth):
            x_BLD = Block(self.config, name=f"encoderblock_{number}")(x_BLD, forward_pass)
        if self.config.use_post_layer_norm:
            return x_BLD
        return _layer_norm(forward_pass, "encoder_layernorm")(x_BLD)


class AttentionPool(nn.Module):
    """Pools the tokens into one vector, by letting a learnt probe attend to them."""

    config: ViTConfig

    @nn.compact
    def __call__(self, x_BLD: Array, forward_pass: Pass) -> Array:
        probe_11D = self.param("probe", _XAVIER, (1, 1, self.config.width))
        attention = _attention(self.config, forward_pass, "MultiHeadDotProductAttention_0")
        z_BD = attention(jnp.repeat(probe_11D, len(x_BLD), axis=0), x_BLD)[:, 0]
        mlp = MlpBlock(self.config, gated=False, name="MlpBlock_0")
        return z_BD + mlp(_layer_norm(forward_pass, "LayerNorm_0")(z_BD), forward_pass, 0.0)


class ViT(nn.Module):
    """Cuts each image into patches, encodes and pools them, and returns the logits."""

    config: ViTConfig
    classes: int

    @nn.compact
    def __call__(self, x_BHWC: Array, forward_pass: Pass) -> Array:
        config, dtype, patch = self.config, forward_pass.dtype, (self.config.patch_size,) * 2
        x_BHWD = nn.Conv(
            config.width, patch, patch, padding="VALID", dtype=dtype, name="conv_patch_extract"
        )(x_BHWC)
        batch, rows, columns, width = x_BHWD.shape
        x_BLD = x_BHWD.reshape(batch, -1, width) + position_embedding(rows, columns, width)
        x_BLD = dropout(self, x_BLD, forward_pass.dropout_rate)
        x_BLD = Encoder(config, name="Transformer")(x_BLD, forward_pass)
        if config.use_map:
            x_BD = AttentionPool(config, name="MAPHead_0")(x_BLD, forward_pass)
        else:
            x_BD = x_BLD.mean(1)
        x_BD = jnp.tanh(nn.Dense(width, dtype=dtype, name="pre_logits")(x_BD))
        zeros = nn.initializers.zeros
        return nn.Dense(self.classes, dtype=dtype, kernel_init=zeros, name="head")(x_BD)


class Workload(Classifier):
    """Trains a Vision Transformer in JAX."""

    output_layer = "head"

    def build_model(self) -> nn.Module:
        return ViT(self.task.model, self.task.num_classes)

    def init_model_fn(self, rng: spec.RandomState) -> spec.ModelInitState:
        # The benchmark's ViT starts with an empty state, though its model_fn returns None.
        return super().init_model_fn(rng)[0], {}
