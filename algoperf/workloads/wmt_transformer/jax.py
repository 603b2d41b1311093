"""Implements the Transformer (Vaswani et al., 2017) in JAX, with the benchmark's layer names.

In the names of arrays, B is the batch, L the tokens, M the keys, D the model's width, F the MLP's
width, N the heads, S the size of a head, V the vocabulary and K the beams.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from algoperf import spec
from algoperf.backends.jax import sharding
from algoperf.workloads.common.attention.jax import attend
from algoperf.workloads.common.attention.positions import sinusoids
from algoperf.workloads.jax import JaxWorkload, Pass, dropout, token_losses
from algoperf.workloads.wmt_transformer.beams import BEAMS, CANDIDATES
from algoperf.workloads.wmt_transformer.evaluation import Translator
from algoperf.workloads.wmt_transformer.task import LAYER_NORM_EPS, TransformerConfig, visible

_XAVIER = nn.initializers.xavier_uniform()

KeysAndValues: TypeAlias = tuple[Array, ...]  # Both have the shape [B, M, N, S].


class Context(NamedTuple):
    """Holds the inputs that are the same for all layers of the encoder or the decoder."""

    forward_pass: Pass
    own_BLM: Array  # The mask of self-attention.
    source_BLM: Array | None = None  # The mask of cross-attention, which the encoder lacks.
    encoded_BMD: Array | None = None  # The encoder's output, unless its keys and values are cached.
    first_slot: Array | int = 0  # Where in the cache the keys and values of these tokens go.


class AttentionCache(NamedTuple):
    """Holds the keys and values that a decoder layer keeps between the steps of a search."""

    memory: KeysAndValues | None = None  # Those of the source, for cross-attention.
    cache: KeysAndValues | None = None  # Those of the tokens so far, for self-attention.


class Decoding(NamedTuple):
    """Holds the decoder's state in a search: the source's mask, and each layer's cache."""

    source_B1M: Array
    layers: list[AttentionCache]


class MultiHeadDotProductAttention(nn.Module):
    """Attends to the source if `crosses`, and otherwise to the tokens' own side.

    It also returns the keys and values, which a search passes back in as `cached`.
    """

    config: TransformerConfig
    crosses: bool

    @nn.compact
    def __call__(
        self, x_BLD: Array, context: Context, cached: KeysAndValues | None
    ) -> tuple[Array, KeysAndValues]:
        config, heads = self.config, self.config.num_heads
        dense = functools.partial(
            nn.DenseGeneral, use_bias=False, dtype=context.forward_pass.dtype, kernel_init=_XAVIER
        )

        def project(x_BLD: Any, *names: str) -> KeysAndValues:
            return tuple(dense((heads, config.emb_dim // heads), name=n)(x_BLD) for n in names)

        if self.crosses:
            kv = cached or project(context.encoded_BMD, "key", "value")
        else:
            kv = project(x_BLD, "key", "value")
            if cached:
                put = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=1)
                kv = jax.tree.map(lambda old, new: put(old, new, context.first_slot), cached, kv)
        # The benchmark's JAX model applied dropout to attention weights only under rules 0.5.
        attention_rate = context.forward_pass.aux_dropout_rate or 0.0
        y_BLNS = attend(
            *project(x_BLD, "query"),
            *kv,
            visible_BLM=context.source_BLM if self.crosses else context.own_BLM,
            scale=config.attention_scale,
            drop=lambda weights: dropout(self, weights, attention_rate),
        )
        return dense(config.emb_dim, axis=(-2, -1), name="out")(y_BLNS), kv


class MlpBlock(nn.Module):
    """Applies a two-layer MLP to each token. Its second result is None, since it has no cache."""

    config: TransformerConfig

    @nn.compact
    def __call__(self, x_BLD: Array, forward_pass: Pass) -> tuple[Array, None]:
        config = self.config
        dense = functools.partial(
            nn.Dense,
            dtype=forward_pass.dtype,
            kernel_init=_XAVIER,
            bias_init=nn.initializers.normal(1e-6),
        )
        h_BLF = getattr(nn, config.activation)(dense(config.mlp_dim)(x_BLD))
        if config.glu:
            h_BLF = h_BLF * dense(config.mlp_dim)(x_BLD)
        return dense(config.emb_dim)(dropout(self, h_BLF, forward_pass.dropout_rate)), None


class Layer(nn.Module):
    """Applies self-attention, cross-attention if it is in the decoder, and an MLP."""

    config: TransformerConfig

    @nn.compact
    def __call__(
        self, x_BLD: Array, context: Context, cached: AttentionCache
    ) -> tuple[Array, AttentionCache]:
        config, forward_pass, memory = self.config, context.forward_pass, None

        def residual(
            x_BLD: Array, sublayer: Callable[..., Any], *arguments: Any
        ) -> tuple[Array, Any]:
            norm = nn.LayerNorm(LAYER_NORM_EPS, forward_pass.dtype)
            y_BLD, keys_and_values = sublayer(norm(x_BLD) if config.pre_ln else x_BLD, *arguments)
            x_BLD = x_BLD + dropout(self, y_BLD, forward_pass.dropout_rate)
            return (x_BLD if config.pre_ln else norm(x_BLD)), keys_and_values

        attention = functools.partial(MultiHeadDotProductAttention, config)
        x_BLD, cache = residual(x_BLD, attention(crosses=False), context, cached.cache)
        if context.source_BLM is not None:
            x_BLD, memory = residual(x_BLD, attention(crosses=True), context, cached.memory)
        return residual(x_BLD, MlpBlock(config), forward_pass)[0], AttentionCache(memory, cache)


class Stack(nn.Module):
    """Runs the layers of the encoder or of the decoder."""

    config: TransformerConfig
    prefix: str

    @nn.compact
    def __call__(
        self, x_BLD: Array, context: Context, cached: list[AttentionCache] | None = None
    ) -> tuple[Array, list[AttentionCache]]:
        config, forward_pass = self.config, context.forward_pass
        x_BLD = dropout(self, x_BLD, forward_pass.dropout_rate)
        cached = list(cached or [AttentionCache()] * config.num_layers)
        for n in range(config.num_layers):
            layer = Layer(config, name=f"{self.prefix}block_{n}")
            x_BLD, cached[n] = layer(x_BLD, context, cached[n])
        if config.pre_ln:
            norm = nn.LayerNorm(LAYER_NORM_EPS, forward_pass.dtype, name=f"{self.prefix}_layernorm")
            x_BLD = norm(x_BLD)
        return x_BLD, cached


class Transformer(nn.Module):
    """Returns the logits of each target token, given the source and the targets before it.

    One embedding table serves the source, the targets and the output layer.
    """

    config: TransformerConfig
    max_length: int

    def setup(self) -> None:
        config, normal = self.config, nn.initializers.normal(1.0)
        self.shared_embedding = nn.Embed(config.vocab_size, config.emb_dim, embedding_init=normal)
        self.encoder, self.decoder = Stack(config, "encoder"), Stack(config, "encoderdecoder")

    def __call__(self, batch: spec.Batch, forward_pass: Pass) -> Array:
        return self.teacher_forced(batch, forward_pass)[0]

    def teacher_forced(
        self, batch: spec.Batch, forward_pass: Pass
    ) -> tuple[Array, list[AttentionCache]]:
        """Returns the logits for the batch's targets, and each decoder layer's keys and values."""
        context = Context(forward_pass, visible(batch, "inputs", "inputs"))
        x_BMD = self._embed(batch["inputs"], batch.get("inputs_position"))
        context = context._replace(
            encoded_BMD=self.encoder(x_BMD, context)[0],
            own_BLM=jnp.tril(visible(batch, "targets", "targets")),
            source_BLM=visible(batch, "targets", "inputs"),
        )
        # The whole row is shifted, so a packed sentence's first input is the end token of the
        # sentence before it.
        shifted_BL = jnp.pad(batch["targets"][:, :-1], ((0, 0), (1, 0)))
        return self.decode(shifted_BL, batch.get("targets_position"), context, None)

    def decode(
        self,
        ids_BL: Array,
        positions_BL: Array | None,
        context: Context,
        cached: list[AttentionCache] | None,
    ) -> tuple[Array, list[AttentionCache]]:
        x_BLD, cached = self.decoder(self._embed(ids_BL, positions_BL), context, cached)
        table_VD = self.shared_embedding.embedding.astype(x_BLD.dtype)
        return (x_BLD * self.config.emb_dim**-0.5) @ table_VD.T, cached

    def _embed(self, ids_BL: Array, positions_BL: Array | None) -> Array:
        table = jnp.asarray(sinusoids(self.max_length, self.config.emb_dim))
        position_rows = table[: ids_BL.shape[1]] if positions_BL is None else table[positions_BL]
        return self.shared_embedding(ids_BL) + position_rows


def _by_rows(arrays: Any) -> Any:
    """Shards the arrays over the devices by their first axis.

    Left to the compiler, a state's layout could change, and each layout would be another program.
    """
    return jax.lax.with_sharding_constraint(arrays, sharding("batch"))


def _with_slots(cache: KeysAndValues | None, slots: int) -> KeysAndValues:
    """Pads the cached keys and values with zeros, to `slots` slots."""
    assert cache is not None
    return tuple(jnp.pad(x, ((0, 0), (0, slots - x.shape[1]), (0, 0), (0, 0))) for x in cache)


# Translator's `example_metrics` replaces the jitted one, because the search runs on the host.
class Workload(Translator, JaxWorkload):  # type: ignore[misc]
    """Trains the Transformer on WMT in JAX."""

    output_layer = "shared_embedding"
    loss_fn = staticmethod(token_losses)

    def build_model(self) -> nn.Module:
        return Transformer(self.task.model, self.task.max_length)

    def example_inputs(self) -> spec.Batch:
        return dict.fromkeys(("inputs", "targets"), jnp.ones((1, 1), jnp.int32))

    @jax.jit(static_argnums=0)
    def token_metrics(self, params: Any, batch: spec.Batch) -> dict[str, Array]:
        logits_BLV = self._eval_logits(params, None, batch, None)
        loss_BL = token_losses(batch["targets"], logits_BLV)["per_example"]
        is_correct_BL = logits_BLV.argmax(-1) == batch["targets"]
        return {
            "accuracy": jnp.where(jnp.isfinite(loss_BL), is_correct_BL, jnp.nan),
            "loss": loss_BL,
        }

    @jax.jit(static_argnums=(0, 3))
    def start_decoding(self, params: Any, inputs_BM: Array, slots: int) -> Decoding:
        # Decoding one token makes each layer compute the source's keys and values. That token's
        # own keys and values are then zeroed.
        batch = {"inputs": inputs_BM, "targets": inputs_BM[:, :1]}
        _, layers = self._apply(params, "teacher_forced", batch, self._eval_pass)
        emptied = [
            AttentionCache(layer.memory, jax.tree.map(jnp.zeros_like, layer.cache))
            for layer in layers
        ]
        layers = [layer._replace(cache=_with_slots(layer.cache, slots)) for layer in emptied]
        return _by_rows(Decoding((inputs_BM > 0)[:, None], layers))

    @jax.jit(static_argnums=0, donate_argnums=2)
    def decode_step(
        self,
        params: Any,
        state: Decoding,
        tokens_BK: Array,
        positions_BK: Array,
        visible_BKM: Array,
    ) -> tuple[Decoding, Array, Array]:
        context = Context(self._eval_pass, visible_BKM, state.source_B1M)
        context = context._replace(first_slot=BEAMS * positions_BK[0, 0])
        logits_BKV, layers = self._apply(
            params, "decode", tokens_BK, positions_BK, context, state.layers
        )
        best = jax.lax.top_k(jax.nn.log_softmax(logits_BKV.astype(jnp.float32)), CANDIDATES)
        return _by_rows((state._replace(layers=layers), *best))

    @jax.jit(static_argnums=(0, 3))
    def resized(self, state: Decoding, rows: Array, slots: int) -> Decoding:
        state = jax.tree.map(lambda x: x[rows], state)
        layers = [layer._replace(cache=_with_slots(layer.cache, slots)) for layer in state.layers]
        return _by_rows(state._replace(layers=layers))

    @property
    def _eval_pass(self) -> Pass:
        return Pass(dtype=jnp.bfloat16 if self._backend.options.precision == "bfloat16" else None)

    def _apply(self, params: Any, method: str, *arguments: Any) -> Any:
        return self.build_model().apply({"params": params}, *arguments, method=method)
