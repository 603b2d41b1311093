"""An eval of wmt against the same at full length: `python -m benchmarks.translation_eval`.

A small model first learns a cipher, so that its translations end as a trained model's do. The plain
side has the cache and the sorted batches too, but pads to 256 and decodes a batch until all its
sentences are settled. Times are CPU time, once all is compiled.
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
from benchmarks.common import at_least, interleaved

SPEED_UP, LEARNT_BLEU = 2, 30
SENTENCES, STEPS, ROWS = 256, 1000, 8
MODEL = TransformerConfig(vocab_size=32, emb_dim=64, num_heads=2, mlp_dim=64, num_layers=1)
POINT = {"learning_rate": 0.003, "one_minus_beta1": 0.1, "beta2": 0.99, "warmup_factor": 0.1}
POINT |= {"weight_decay": 0, "dropout_rate": 0, "label_smoothing": 0.1}
FULL_LENGTH = Buckets(rows=Ladder(1, 1), lengths=Ladder(1, 1))
ADAMW = "algoperf.algorithms.archived_paper_baselines.adamw.{}.submission"
KEY = np.zeros(2, np.uint32)


class Cipher(WmtTask):
    def fake_splits(self) -> Splits:
        generator, words = np.random.default_rng(0), np.arange(END + 1, MODEL.vocab_size)
        cipher = np.concatenate([range(END + 1), generator.permutation(words)])

        def split(name: str, count: int) -> wmt.WmtSource:
            lengths = generator.gamma(3, 9, count).astype(int)  # A mean of 27, with a long tail.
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


def trained(workload: Any) -> Any:
    """On short rows, which is quicker."""
    adamw = importlib.import_module(ADAMW.format(workload.framework))
    params, point = workload.init_model_fn(KEY)[0], make_hyperparameters(POINT)
    state = adamw.init_optimizer_state(workload, params, None, point, KEY)
    queue = make_workload(workload.framework, 64)._build_input_queue(KEY, "train", "", ROWS)
    fixed = {"workload": workload, "model_state": None, "hyperparameters": point, "rng": KEY}
    for step in range(STEPS):
        changing = {"current_param_container": params, "optimizer_state": state}
        state, params, _ = adamw.update_params(
            batch=next(queue), global_step=step, **changing, **fixed
        )
    return params


def measure(framework: str) -> bool:
    params = trained(workload := make_workload(framework, 256))
    found: dict[Buckets, dict[str, float]] = {}

    def evaluate(buckets: Buckets) -> None:
        workload.buckets = buckets
        sizes = SENTENCES, workload.eval_batch_size
        found[buckets] = workload._eval_model_on_split("validation", *sizes, params, None, KEY, "")

    usual = workload.buckets
    sides = [lambda: evaluate(usual), lambda: evaluate(FULL_LENGTH)]
    ours, plain = interleaved(sides, rounds=1, clock=time.process_time)
    metrics = [list(its.values()) for its in found.values()]
    are_equal = np.allclose(metrics[0], metrics[1], rtol=1e-6, atol=0)
    print(f"{framework}: {found[usual]}", "on both sides" if are_equal else f"BUT {metrics[1]}")
    title = f"{framework}: sentences, against full length"
    is_faster = at_least(title, SENTENCES / ours, SENTENCES / plain, "/s", SPEED_UP)
    return is_faster and are_equal and found[usual]["bleu"] > LEARNT_BLEU


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.exit(not all([measure("pytorch"), measure("jax")]))
