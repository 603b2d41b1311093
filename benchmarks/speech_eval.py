"""Compares a speech eval whose batches are cropped with one whose batches are padded to 20 s.

Run it with `python -m benchmarks.speech_eval`. The audio is noise. Each split has as many batches
as the real one, but of two utterances each. A batch is as long as a sorted batch of 256 would be,
from a distribution with LibriSpeech's mean length.
"""

import functools
import math
import os
import sys
import time

import numpy as np

from algoperf.data.datasets.librispeech import (
    MAX_SAMPLES,
    MAX_TOKENS,
    SAMPLE_RATE,
    LibriSpeechSource,
    Limits,
)
from algoperf.data.formats.tables import MemoryPart
from algoperf.data.formats.tokenizer import END, FakeTokenizer
from algoperf.data.options import InputOptions
from algoperf.data.source import Source
from algoperf.workloads import registry
from algoperf.workloads.dataset import Dataset
from algoperf.workloads.overrides import with_overrides
from benchmarks.measure import at_least, check, time_rounds

BATCH, WIDTH, VOCABULARY, ROUNDS = 2, 128, 1024, 5
BATCHES = {"eval_train": 21, "validation": 21, "test": 10}
# Each limit is on the CPU time at full length over the CPU time with cropping. The first of a
# pair is for validation and test, and the second for all three splits.
LIMITS = {
    ("librispeech_conformer", "pytorch"): (at_least(2.4), at_least(1.75)),
    ("librispeech_conformer", "jax"): (at_least(2.7), at_least(2)),
    ("librispeech_deepspeech", "pytorch"): (at_least(1.9), at_least(1.5)),
    ("librispeech_deepspeech", "jax"): (at_least(2.7), at_least(1.95)),
}


def utterances(split: str) -> LibriSpeechSource:
    """Returns a split of noise, with lengths that are spread as in the real split."""
    generator, count = np.random.default_rng(0), BATCH * BATCHES[split]
    if split == "eval_train":
        seconds = 17 * generator.beta(3, 1.2, 10_000)  # The mean is 12.1 s.
    else:
        seconds = generator.lognormal(1.7, 0.6, 10_000)  # Those under 20 s have a mean of 6.3 s.
    lengths = SAMPLE_RATE * seconds[SAMPLE_RATE * seconds <= MAX_SAMPLES]
    lengths = np.quantile(lengths, np.arange(1, count + 1) / count).astype(np.int32)
    tokens = lengths // 4000
    arrays = {
        "names": np.zeros((count, 3), np.int32),
        "counts": np.stack([lengths, tokens], axis=1),
        "ids": generator.integers(END + 1, VOCABULARY, tokens.sum()),
        "samples": generator.integers(-3000, 3000, lengths.sum(), np.int16),
    }
    limits = Limits(MAX_SAMPLES, MAX_TOKENS)
    return LibriSpeechSource([MemoryPart(count, arrays)], FakeTokenizer(VOCABULARY), limits)


def check_cropping(name: str, framework: str) -> bool:
    """Checks that cropping makes the workload's eval faster, and leaves its metrics the same."""
    sources: dict[str, Source] = {split: utterances(split) for split in BATCHES}
    counts = {f"num_{split}_examples": len(source) for split, source in sources.items()}
    task = with_overrides(registry.task_for(name), {"encoder_dim": WIDTH, **counts})
    key, workloads = np.zeros(2, np.uint32), []
    for variant in (task, with_overrides(task, {"eval_length_buckets": 1})):
        workloads.append(registry.model_class(name, framework)(variant, InputOptions(workers=0)))
        dataset = Dataset(task=variant, sources=sources, whole={}, unofficial=[], facts={})
        workloads[-1].use_dataset(dataset)
    model = workloads[0].init_model_fn(key)
    results: dict[tuple[str, int], dict[str, float]] = {}

    def evaluate(split: str, side: int) -> None:
        arguments = split, len(sources[split]), BATCH, *model, key, ""
        results[split, side] = workloads[side]._eval_model_on_split(*arguments)

    sides = [functools.partial(evaluate, split, side) for split in BATCHES for side in (0, 1)]
    seconds = time_rounds(sides, ROUNDS, time.process_time).reshape(len(BATCHES), 2, ROUNDS)
    passed, model_name = [], f"{name.removeprefix('librispeech_')}, {framework}"
    held_out_limit, all_splits_limit = LIMITS[name, framework]
    for splits, split_seconds, limit in (
        ("validation and test", seconds[1:], held_out_limit),
        ("all three splits", seconds, all_splits_limit),
    ):
        cropped_sec, full_sec = split_seconds.sum(axis=0)
        title = f"{model_name}: {splits} at full length, against cropped"
        passed.append(check(title, full_sec, cropped_sec, "s", limit))
    for split in BATCHES:
        for metric, value in results[split, 0].items():
            expected = results[split, 1][metric]
            tolerance = 1e-6 if metric == "ctc_loss" else 0
            passed.append(math.isclose(value, expected, rel_tol=tolerance))
            if not passed[-1]:
                print(f"{model_name}: {split}/{metric} is {value}, but at full length {expected}.")
    return all(passed)


def main() -> bool:
    os.environ["OMP_NUM_THREADS"] = "1"
    names = ("librispeech_conformer", "librispeech_deepspeech")
    passed = [check_cropping(name, framework) for framework in ("pytorch", "jax") for name in names]
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main())
