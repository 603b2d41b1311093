"""Defines the task and the model's config of `finewebedu_lm`."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from algoperf import rules, spec
from algoperf.data.datasets import finewebedu
from algoperf.data.options import DataOptions
from algoperf.data.pipeline.samplers import Epochs
from algoperf.data.pipeline.shuffling import EpochSampler, shuffle_buffer
from algoperf.data.pipeline.stream import Stream
from algoperf.data.source import Source, Splits
from algoperf.workloads.task import Task, require_metric, require_positive

EPS = 1e-6  # The RMS norms use it, and so does the normalisation of queries and keys.
INIT_STDDEV = 0.02

_SHUFFLE_BUFFER_SIZE = 1000  # This is the benchmark's, in blocks of text.
_ROTARY_BASE = 500_000


@dataclass(frozen=True, kw_only=True)
class LmConfig:
    """Holds the sizes of the language model. The defaults are those of `finewebedu_lm`."""

    vocab_size: int = finewebedu.VOCAB_SIZE
    emb_dim: int = 1024
    num_heads: int = 8
    mlp_dim: int = 4096
    num_layers: int = 12

    def __post_init__(self) -> None:
        require_positive(self, "vocab_size", "emb_dim", "num_heads", "mlp_dim", "num_layers")
        if self.emb_dim % (2 * self.num_heads):
            raise ValueError(
                f"emb_dim is {self.emb_dim}, but must be a multiple of twice num_heads "
                f"({2 * self.num_heads})"
            )

    @property
    def mlp_width(self) -> int:
        """Returns the MLP's hidden width, which is `mlp_dim` rounded up to a multiple of 256."""
        return -(-self.mlp_dim // 256) * 256

    @property
    def residual_stddev(self) -> float:
        """Returns the initial scale of the weights of layers that write to the residual stream."""
        return INIT_STDDEV / math.sqrt(2 * self.num_layers)

    def rope_table(self, length: int) -> np.ndarray:
        """Returns the cosines and sines by which rotary embeddings turn each pair of features.

        The shape is [2, length, 1, head size / 2].
        """
        size = self.emb_dim // self.num_heads
        angles = np.arange(length)[:, None, None] * _ROTARY_BASE ** -(np.arange(0, size, 2) / size)
        return np.stack([np.cos(angles), np.sin(angles)], dtype=np.float32)


def first_attention_scale(seq_len: int) -> float:
    """Returns the initial scale of attention for unit queries and keys (Henry et al., 2020)."""
    return math.log2(seq_len**2 - seq_len)


@dataclass(frozen=True, kw_only=True)
class LmTask(Task):
    """Reads FineWeb-Edu as blocks of tokens, and measures the loss and the perplexity."""

    jax_memory_fraction = 0.9  # A step takes 30 GiB of an A100's 40.

    higher_is_better: bool = False
    loss_type: spec.LossType = spec.LossType.SOFTMAX_CROSS_ENTROPY
    num_train_examples: int = finewebedu.TRAIN_BLOCKS
    num_validation_examples: int = finewebedu.VALIDATION_BLOCKS
    num_eval_train_examples: int | None = 10_000
    eval_batch_size: int = 256

    seq_len: int = finewebedu.SEQ_LEN

    def __post_init__(self) -> None:
        super().__post_init__()
        require_metric(self, "ppl", "loss")
        if not 2 <= self.seq_len <= finewebedu.SEQ_LEN:
            raise ValueError(
                f"seq_len is {self.seq_len}, but must be from 2 to {finewebedu.SEQ_LEN}"
            )

    def open_splits(self, data: DataOptions) -> Splits:
        sizes = self.seq_len, self.model.vocab_size, self.num_validation_examples
        return finewebedu.open_finewebedu(data, *sizes)

    def fake_splits(self) -> Splits:
        sizes = {"seq_len": self.seq_len, "vocab_size": self.model.vocab_size}
        return self.splits_from(functools.partial(finewebedu.fake_finewebedu, **sizes))

    def eval_train(self, train: Source, count: int) -> Source:
        """Returns the first `count` blocks of the training split."""
        return train.at_most(count)

    def train_stream(self, train: Source, batch_size: int, seed: int, devices: int = 1) -> Stream:
        def epoch(seed: int) -> np.ndarray:
            return shuffle_buffer(np.arange(len(train)), _SHUFFLE_BUFFER_SIZE, seed)

        return Stream(
            source=train, sampler=EpochSampler(Epochs(epoch, len(train), seed), batch_size)
        )

    def from_means(self, means: Mapping[str, float]) -> dict[str, float]:
        with np.errstate(over="ignore"):
            return {"ppl": float(np.exp(means["loss"]))}

    def beats(self, measured: float, target: float) -> bool:
        """Counts a tie with the target too, as the benchmark does for this workload alone."""
        return self._target_at(target).is_hit(measured)


_TINY = {"vocab_size": 256, "emb_dim": 16, "num_heads": 2, "mlp_dim": 256, "num_layers": 1}

TASKS = {
    "finewebedu_lm": LmTask(
        **rules.load().workloads["finewebedu_lm"],
        model=LmConfig(),
        step_hint_batch_size=64,
        batch_size_name="finewebedu_lm",
        tiny=_TINY | {"seq_len": 16, "num_train_examples": 10_000},
    )
}
