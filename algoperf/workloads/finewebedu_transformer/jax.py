"""Implements the language model in JAX, with the benchmark's layer names.

In the names of arrays, B is the batch, L the tokens, D the model's width, F the MLP's width, N the
heads, S the size of a head and H half of that size.
"""

from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from algoperf.workloads.common.attention.jax import attend, attend_fused, can_fuse
from algoperf.workloads.finewebedu_transformer.task import (
    EPS,
    INIT_STDDEV,
    LmConfig,
    LmTask,
    first_attention_scale,
)
from algoperf.workloads.jax import JaxWorkload, Pass, token_losses


def _dense(features: Any, stddev: float, forward_pass: Pass, name: str) -> nn.Module:
    init = nn.initializers.normal(stddev)
    return nn.DenseGeneral(
        features, use_bias=False, dtype=forward_pass.dtype, kernel_init=init, name=name
    )


class CausalAttn(nn.Module):
    """Applies causal self-attention, with rotary positions and unit-length queries and keys.

    A learnt scalar takes the place of the usual 1 / sqrt(S).
    """

    config: LmConfig
    seq_len: int

    @nn.compact
    def __call__(self, x_BLD: Array, forward_pass: Pass) -> Array:
        config, (_, length, width) = self.config, x_BLD.shape
        cos_L1H, sin_L1H = config.rope_table(length)

        def rope_then_qk_norm(x_BLNS: Array) -> Array:
            a, b = x_BLNS[..., 0::2], x_BLNS[..., 1::2]
            pairs = a * cos_L1H - b * sin_L1H, b * cos_L1H + a * sin_L1H
            y_BLNS = jnp.stack(pairs, axis=-1).reshape(x_BLNS.shape)
            norm_BLN1 = jnp.linalg.norm(y_BLNS, axis=-1, keepdims=True)
            return (y_BLNS / (norm_BLN1 + EPS)).astype(x_BLNS.dtype)

        heads_shape = config.num_heads, width // config.num_heads
        q_BLNS, k_BLNS, v_BLNS = (
            _dense(heads_shape, INIT_STDDEV, forward_pass, name)(x_BLD)
            for name in ("query", "key", "value")
        )
        first_scale = nn.initializers.constant(first_attention_scale(self.seq_len))
        scale = self.param("attn_scale", first_scale, (), jnp.float32)
        q_BLNS, k_BLNS = rope_then_qk_norm(q_BLNS), rope_then_qk_norm(k_BLNS)
        if can_fuse(forward_pass, q_BLNS, k_BLNS):
            q_BLNS = (scale * q_BLNS).astype(k_BLNS.dtype)
            y_BLNS = attend_fused(q_BLNS, k_BLNS, v_BLNS, causal=True, scale=1.0)
        else:
            visible_1LL = jnp.tri(length, dtype=bool)[None]
            y_BLNS = attend(q_BLNS, k_BLNS, v_BLNS, visible_BLM=visible_1LL, scale=scale)
        out = _dense(width, config.residual_stddev, forward_pass, "attn_out_proj")
        return out(y_BLNS.reshape(x_BLD.shape))


class Mlp(nn.Module):
    """Applies a feed-forward layer with a gated linear unit."""

    config: LmConfig

    @nn.compact
    def __call__(self, x_BLD: Array, forward_pass: Pass) -> Array:
        config = self.config
        # The benchmark's gate is a sigmoid, so this is a plain GLU and not SwiGLU.
        h_BLF = nn.glu(_dense(2 * config.mlp_width, INIT_STDDEV, forward_pass, "Dense_0")(x_BLD))
        return _dense(config.emb_dim, config.residual_stddev, forward_pass, "Dense_1")(h_BLF)


class Block(nn.Module):
    """Applies attention and then the MLP, each as a residual branch with an RMS norm first."""

    config: LmConfig
    seq_len: int

    @nn.compact
    def __call__(self, x_BLD: Array, forward_pass: Pass) -> Array:
        attention = CausalAttn(self.config, self.seq_len)
        x_BLD += attention(nn.RMSNorm(EPS, forward_pass.dtype)(x_BLD), forward_pass)
        return x_BLD + Mlp(self.config)(nn.RMSNorm(EPS, forward_pass.dtype)(x_BLD), forward_pass)


class Transformer(nn.Module):
    """Returns the logits of each next token. The output layer shares the embedding's weights."""

    config: LmConfig
    seq_len: int

    @nn.compact
    def __call__(self, ids_BL: Array, forward_pass: Pass) -> Array:
        config, init = self.config, nn.initializers.normal(INIT_STDDEV)
        embed = nn.Embed(config.vocab_size, config.emb_dim, embedding_init=init, name="embed")
        x_BLD = embed(ids_BL)
        for number in range(config.num_layers):
            x_BLD = Block(config, self.seq_len, name=f"blocks_{number}")(x_BLD, forward_pass)
        x_BLD = nn.RMSNorm(EPS, forward_pass.dtype, name="out_ln")(x_BLD)
        return x_BLD @ embed.embedding.astype(x_BLD.dtype).T


class Workload(JaxWorkload):
    """Trains the language model on FineWeb-Edu in JAX."""

    task: LmTask
    output_layer = "embed"  # The embedding also computes the logits.
    loss_fn = staticmethod(token_losses)

    def build_model(self) -> nn.Module:
        return Transformer(self.task.model, self.task.seq_len)

    def example_inputs(self) -> Array:
        return jnp.zeros((1, 1), jnp.int32)
