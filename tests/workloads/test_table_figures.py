"""Checks Criteo, fastMRI and ogbg against the reference, scikit-image and scikit-learn."""

import dataclasses
import importlib
import math

import numpy as np
import pytest
from skimage.metrics import structural_similarity
from sklearn.metrics import average_precision_score

from algoperf.data.datasets import fastmri_kspace
from algoperf.data.datasets.ogbg import OgbgSource
from algoperf.data.formats.tables import MemoryPart
from algoperf.data.prepare import criteo, ogbg
from algoperf.workloads import registry
from algoperf.workloads.fastmri_unet.ssim import ssim
from algoperf.workloads.metrics import MetricAccumulator
from algoperf.workloads.ogbg_gnn.precision import average_precision, mean_average_precision
from tests import real_data
from tests.data import raw_tables
from tests.support import (
    examples,
    make_workload,
    opened,
    read_golden,
    rebuild,
    to_framework,
    to_numpy,
)

CRITEO, FASTMRI, OGBG = (read_golden(f"preprocess.{name}") for name in raw_tables.NAMES)


def evaluated(name, framework, logits, **batch):
    """Returns the metrics of a split of one batch, from a model that gives these logits."""
    workload = make_workload(name, framework)
    logits, batch = to_framework(np.float32(logits), framework), tensors(framework, **batch)
    workload.model_fn = lambda *_, **__: (logits, None)
    accumulator = MetricAccumulator(workload.task, None, workload._backend)
    accumulator.add(batch["weights"], workload.example_metrics(None, None, batch, None))
    return accumulator.metrics()


def tensors(framework, **arrays):
    return {name: to_framework(np.float32(array), framework) for name, array in arrays.items()}


def test_criteos_categories_have_farmhashs_fingerprints():
    for text, expected in CRITEO["fingerprint64"]:
        first = np.frombuffer(text[:8].encode(), "<u8")
        assert criteo.fingerprint(first, text[8:].encode()).tolist() == [int(expected)]


def test_criteos_rows_are_the_references_down_to_the_rounding_of_ids(tmp_path):
    case = CRITEO["parse"]
    for day in ("day_0", "day_23"):
        (tmp_path / day).write_text("\n".join(case["lines"]))
    rows = examples(
        opened("criteo1tb", raw_tables.prepare("criteo1tb", tmp_path, tmp_path)).whole["train"]
    )
    assert rows["targets"].tolist() == case["targets"]
    np.testing.assert_allclose(rows["inputs"][:, :13], case["dense"], **CRITEO["tolerance"])
    ids = rows["inputs"][:, 13:].astype(int)
    assert ids.tolist() == case["buckets_float32"] != case["buckets_exact"]
    assert (ids % registry.TASKS["criteo1tb"].model.vocab_size).tolist() == case["table_rows"]


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_criteos_loss_is_the_references(framework, shape):
    case = CRITEO["metric"]
    arrays = {name: np.reshape(case[name], shape) for name in ("targets", "logits", "weights")}
    losses = make_workload("criteo1tb", framework).loss_fn(
        *tensors(framework, **arrays).values(), 0.1
    )
    np.testing.assert_allclose(losses["per_example"], case["per_example"], **CRITEO["tolerance"])
    metrics = evaluated(
        "criteo1tb", framework, arrays["logits"], targets=case["targets"], weights=case["weights"]
    )
    assert metrics == pytest.approx({"loss": case["loss"]}, rel=1e-5)


def test_the_eval_masks_are_those_that_the_targets_were_set_with():
    assert (fastmri_kspace.eval_draws(1024) * 2**23).tolist() == FASTMRI["eval_uniform_times_2_23"]
    for width, columns in FASTMRI["eval_mask_columns"].items():
        assert (
            fastmri_kspace.kept_columns(fastmri_kspace.eval_draws(int(width))).tolist() == columns
        )


@pytest.mark.parametrize("case", FASTMRI["slices"])
def test_a_prepared_slice_is_the_references(case, tmp_path):
    real, imaginary, target = (rebuild(*row)[None] for row in case["arrays"])
    for split in ("train", "val"):
        raw_tables.write_volume(
            tmp_path / f"singlecoil_{split}" / "a.h5", real + 1j * imaginary, target
        )
    dataset = opened("fastmri", raw_tables.prepare("fastmri", tmp_path, tmp_path), image_size=320)
    slices = examples(dataset.sources["validation"])
    assert slices["volume_max"] == 0
    for name in ("mean", "std"):
        assert slices[name][0] == pytest.approx(case[name], rel=FASTMRI["mean_std_rtol"])
    for name, image in ((name, slices[name].ravel()) for name in ("inputs", "targets")):
        actual = [*image[:32], np.linalg.norm(image.astype(float)), image.max()]
        expected = [*case[f"{name}_head"], case[f"{name}_norm"], case[f"{name}_max"]]
        np.testing.assert_allclose(actual, expected, **FASTMRI["tolerance"])


@pytest.mark.slow
@pytest.mark.parametrize("case", FASTMRI["metric"])
def test_ssim_is_the_references_and_scikit_images(case, framework):
    targets, noise = (rebuild(*row) for row in case["arrays"])
    batch = {name: case[name] for name in ("mean", "std", "volume_max", "weights")}
    metrics = evaluated("fastmri", framework, targets + noise, targets=targets, **batch)
    assert metrics == pytest.approx({"ssim": case["ssim"], "loss": case["loss"]}, abs=1e-5)

    window_mean = importlib.import_module(
        f"algoperf.workloads.fastmri_unet.{framework}"
    ).window_mean
    outputs = to_framework(targets + noise, framework)
    per_slice = to_numpy(ssim(outputs, tensors(framework, targets=targets, **batch), window_mean))
    np.testing.assert_allclose(per_slice, case["ssim_per_example"], **FASTMRI["tolerance"])
    for n, (mean, std, peak, _) in enumerate(zip(*batch.values(), strict=True)):
        x, y = (np.float64(image[n]) * std + mean for image in (targets + noise, targets))
        assert per_slice[n] == pytest.approx(
            structural_similarity(x, y, data_range=peak or 1), abs=1e-5
        )


@pytest.mark.parametrize("case", OGBG["batching"])
def test_graphs_are_batched_as_the_reference_does(case):
    graphs = OGBG["graphs"]
    arrays = {
        name: np.array([row for graph in graphs for row in graph[key]])
        for name, key in {
            "atoms": "node_feat",
            "bonds": "edge_feat",
            "bond_ends": "edge_index",
        }.items()
    }
    arrays["counts"] = np.array([[len(g["node_feat"]), len(g["edge_feat"])] for g in graphs])
    arrays["labels"] = np.array([[-1 if y is None else y for y in g["labels"]] for g in graphs])
    source = OgbgSource([MemoryPart(len(graphs), arrays)], tasks=4)
    stream = registry.TASKS["ogbg"].eval_stream(
        source, case["global_batch_size"], case["num_shards"]
    )
    batches = raw_tables.batches(stream, 99)
    # The reference drops a last batch that has an empty shard.
    assert 0 <= len(batches) - len(case["batches"]) < case["num_shards"]
    for batch, expected in zip(batches, case["batches"], strict=False):
        assert {name.removeprefix("inputs/"): a.tolist() for name, a in batch.items()} == expected


def test_real_molecules_have_the_references_order_and_shards(real):
    case, folder = OGBG["molbace_sample"], real_data.real_sample("ogbg-molbace-sample")
    whole = opened("ogbg", real).whole
    atoms = np.loadtxt(folder / "raw" / "num-node-list.csv.gz")
    for split, name in {"train": "train", "validation": "valid", "test": "test"}.items():
        indices = np.loadtxt(folder / "split" / "scaffold" / f"{name}.csv.gz", int)
        assert ogbg.stored_order(split, indices)[:16].tolist() == case["order_head"][split]
        assert whole[split].sizes()[:16, 0].tolist() == atoms[case["order_head"][split]].tolist()
    for batching in case["validation_batching"]:
        shards, expected = batching["num_shards"], batching["real_graphs_per_shard"]
        stream = registry.TASKS["ogbg"].eval_stream(whole["validation"], 112, shards)
        graphs_per_shard = [
            b["weights"][:, 0].reshape(shards, -1).sum(1).tolist()
            for b in raw_tables.batches(stream, 2)
        ]
        assert graphs_per_shard == expected
        scored = opened("ogbg", real, scored_batch_size=112, num_scored_shards=shards).sources
        assert len(scored["validation"]) == sum(expected[0])


@pytest.mark.parametrize(
    ("version", "changes", "expected"),
    [
        ("0.5", {}, 31_552),
        ("1.0", {}, 31_552),
        ("1.0", {"num_scored_shards": 2}, 31_554),
        ("1.0", {"num_shards": 2, "eval_batch_size": 64}, 31_552),
        ("1.0", {"score_whole_splits": True}, 43_793),
    ],
)
def test_as_many_graphs_are_scored_as_the_references_batcher_leaves(version, changes, expected):
    task = dataclasses.replace(registry.task_for("ogbg", version), **changes)
    split = OgbgSource([MemoryPart(1, {"counts": np.array([[27, 29]])})]).repeated_to(43_793)
    assert len(scored := task.scored(split)) == expected
    if not changes:  # On the rules' devices, that is one batch however its size was cut down.
        assert task.eval_stream(scored, expected, task.num_scored_shards).stop == 1


def test_ogbgs_metrics_and_smoothed_loss_are_the_references(framework):
    case = OGBG["metric"]
    arrays = {name: case[name] for name in ("targets", "logits", "weights")}
    expected = {name: case[name] for name in ("accuracy", "loss", "mean_average_precision")}
    assert evaluated("ogbg", framework, **arrays) == pytest.approx(expected, rel=1e-5)
    workload, arguments = make_workload("ogbg", framework), tensors(framework, **arrays).values()
    losses = workload.loss_fn(*arguments, 0.1)
    assert float(losses["summed"]) == pytest.approx(
        case["loss_summed_label_smoothing_0.1"], rel=1e-5
    )
    assert losses["n_valid_examples"] == case["n_valid_examples"]
    with pytest.raises(ValueError, match="mask"):
        workload.loss_fn(*list(arguments)[:2])


@pytest.mark.parametrize("logit", [math.nan, math.inf])
def test_a_diverged_graph_model_has_no_score(framework, logit):
    metrics = evaluated("ogbg", framework, [[logit], [0]], targets=[[1], [0]], weights=[[1], [1]])
    assert math.isnan(metrics["mean_average_precision"])
    assert math.isnan(metrics["accuracy"])


def test_average_precision_is_scikit_learns_even_with_ties():
    generator = np.random.default_rng(0)
    scores, labels = generator.random((300, 6)).round(1), generator.integers(-1, 2, (300, 6))
    labels[:, 0] = np.minimum(labels[:, 0], 0)
    known = [(y[y >= 0], s[y >= 0]) for y, s in zip(labels.T[1:], scores.T[1:], strict=True)]
    expected = [average_precision_score(*task) for task in known]
    assert [average_precision(s, y == 1) for y, s in known] == pytest.approx(expected, abs=1e-12)
    assert mean_average_precision(scores, labels) == pytest.approx(np.mean(expected), abs=1e-12)
    assert math.isnan(mean_average_precision(scores[:, :1], labels[:, :1]))
