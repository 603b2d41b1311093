"""Checks the cached, cropped and shrinking beam search against the model's full forward pass."""

import math

import jax
import numpy as np
import pytest
import torch

from algoperf.spec import ForwardPassMode
from algoperf.workloads.wmt_transformer.buckets import Buckets, Ladder
from algoperf.workloads.wmt_transformer.task import visible
from tests.support import key, make_workload, to_framework, to_numpy
from tests.workloads import plain_beam_search

pytestmark = pytest.mark.usefixtures("quick_compiles")

slow, full = pytest.mark.slow, pytest.mark.full
LENGTH = 12
INPUTS = np.array(
    [[5, 9, 0, 3, 2], [7, 2, 0, 0, 0], [0] * 5, [11, 6, 6, 2, 0], [4, 8, 2, 0, 0], [2, 0, 0, 0, 0]],
    np.int32,
)


def changed(params, framework, change):
    if framework == "jax":
        return jax.tree.map(change, params)
    for p in params.parameters():
        p.data = torch.tensor(change(to_numpy(p)))
    return params


@pytest.mark.parametrize(
    ("name", "framework"),
    [
        ("wmt", "pytorch"),
        pytest.param("wmt", "jax", marks=slow),
        *(
            pytest.param(f"wmt_{variant}", framework, marks=full)
            for variant in ("post_ln", "attention_temp", "glu_tanh")
            for framework in ("pytorch", "jax")
        ),
    ],
)
def test_cached_decoding_equals_the_full_forward_pass(name, framework, monkeypatch):
    workload = make_workload(
        name, framework, tiny=True, vocab_size=12, num_layers=2, max_length=LENGTH
    )
    # Rows are dropped, and the cache grows, in the middle of the search.
    workload.buckets = Buckets(rows=Ladder(2, 3), lengths=Ladder(2, 6))
    generator = np.random.default_rng(1)
    params = jax.eval_shape(workload.init_model_fn, key(0))[0] if framework == "jax" else None
    params = changed(
        params or workload.init_model_fn(key(0))[0],
        framework,
        lambda p: generator.normal(0, 3 if p.ndim == 1 else 0.7, p.shape).astype(np.float32),
    )

    # Training hides a target of id 0, but decoding does not.
    monkeypatch.setattr(
        f"algoperf.workloads.wmt_transformer.{framework}.visible",
        lambda batch, *sides: visible(batch | {"targets": batch.get("targets", 0) + 1}, *sides),
    )

    def forward(batch):
        return workload.model_fn(params, batch, None, ForwardPassMode.EVAL, key(0), False)[0]

    forward = jax.jit(forward) if framework == "jax" else forward

    def oracle(inputs, end):
        def log_probs_after(prefixes):
            targets = np.ones((4, LENGTH), np.int32)
            targets[: len(prefixes), : prefixes.shape[1] - 1] = prefixes[:, 1:]
            batch = {"inputs": np.tile(np.pad(inputs, (0, LENGTH - 5)), (4, 1)), "targets": targets}
            logits = to_numpy(forward({k: to_framework(a, framework) for k, a in batch.items()}))
            logits = logits[: len(prefixes), prefixes.shape[1] - 1]
            return logits - np.log(np.exp(logits).sum(-1, keepdims=True))

        return plain_beam_search.beam_search(log_probs_after, LENGTH, end)

    sizes, resized = set(), workload.resized

    def recording_resized(state, rows, slots):
        sizes.add((len(rows), slots))
        return resized(state, rows, slots)

    workload.resized = recording_resized
    for end in (-1, 2, 5, 9):
        translations = workload.translate(params, INPUTS, end)
        assert list(translations) == [0, 1, 3, 4, 5]
        for row, (ids, score) in translations.items():
            assert (ids, pytest.approx(score, rel=1e-4, abs=1e-4)) == oracle(INPUTS[row], end)
    assert (6, 4 * LENGTH) in sizes
    assert (3, 4 * LENGTH) in sizes or name != "wmt"


@pytest.mark.parametrize("framework", ["pytorch", pytest.param("jax", marks=full)])
@pytest.mark.parametrize("name", ["wmt", "finewebedu_lm"])
def test_a_model_of_nans_has_no_metric(name, framework, texts):
    workload = make_workload(name, framework, texts, tiny=True)
    params = changed(workload.init_model_fn(key(0))[0], framework, lambda p: to_numpy(p) * np.nan)
    metrics = workload._eval_model_on_split("validation", 8, 8, params, None, key(0), "")
    assert metrics
    assert all(map(math.isnan, metrics.values()))
