"""Defines the data and the metrics of the LibriSpeech workloads."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from algoperf import spec
from algoperf.data.datasets import librispeech
from algoperf.data.datasets.librispeech import (
    SAMPLES_PER_OUTPUT,
    CroppedSampler,
    LibriSpeechSource,
    Limits,
)
from algoperf.data.formats import tokenizer
from algoperf.data.options import DataOptions
from algoperf.data.pipeline.batches import DevicePreprocess
from algoperf.data.pipeline.stream import Stream
from algoperf.data.source import Arrays, Source, Splits
from algoperf.workloads.common.speech import wer
from algoperf.workloads.task import Task, require_metric, require_positive

LAYER_NORM_EPS, BATCH_NORM_EPS, BATCH_NORM_MOMENTUM = 1e-6, 1e-3, 0.001
MAX_OUTPUTS = librispeech.MAX_SAMPLES // SAMPLES_PER_OUTPUT
TINY = {"encoder_dim": 8, "max_samples": 8 * SAMPLES_PER_OUTPUT, "max_tokens": 4}


@dataclass(frozen=True, kw_only=True)
class SpeechConfig:
    """Holds the sizes and the SpecAugment settings that both speech models have."""

    vocab_size: int = librispeech.VOCAB_SIZE
    encoder_dim: int = 512
    use_specaug: bool = True
    time_mask_count: int = 10
    freq_mask_count: int = 2

    def __post_init__(self) -> None:
        require_positive(self, "encoder_dim", "time_mask_count", "freq_mask_count")
        if self.encoder_dim % 2:
            raise ValueError(f"encoder_dim is {self.encoder_dim}, but must be even")
        if self.vocab_size <= tokenizer.END + 1:
            raise ValueError(f"vocab_size is {self.vocab_size}, but must be at least 4")

    @property
    def mask_counts(self) -> tuple[int, ...]:
        """Returns SpecAugment's numbers of time masks and frequency masks, or () if it is off."""
        return (self.time_mask_count, self.freq_mask_count) if self.use_specaug else ()


@dataclass(frozen=True, kw_only=True)
class SpeechTask(Task):
    """Reads LibriSpeech, and measures the CTC loss and the word error rate."""

    default_dropout_rate = default_aux_dropout_rate = 0.1
    collected = ("loss", "best", "ids", "tokens")

    higher_is_better: bool = False
    loss_type: spec.LossType = spec.LossType.CTC_LOSS
    step_hint_batch_size: int | None = 256
    num_train_examples: int = librispeech.UTTERANCES["train"]
    num_validation_examples: int = librispeech.UTTERANCES["validation"]
    num_test_examples: int | None = librispeech.UTTERANCES["test"]
    eval_batch_size: int = 256

    max_samples: int = librispeech.MAX_SAMPLES
    max_tokens: int = librispeech.MAX_TOKENS
    # The number of lengths to which eval batches are cropped. JAX and XLA compile one program for
    # each length that occurs.
    eval_length_buckets: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        require_metric(self, "wer", "ctc_loss")
        require_positive(self, "max_samples", "max_tokens", "eval_length_buckets")
        if self.max_samples % SAMPLES_PER_OUTPUT or self.max_samples > librispeech.MAX_SAMPLES:
            raise ValueError(
                f"max_samples is {self.max_samples}, but must be a multiple of "
                f"{SAMPLES_PER_OUTPUT}, up to {librispeech.MAX_SAMPLES}"
            )

    def open_splits(self, data: DataOptions) -> Splits:
        return librispeech.open_librispeech(data, self._limits, self.model.vocab_size)

    def fake_splits(self) -> Splits:
        sizes = {"limits": self._limits, "vocab_size": self.model.vocab_size}
        return self.splits_from(functools.partial(librispeech.fake_utterances, **sizes))

    def eval_stream(self, source: Source, batch_size: int, devices: int = 1) -> Stream:
        """Returns eval batches with the longest utterances first, each cropped to a bucket.

        Cropping does not change the outputs of the real frames, as long as it leaves the samples of
        one whole output frame as padding.
        """
        assert isinstance(source, LibriSpeechSource)
        source = source.select(np.argsort(-source.lengths(), kind="stable"))
        bucket_samples = math.ceil(self.max_outputs / self.eval_length_buckets) * SAMPLES_PER_OUTPUT
        needed_samples = source.lengths()[::batch_size] + SAMPLES_PER_OUTPUT
        widths = np.minimum(-(-needed_samples // bucket_samples) * bucket_samples, self.max_samples)
        sampler = CroppedSampler(len(source), batch_size, widths)
        return Stream(source=source, sampler=sampler, stop=sampler.batches_per_pass)

    def split_metrics(self, rows: Arrays, source: Source) -> dict[str, float]:
        assert isinstance(source, LibriSpeechSource)
        loss = math.fsum(rows["loss"].tolist()) / int(rows["tokens"].sum())
        decode, targets = source.vocabulary.decode, zip(rows["ids"], rows["tokens"], strict=True)
        hypotheses = [decode(wer.collapsed(best)) for best in rows["best"]]
        references = [decode(ids[:count].tolist()) for ids, count in targets]
        rates = {
            name: math.nan if math.isnan(loss) else wer.error_rate(hypotheses, references, split)
            for name, split in (("wer", wer.benchmark_words), ("textbook_wer", str.split))
        }
        return {"ctc_loss": loss, **rates}

    @property
    def finish(self) -> DevicePreprocess:
        return librispeech.with_paddings

    @property
    def max_outputs(self) -> int:
        """Returns the number of frames that a model outputs for the longest input."""
        return self.max_samples // SAMPLES_PER_OUTPUT

    @property
    def _limits(self) -> Limits:
        return Limits(self.max_samples, self.max_tokens)
