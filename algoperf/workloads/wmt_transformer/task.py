"""Defines the task, the model's config and the variants of `wmt`."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from algoperf import spec
from algoperf.data.datasets import wmt
from algoperf.data.datasets.wmt import WmtSource
from algoperf.data.formats.tokenizer import END
from algoperf.data.options import DataOptions
from algoperf.data.pipeline import rng
from algoperf.data.pipeline.packing import PackSampler, windowed_packs
from algoperf.data.pipeline.samplers import Epochs
from algoperf.data.pipeline.shuffling import shuffle_buffer
from algoperf.data.pipeline.stream import Stream
from algoperf.data.source import Arrays, Source, Splits
from algoperf.workloads.task import Task, require_metric, require_positive, variants
from algoperf.workloads.wmt_transformer import beams
from algoperf.workloads.wmt_transformer.bleu import corpus_bleu

LAYER_NORM_EPS = 1e-6
NOT_FINITE = -1  # This replaces the ids of a translation whose score is NaN.

_SHUFFLE_BUFFER_SIZE = 1024  # This is the benchmark's, in sentence pairs.
_WINDOWS_AT_ONCE = 1024  # How many windows of pairs the packer handles together, for speed.


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """Holds the sizes and switches of the Transformer. The defaults are those of `wmt`."""

    vocab_size: int = wmt.VOCAB_SIZE
    emb_dim: int = 1024
    num_heads: int = 16
    mlp_dim: int = 1024
    num_layers: int = 6  # The encoder and the decoder each have this many.
    pre_ln: bool = True
    attention_temp: float = 1.0
    activation: str = "relu"
    glu: bool = False

    def __post_init__(self) -> None:
        require_positive(self, "emb_dim", "num_heads", "mlp_dim", "num_layers", "attention_temp")
        if self.vocab_size < beams.CANDIDATES:
            raise ValueError(
                f"vocab_size is {self.vocab_size}, but must be at least {beams.CANDIDATES}"
            )
        if self.emb_dim % 2 or self.emb_dim % self.num_heads:
            raise ValueError(
                f"emb_dim is {self.emb_dim}, but must be even, and a multiple of num_heads "
                f"({self.num_heads})"
            )
        if self.activation not in ("relu", "tanh"):
            raise ValueError(f"activation is {self.activation!r}, but must be relu or tanh")

    @property
    def attention_scale(self) -> float:
        return self.attention_temp * (self.emb_dim // self.num_heads) ** -0.5


@dataclass(frozen=True, kw_only=True)
class WmtTask(Task):
    """Packs WMT's sentence pairs into rows for training, and measures BLEU."""

    default_dropout_rate = default_aux_dropout_rate = 0.1
    collected = ("translations", "references")

    higher_is_better: bool = True
    loss_type: spec.LossType = spec.LossType.SOFTMAX_CROSS_ENTROPY
    num_train_examples: int = wmt.TRAIN_PAIRS
    num_validation_examples: int = wmt.VALIDATION_PAIRS
    num_test_examples: int | None = wmt.TEST_PAIRS
    num_eval_train_examples: int | None = 3072
    eval_batch_size: int = 128

    max_length: int = 256  # The most tokens in a row, and in a translation with its start token.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_metric(self, "bleu", "accuracy", "loss")
        if self.max_length < 2:
            raise ValueError(f"max_length is {self.max_length}, but must be at least 2")

    def open_splits(self, data: DataOptions) -> Splits:
        return wmt.open_wmt(data, self.max_length, self.model.vocab_size)

    def fake_splits(self) -> Splits:
        sizes = {"max_length": self.max_length, "vocab_size": self.model.vocab_size}
        return self.splits_from(functools.partial(wmt.fake_wmt, **sizes))

    def scored(self, held_out: Source) -> Source:
        """Returns the pairs in which neither sentence is longer than `max_length`."""
        assert isinstance(held_out, WmtSource)
        return held_out.select(held_out.fitting())

    def eval_train(self, train: Source, count: int) -> Source:
        """Returns the first `count` pairs that fit in a row to come out of the shuffle buffer."""
        assert isinstance(train, WmtSource)
        head = train.fitting()[: count + _SHUFFLE_BUFFER_SIZE]
        indices = shuffle_buffer(head, _SHUFFLE_BUFFER_SIZE, rng.derive_seed("eval_train"))
        return train.select(indices[:count])

    def train_stream(self, train: Source, batch_size: int, seed: int, devices: int = 1) -> Stream:
        """Returns the training batches, with several pairs in a row as the benchmark packs them.

        A tighter packing would put more tokens in each step, and so change the benchmark.
        """
        assert isinstance(train, WmtSource)
        usable_pairs, row_length = train.fitting(), self.max_length
        epoch = functools.partial(shuffle_buffer, usable_pairs, _SHUFFLE_BUFFER_SIZE)
        epochs = Epochs(epoch, len(usable_pairs), seed)
        at_once = min(_WINDOWS_AT_ONCE, len(usable_pairs) // row_length + 1)
        packs = functools.partial(windowed_packs, epochs, train.packed_sizes(), row_length, at_once)
        return Stream(source=train.packed(), sampler=PackSampler(packs, batch_size, row_length))

    def eval_stream(self, source: Source, batch_size: int, devices: int = 1) -> Stream:
        """Returns eval batches sorted by length, so that most of their padding can be cropped."""
        assert isinstance(source, WmtSource)
        by_length = source.select(np.argsort(source.longest_sides(), kind="stable"))
        return super().eval_stream(by_length, batch_size, devices)

    def split_metrics(self, rows: Arrays, source: Source) -> dict[str, float]:
        assert isinstance(source, WmtSource)
        if (rows["translations"] == NOT_FINITE).any():
            return {"bleu": math.nan}

        def text(ids: list[int]) -> str:
            """Decodes the ids before the end token, or like the benchmark one id if none ends."""
            return source.vocabulary.decode(ids[: ids.index(END) if END in ids else 1])

        texts = (list(map(text, rows[name].tolist())) for name in self.collected)
        return {"bleu": corpus_bleu(*texts)}


def visible(batch: spec.Batch, queries: str, keys: str) -> spec.Tensor:
    """Returns the attention mask [batch, queries, keys], in either framework.

    `queries` and `keys` each name a side of the batch, "inputs" or "targets". Two tokens see each
    other if neither is padding and, in a packed row, they belong to the same pair.
    """
    both_real = (batch[queries] > 0)[:, :, None] & (batch[keys] > 0)[:, None]
    query_segments, key_segments = (batch.get(f"{side}_segmentation") for side in (queries, keys))
    if query_segments is None or key_segments is None:
        return both_real
    return both_real & (query_segments[:, :, None] == key_segments[:, None])


_TINY = {"vocab_size": 64, "emb_dim": 16, "num_heads": 2, "mlp_dim": 16, "num_layers": 1}
_VARIANTS: dict[str, dict[str, Any]] = {
    "wmt": {},
    "wmt_post_ln": {"pre_ln": False},
    "wmt_attention_temp": {"attention_temp": 4.0},
    "wmt_glu_tanh": {"glu": True, "activation": "tanh"},
}

TASKS = variants(
    WmtTask,
    TransformerConfig(),
    _VARIANTS,
    step_hint_batch_size=128,
    tiny=_TINY | {"max_length": 16, "num_train_examples": 10_000},
)
