"""Implements the Transformer (Vaswani et al., 2017) in PyTorch.

In the names of tensors, B is the batch, L the tokens, M the keys, D the model's width, F the MLP's
width, V the vocabulary, K the beams, and X a key and a value side by side (2D).

A layer's `memory` is its keys and values of the source. Its `cache` is those of the tokens that a
search has decoded so far.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from algoperf import spec
from algoperf.backends.pytorch import unwrap_module
from algoperf.workloads.common.attention.positions import sinusoids
from algoperf.workloads.common.attention.pytorch import attend
from algoperf.workloads.pytorch import DropoutRate, PyTorchWorkload, dropout, token_losses
from algoperf.workloads.wmt_transformer.beams import BEAMS, CANDIDATES
from algoperf.workloads.wmt_transformer.evaluation import Translator
from algoperf.workloads.wmt_transformer.task import LAYER_NORM_EPS, TransformerConfig, visible
from algoperf.workloads.wmt_transformer.train_mode import TrainMode


class Context(NamedTuple):
    """Holds the inputs that are the same for all layers of the encoder or the decoder."""

    own_BLM: Tensor  # The mask of self-attention.
    source_BLM: Tensor | None = None  # The mask of cross-attention, which the encoder lacks.
    slots_L: Tensor | None = None  # Where in the cache the keys and values of these tokens go.
    rate: DropoutRate = 0.0
    attention_rate: DropoutRate = 0.0


class Decoding(NamedTuple):
    """Holds the decoder's state in a search: the source's mask, the memories and the caches."""

    source_B1M: Tensor
    memories: list[Tensor]
    caches: list[Tensor]


def _linear(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    nn.init.xavier_uniform_(layer.weight)
    if bias:
        nn.init.normal_(layer.bias, std=1e-6)
    return layer


class Attention(nn.Module):
    """Attends to the source if it is given a memory, and otherwise to the tokens' own side."""

    def __init__(self, config: TransformerConfig, crosses: bool) -> None:
        super().__init__()
        self.heads, self.scale, width = config.num_heads, config.attention_scale, config.emb_dim
        if crosses:
            self.q_proj, self.kv_proj = _linear(width, width), _linear(width, 2 * width)
        else:
            self.in_proj = _linear(width, 3 * width)
        self.out_proj = _linear(width, width)

    def forward(
        self, x_BLD: Tensor, context: Context, memory_BMX: Tensor | None, cache_BMX: Tensor | None
    ) -> Tensor:
        if memory_BMX is not None:
            q_BLD, kv_BMX, mask_BLM = self.q_proj(x_BLD), memory_BMX, context.source_BLM
        else:
            width, mask_BLM = x_BLD.shape[-1], context.own_BLM
            q_BLD, kv_BMX = self.in_proj(x_BLD).split([width, 2 * width], dim=-1)
        if cache_BMX is not None and context.slots_L is not None:
            kv_BMX = cache_BMX.index_copy_(1, context.slots_L, kv_BMX)
        (k_BMD, v_BMD), rate = kv_BMX.chunk(2, dim=-1), context.attention_rate
        return self.out_proj(
            attend(
                q_BLD, k_BMD, v_BMD, self.heads, visible_BLM=mask_BLM, scale=self.scale, rate=rate
            )
        )


class Layer(nn.Module):
    """Applies self-attention, cross-attention if it is in the decoder, and an MLP."""

    def __init__(self, config: TransformerConfig, decodes: bool) -> None:
        super().__init__()
        self.pre_ln, self.activation = config.pre_ln, getattr(torch, config.activation)
        width, hidden = config.emb_dim, config.mlp_dim
        self.self_attn = Attention(config, crosses=False)
        self.multihead_attn = Attention(config, crosses=True) if decodes else None
        self.linear1 = _linear(width, hidden, bias=True)
        self.linear_glu = _linear(width, hidden, bias=True) if config.glu else None
        self.linear2 = _linear(hidden, width, bias=True)
        self.norm1, self.norm2 = (nn.LayerNorm(width, LAYER_NORM_EPS) for _ in range(2))
        self.norm3 = nn.LayerNorm(width, LAYER_NORM_EPS) if decodes else None

    def forward(
        self, x_BLD: Tensor, context: Context, memory_BMX: Tensor | None, cache_BMX: Tensor | None
    ) -> Tensor:
        def residual(
            x_BLD: Tensor, norm: nn.Module, sublayer: Callable[..., Tensor], *arguments: Any
        ) -> Tensor:
            if self.pre_ln:
                return x_BLD + dropout(sublayer(norm(x_BLD), context, *arguments), context.rate)
            return norm(x_BLD + dropout(sublayer(x_BLD, context, *arguments), context.rate))

        x_BLD = residual(x_BLD, self.norm1, self.self_attn, None, cache_BMX)
        if self.multihead_attn is None or self.norm3 is None:
            return residual(x_BLD, self.norm2, self._mlp)
        x_BLD = residual(x_BLD, self.norm2, self.multihead_attn, memory_BMX, None)
        return residual(x_BLD, self.norm3, self._mlp)

    def _mlp(self, x_BLD: Tensor, context: Context) -> Tensor:
        h_BLF = self.activation(self.linear1(x_BLD))
        if self.linear_glu is not None:
            h_BLF = h_BLF * self.linear_glu(x_BLD)
        return self.linear2(dropout(h_BLF, context.rate))


class Stack(nn.Module):
    """Runs the layers of the encoder or of the decoder."""

    def __init__(self, config: TransformerConfig, decodes: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(config, decodes) for _ in range(config.num_layers))
        self.norm = nn.LayerNorm(config.emb_dim, LAYER_NORM_EPS) if config.pre_ln else nn.Identity()

    def forward(
        self,
        x_BLD: Tensor,
        context: Context,
        memories: Sequence[Tensor] = (),
        caches: Sequence[Tensor] = (),
    ) -> Tensor:
        x_BLD = dropout(x_BLD, context.rate)
        for n, layer in enumerate(self.layers):
            memory_BMX = memories[n] if memories else None
            cache_BMX = caches[n] if caches else None
            x_BLD = layer(x_BLD, context, memory_BMX, cache_BMX)
        return self.norm(x_BLD)


class Transformer(nn.Module):
    """Returns the logits of each target token, given the source and the targets before it.

    One embedding table serves the source, the targets and the output layer.
    """

    position_table: Tensor

    def __init__(self, config: TransformerConfig, max_length: int) -> None:
        super().__init__()
        self.shared_embedding = nn.Embedding(config.vocab_size, config.emb_dim)
        # The benchmark's parameter names have this extra level, as in `encoder.encoder.layers`.
        self.encoder: Any = nn.ModuleDict({"encoder": Stack(config, decodes=False)})
        self.decoder: Any = nn.ModuleDict({"decoder": Stack(config, decodes=True)})
        table = torch.tensor(sinusoids(max_length, config.emb_dim))
        self.register_buffer("position_table", table, persistent=False)

    def forward(
        self, batch: spec.Batch, rate: DropoutRate = 0.0, attention_rate: DropoutRate = 0.0
    ) -> Tensor:
        rates = {"rate": rate, "attention_rate": attention_rate}
        memories = self.encode(batch, **rates)
        # The whole row is shifted, so a packed sentence's first input is the end token of the
        # sentence before it.
        shifted_BL = F.pad(batch["targets"][:, :-1], (1, 0))
        own_BLM = visible(batch, "targets", "targets").tril()
        context = Context(own_BLM, visible(batch, "targets", "inputs"), None, **rates)
        return self.decode(shifted_BL, batch.get("targets_position"), context, memories)

    def encode(self, batch: spec.Batch, **rates: Any) -> list[Tensor]:
        """Encodes the source, and returns the memory of each decoder layer."""
        x_BLD = self._embed(batch["inputs"], batch.get("inputs_position"))
        x_BLD = self.encoder.encoder(x_BLD, Context(visible(batch, "inputs", "inputs"), **rates))
        return [layer.multihead_attn.kv_proj(x_BLD) for layer in self.decoder.decoder.layers]

    def decode(self, ids_BL: Tensor, positions_BL: Tensor | None, *arguments: Any) -> Tensor:
        x_BLD = self.decoder.decoder(self._embed(ids_BL, positions_BL), *arguments)
        return F.linear(x_BLD * x_BLD.shape[-1] ** -0.5, self.shared_embedding.weight)

    def _embed(self, ids_BL: Tensor, positions_BL: Tensor | None) -> Tensor:
        if positions_BL is None:
            return self.shared_embedding(ids_BL) + self.position_table[: ids_BL.shape[1]]
        return self.shared_embedding(ids_BL) + F.embedding(positions_BL, self.position_table)


def _in_eval(step: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a step of decoding run without gradients, on the model without DDP or compilation.

    Compilation does not suit it because its shapes vary, and DDP does not because the ranks take
    different numbers of steps.
    """

    @functools.wraps(step)
    def run(self: "Workload", params: nn.Module, *arguments: Any) -> Any:
        is_bfloat16 = self._backend.options.precision == "bfloat16"
        with (
            torch.no_grad(),
            torch.autocast(self._backend.device.type, torch.bfloat16, is_bfloat16),
        ):
            return step(self, unwrap_module(params), *arguments)

    return run


class Workload(Translator, PyTorchWorkload):
    """Trains the Transformer on WMT in PyTorch."""

    output_layer = "shared_embedding"
    uses_dropout = True
    loss_fn = staticmethod(token_losses)

    @functools.cached_property
    def train_mode(self) -> TrainMode:
        return TrainMode()

    def build_model(self) -> nn.Module:
        return Transformer(self.task.model, self.task.max_length)

    def _enter_mode(self, model: nn.Module, training: bool, dropout_rate: float | None) -> bool:
        """Leaves a model in eval mode, and so without dropout, until the submission changes that.

        The reference's `model_fn` does the same, in this workload alone.
        """
        if training and not unwrap_module(model).training:
            self.train_mode.was_off |= any(self.dropout_rates(dropout_rate))
            if not self.train_mode.is_restored:
                return False
        return super()._enter_mode(model, training, dropout_rate)

    def _as_arguments(self, rates: list[float]) -> list[DropoutRate]:
        """Keeps attention's rate a number if it can, because fused attention takes no tensor.

        Each new number would compile another program. So only a trial's first rate stays a number.
        If a schedule changes the rate, it goes as a tensor, and attention is not fused. Under XLA
        it is always a tensor, since XLA has no fused kernel.
        """
        backend, (rate, attention_rate) = self._backend, super()._as_arguments(rates)
        if isinstance(attention_rate, Tensor) and not backend.is_spmd:
            backend.constant_attention_rate = backend.constant_attention_rate or float(rates[1])
            if rates[1] == backend.constant_attention_rate:
                attention_rate = backend.constant_attention_rate
        return [rate, attention_rate]

    def token_metrics(self, params: nn.Module, batch: spec.Batch) -> dict[str, Tensor]:
        params.eval()  # The pass bypasses the wrappers, but a submission may ask for their mode.
        logits_BLV = self._eval_logits(unwrap_module(params), None, batch, None)
        loss_BL = token_losses(batch["targets"], logits_BLV)["per_example"]
        is_correct_BL = (logits_BLV.argmax(-1) == batch["targets"]).float()
        return {"accuracy": is_correct_BL.where(loss_BL.isfinite(), torch.nan), "loss": loss_BL}

    @_in_eval
    def start_decoding(self, params: Transformer, inputs_BM: Tensor, slots: int) -> Decoding:
        memories = params.encode({"inputs": inputs_BM})
        # A cache starts with arbitrary values, since each slot is masked until it has been written.
        caches = [F.pad(memory[:, :1], (0, 0, 0, slots - 1)) for memory in memories]
        return Decoding((inputs_BM > 0)[:, None], memories, caches)

    @_in_eval
    def decode_step(
        self,
        params: Transformer,
        state: Decoding,
        tokens_BK: Tensor,
        positions_BK: Tensor,
        visible_BKM: Tensor,
    ) -> tuple[Decoding, Tensor, Tensor]:
        slots_K = BEAMS * positions_BK[0] + torch.arange(BEAMS, device=tokens_BK.device)
        context = Context(visible_BKM, state.source_B1M, slots_K)
        logits_BKV = params.decode(tokens_BK, positions_BK, context, state.memories, state.caches)
        return state, *logits_BKV.float().log_softmax(-1).topk(CANDIDATES)

    def resized(self, state: Decoding, rows: Tensor, slots: int) -> Decoding:
        def select_rows(tensor: Tensor) -> Tensor:
            return self._backend.by_rows(tensor.index_select(0, rows))

        caches = [
            F.pad(select_rows(cache), (0, 0, 0, slots - cache.shape[1])) for cache in state.caches
        ]
        return Decoding(
            select_rows(state.source_B1M), list(map(select_rows, state.memories)), caches
        )
