"""Compares an eval of the wmt workload with the same eval at full length.

Run it with `python -m benchmarks.translation_eval`. A small model first learns a cipher, so that
its translations end as a trained model's do. The full-length side also has the attention cache and
the sorted batches, but pads to 256 tokens and decodes a batch until all its sentences are finished.
Times are CPU time, after everything is compiled.
"""

import importlib
import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from algoperf.data.datasets import wmt
from algoperf.data.formats.tables import MemoryPart
from algoperf.data.formats.tokenizer import END, FakeTokenizer
from algoperf.data.options import DataOptions, InputOptions
from algoperf.data.source import Splits
from algoperf.hyperparameters import make_hyperparameters
from algoperf.workloads import registry
from algoperf.workloads.dataset import open_dataset
from algoperf.workloads.wmt_transformer.buckets import Buckets, Ladder
from algoperf.workloads.wmt_transformer.task import TransformerConfig, WmtTask
from benchmarks.measure import at_least, check, time_rounds

LIMITS = {"pytorch": at_least(2), "jax": at_least(3.2)}
ROUNDS = 3
LEARNT_BLEU = 30  # Below this, the model's translations may not end where a trained model's would.
SENTENCES, STEPS, ROWS = 256, 1000, 8
MODEL = TransformerConfig(vocab_size=32, emb_dim=64, num_heads=2, mlp_dim=64, num_layers=1)
HYPERPARAMETERS = {
    "learning_rate": 0.003,
    "one_minus_beta1": 0.1,
    "beta2": 0.99,
    "warmup_factor": 0.1,
}
HYPERPARAMETERS |= {"weight_decay": 0, "dropout_rate": 0, "label_smoothing": 0.1}
FULL_LENGTH = Buckets(rows=Ladder(1, 1), lengths=Ladder(1, 1))
ADAMW = "algoperf.algorithms.archived_paper_baselines.adamw.{}.submission"
KEY = np.zeros(2, np.uint32)


class Cipher(WmtTask):
    """A translation task that replaces each word with another, by a fixed table."""

    def fake_splits(self) -> Splits:
        generator, words = np.random.default_rng(0), np.arange(END + 1, MODEL.vocab_size)
        cipher = np.concatenate([range(END + 1), generator.permutation(words)])

        def split(name: str, count: int) -> wmt.WmtSource:
            lengths = generator.gamma(3, 9, count).astype(int)  # The mean is 27 tokens.
            sources = [[*generator.choice(words, length), END] for length in lengths]
            arrays = wmt.as_arrays(
                [side for ids in sources for side in (ids, cipher[ids].tolist())]
            )
            size = MODEL.vocab_size
            return wmt.WmtSource(
                [MemoryPart(count, arrays)], FakeTokenizer(size), self.max_length, size
            )

        return self.splits_from(split)


def make_workload(framework: str, max_length: int) -> Any:
    task = replace(Cipher(**vars(registry.task_for("wmt"))), model=MODEL, max_length=max_length)
    task = replace(task, num_train_examples=20_000, num_validation_examples=SENTENCES)
    task = replace(task, step_hint=STEPS)
    workload = registry.model_class("wmt", framework)(task, InputOptions(workers=0))
    workload.use_dataset(open_dataset(task, DataOptions(data_dir=Path(), fake=True)))
    return workload


def train(workload: Any) -> Any:
    """Trains the model on short rows, which is quicker, and returns its parameters."""
    adamw = importlib.import_module(ADAMW.format(workload.framework))
    params, point = workload.init_model_fn(KEY)[0], make_hyperparameters(HYPERPARAMETERS)
    state = adamw.init_optimizer_state(workload, params, None, point, KEY)
    queue = make_workload(workload.framework, 64)._build_input_queue(KEY, "train", "", ROWS)
    fixed = {"workload": workload, "model_state": None, "hyperparameters": point, "rng": KEY}
    for step in range(STEPS):
        changing = {"current_param_container": params, "optimizer_state": state}
        state, params, _ = adamw.update_params(
            batch=next(queue), global_step=step, **changing, **fixed
        )
    return params


def check_eval(framework: str) -> bool:
    """Checks that the eval is faster than one at full length, and gives the same metrics."""
    params = train(workload := make_workload(framework, 256))
    metrics: dict[Buckets, dict[str, float]] = {}

    def evaluate(buckets: Buckets) -> None:
        workload.buckets = buckets
        sizes = SENTENCES, workload.eval_batch_size
        metrics[buckets] = workload._eval_model_on_split(
            "validation", *sizes, params, None, KEY, ""
        )

    usual = workload.buckets
    sides = [lambda: evaluate(usual), lambda: evaluate(FULL_LENGTH)]
    usual_rate, full_rate = SENTENCES / time_rounds(sides, ROUNDS, time.process_time)
    title = f"{framework}: an eval, against one at full length"
    is_faster = check(title, usual_rate, full_rate, "sentences/s", LIMITS[framework])
    usual_values, full_values = (list(metrics[side].values()) for side in (usual, FULL_LENGTH))
    are_equal = np.allclose(usual_values, full_values, rtol=1e-6, atol=0)
    print(f"    {metrics[usual]}", "on both sides" if are_equal else f"BUT {metrics[FULL_LENGTH]}")
    has_learnt = metrics[usual]["bleu"] > LEARNT_BLEU
    if not has_learnt:
        print(f"    FAILED: the BLEU is not above {LEARNT_BLEU}, so the timing means nothing.")
    return is_faster and are_equal and has_learnt


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.exit(not all([check_eval("pytorch"), check_eval("jax")]))
