"""Checks the speech features, loss and metric against the reference's figures and plain code."""

import importlib
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from algoperf.workloads import registry
from algoperf.workloads.common.speech import features, wer
from algoperf.workloads.common.speech.layers.pytorch import power_by_products
from algoperf.workloads.common.speech.pytorch import fused_ctc, stepwise_ctc
from algoperf.workloads.librispeech_deepspeech.pytorch import packed_lstm, stepwise_lstm
from tests.support import make_workload, read_golden, rebuild, to_framework, to_numpy

GOLDEN = read_golden("preprocess.librispeech")
FRAMEWORKS = ["pytorch", pytest.param("jax", marks=pytest.mark.slow)]


def namespace(framework):
    return importlib.import_module({"pytorch": "torch", "jax": "jax.numpy"}[framework])


def paddings(lengths, size):
    return rebuild("", (len(lengths), size), {"lengths": lengths})


def floats(framework, *arrays):
    return [to_framework(np.float32(array), framework) for array in arrays]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_front_end_gives_the_references_features(framework):
    case, tables = GOLDEN["front_end"], features.constants()
    np.testing.assert_equal(tables["mean_F"], np.float32(GOLDEN["mel_mean"]))
    np.testing.assert_equal(tables["stddev_F"], np.float32(GOLDEN["mel_std"]))
    tables = {name: to_framework(values, framework) for name, values in tables.items()}
    audio = floats(framework, case["audio"], paddings(case["lengths"], 1920))
    actual, padded = features.log_mel(namespace(framework), tables, *audio)
    np.testing.assert_allclose(to_numpy(actual), case["features"], atol=case["atol"])
    assert to_numpy(padded).tolist() == case["paddings"]


def test_the_spectrum_for_xla_is_right_even_if_factors_are_rounded_as_on_a_tpu(monkeypatch):
    def features_of(case):
        tables = {name: torch.tensor(values) for name, values in features.constants().items()}
        audio = floats("pytorch", case["audio"], paddings(case["lengths"], 1920))
        return features.log_mel(torch, tables, *audio, power_by_products)[0]

    def rounded(a, b):
        return torch.matmul(a.bfloat16().float(), b.bfloat16().float())

    case = GOLDEN["front_end"]
    np.testing.assert_allclose(features_of(case), case["features"], atol=case["atol"])
    monkeypatch.setattr(torch.Tensor, "__matmul__", rounded)
    np.testing.assert_allclose(features_of(case), case["features"], atol=0.003)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_spec_augment_masks_the_references_cells(framework):
    case = GOLDEN["spec_augment"]
    draws = [[case["uniforms"][f"{a}_{b}"] for b in ("width", "start")] for a in ("time", "freq")]
    ones, padded = np.ones((2, case["frames"], 80)), paddings(case["valid_frames"], case["frames"])
    actual = features.spec_augment(namespace(framework), *floats(framework, ones, padded, *draws))
    for row, frames, bands in zip(ones, case["masked_frames"], case["masked_bins"], strict=True):
        row[frames] = row[:, bands] = 0
    np.testing.assert_equal(to_numpy(actual), ones)


def test_greedy_decoding_is_the_references():
    case = GOLDEN["greedy"]
    rows = zip(case["argmax"], case["valid_frames"], strict=True)
    assert [wer.collapsed(np.array(best[:count])) for best, count in rows] == case["outputs"]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_loss_is_the_references_and_a_mask_counts_tokens(framework):
    case, workload = GOLDEN["ctc"], make_workload("librispeech_conformer", framework)
    ids = [[*row, *[0] * (5 - len(row))] for row in case["targets"]]
    labels = floats(framework, ids, paddings([len(row) for row in case["targets"]], 5))
    logits = floats(framework, rebuild(*case["logits"]), paddings(case["valid_frames"], 10))
    losses = workload.loss_fn(labels, logits, label_smoothing=0.5)
    np.testing.assert_allclose(to_numpy(losses["per_example"]), case["per_example"], rtol=1e-5)
    assert losses["n_valid_examples"] == case["n_valid_examples"]
    masked = workload.loss_fn(labels, logits, *floats(framework, [0, 1, 1]))
    assert float(masked["summed"]) == pytest.approx(sum(case["per_example"][1:]), rel=1e-5)
    assert masked["n_valid_examples"] == 4


@pytest.mark.parametrize("case", GOLDEN["wer"])
def test_both_kinds_of_wer_count_as_the_reference_does(case):
    for prefix, split in (("", wer.benchmark_words), ("textbook_", str.split)):
        rate = wer.error_rate([case["hypothesis"]], [case["reference"]], split)
        assert rate == case[f"{prefix}errors"] / case[f"{prefix}words"]
        assert len(split(case["reference"])) == case[f"{prefix}words"]


@settings(max_examples=50, deadline=None)
@given(st.text("abc", max_size=80), st.text("abc", max_size=80))
def test_the_edit_distance_is_that_of_the_table(hypothesis, reference):
    row = list(range(len(reference) + 1))
    for i, a in enumerate(hypothesis, 1):
        above, row = row, [i]
        for j, b in enumerate(reference):
            row.append(min(row[j] + 1, above[j + 1] + 1, above[j] + (a != b)))
    assert wer.edit_distance(hypothesis, reference) == row[-1]


def test_a_splits_metrics_are_ratios_of_sums_and_nan_is_no_hit():
    task = registry.TASKS["librispeech_conformer"]
    source = task.fake_splits().validation
    rows = {"best": [[5, 5, 0, 6, 7, 2], [0, 9, 2, 0, 0, 0]], "ids": [[5, 6, 7, 2], [8, 2, 0, 0]]}
    rows = {name: np.array(values) for name, values in (rows | {"tokens": [4, 2]}).items()}
    metrics = task.split_metrics(rows | {"loss": np.array([1.0, 11.0])}, source)
    assert metrics == {"ctc_loss": 2, "wer": 1 / 8, "textbook_wer": 1 / 4}
    diverged = task.split_metrics(rows | {"loss": np.array([1.0, np.nan])}, source)
    assert all(map(math.isnan, diverged.values()))


def test_the_stepwise_ctc_has_the_values_and_gradients_of_pytorchs():
    torch.manual_seed(0)
    logits = torch.randn(5, 12, 6, requires_grad=True)
    ids = torch.tensor([[3, 3, 4, 2], [5, 1, 5, 0], [2, 0, 0, 0], [0, 0, 0, 0], [4, 4, 4, 0]])
    counts = torch.tensor([12, 7, 1, 3, 4]), torch.tensor([4, 3, 1, 0, 3])
    stepwise, fused = (
        ctc(logits.log_softmax(-1), ids, *counts) for ctc in (stepwise_ctc, fused_ctc)
    )
    torch.testing.assert_close(stepwise, fused)
    assert stepwise[4] == math.inf
    gradients = (torch.autograd.grad(loss[:4].sum(), logits)[0][:4] for loss in (stepwise, fused))
    torch.testing.assert_close(*gradients)


def test_the_packed_and_the_stepwise_lstm_agree_on_valid_frames():
    torch.manual_seed(0)
    lstm, x = torch.nn.LSTM(6, 3, batch_first=True, bidirectional=True), torch.randn(4, 9, 6)
    lengths = torch.tensor([4, 8, 0, 1])
    valid = torch.arange(9) < lengths[:, None]
    outputs = [run(lstm, x, lengths)[valid] for run in (packed_lstm, stepwise_lstm)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), lstm.parameters()) for y in outputs))
