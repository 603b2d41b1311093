"""Tests how a user's own data sets become batches."""

import contextlib
import random
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils import data as torch_data

from algoperf.data.indexed import pickling
from algoperf.data.indexed import source as indexed
from algoperf.data.indexed.data_sets import as_data_set
from algoperf.data.pipeline import rng
from algoperf.data.pipeline.batches import nested
from algoperf.data.pipeline.samplers import AnySizeTrainSampler
from algoperf.data.pipeline.stream import Stream
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.errors import UsageError

X, Y = np.arange(24.0).reshape(8, 3), np.arange(8) % 3


def opened(data, loss="cross_entropy", use_workers=False):
    data_sets = {
        "train": as_data_set(data, "train"),
        "validation": as_data_set((X, Y), "validation"),
    }
    if use_workers:
        return indexed.open_splits(data_sets, loss, use_workers=True).train
    return indexed.open_sources({"train": data_sets["train"]}, loss)["train"]


def everything(data, loss="cross_entropy"):
    source = opened(data, loss)
    return nested(source.read(np.arange(len(source))))


def batches(source, count, workers=0, **fields):
    stream = Stream(source=source, sampler=AnySizeTrainSampler(len(source), 4, seed=3), stop=count)
    with contextlib.closing(WorkerPool(workers)) as pool:
        return np.concatenate([block["inputs"] for block in replace(stream, **fields).blocks(pool)])


def noisy_data_set(length=10, attribute=None):
    """Its class has no importable name, like one from a notebook's cell."""

    class Noisy:
        held = attribute

        def __len__(self):
            return length

        def __getitem__(self, index):
            draws = [random.random(), np.random.rand(), torch.rand(()).item()]  # noqa: NPY002
            return np.array(draws), index % 3

    return Noisy()


def grain_data_set():
    import grain

    return grain.MapDataset.source(range(8)).map(lambda i: {"inputs": X[i], "label": Y[i]})


FORMS = {
    "tuple of arrays": lambda: (X, Y),
    "list of two arrays": lambda: [X, Y],
    "tuple of lists": lambda: (X.tolist(), Y.tolist()),
    "dict of arrays": lambda: {"inputs": X, "targets": Y.astype(np.uint8)},
    "list of pairs": lambda: list(zip(torch.tensor(X), Y.tolist(), strict=True)),
    "dicts with text": lambda: [{"inputs": X[i], "y": Y[i], "path": "a.jpg"} for i in range(8)],
    "TensorDataset": lambda: torch_data.TensorDataset(torch.tensor(X), torch.tensor(Y)),
    "Subset": lambda: torch_data.Subset(FORMS["TensorDataset"](), range(8)),
    "Grain": grain_data_set,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_data_gives_the_same_arrays(form):
    batch = everything(FORMS[form]())
    inputs = batch["inputs"]["inputs"] if isinstance(batch["inputs"], dict) else batch["inputs"]
    np.testing.assert_equal((inputs, batch["targets"]), (X, Y))
    assert (inputs.dtype, batch["targets"].dtype) == (np.float32, np.int64)


def test_several_inputs_keep_their_order_or_their_names():
    np.testing.assert_equal(everything((X, 2 * X, Y))["inputs"], (X, 2 * X))
    np.testing.assert_equal(everything({"a": X, "b": -X, "y": Y})["inputs"], {"a": X, "b": -X})


@pytest.mark.parametrize(
    ("example", "loss", "targets"),
    [
        (np.array([5, 6, 7], np.uint8), "cross_entropy", [6, 7, -100]),
        ({"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}, "cross_entropy", [-100, 7, -100]),
        ({"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}, "cross_entropy", [6, -100, -100]),
        ({"input_ids": [0, 6, 7], "attention_mask": [0, 1, 1]}, "cross_entropy", [-100, 7, -100]),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, 8]}, "cross_entropy", [6, 7, 8]),
        ({"input_ids": [5, 1, 7], "labels": [-100, 6, -100]}, "cross_entropy", [-100, 6, -100]),
        ({"input_ids": [5, 6, 7]}, None, [5, 6, 7]),
    ],
)
def test_only_tokens_that_are_their_own_labels_are_shifted(example, loss, targets):
    assert everything([example] * 3, loss)["targets"][0].tolist() == targets


class Streamed(torch_data.IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)

    def __len__(self):
        return 8


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (Streamed(), "cannot be read by index"),
        ((pair for pair in []), "cannot be read by index"),
        ("data/train", "cannot be read by index"),
        (torch_data.DataLoader([1]), "Pass its .dataset"),
        ([], "is empty"),
        ((X, Y[:5]), r"lengths \[8, 5\]"),
        ({"train": [1], "test": [2]}, "Pass one of them"),
        (X, "no target"),
        ([{"text": "a", "label": 1}] * 3, "Tokenize"),
        ([(X[0], "cat")] * 3, "must be numbers"),
        ([(X[0], 0), (X[1], 0), (X[2, :2], 0)], r"Example 2 of train .* shape \(2,\)"),
        ([(X[0], 0), (X[1], 0.5), (X[2], 1)], "Example 1 of train .* float64"),
    ],
)
def test_data_that_cannot_be_used_is_refused_with_the_reason(data, complaint):
    with pytest.raises(UsageError, match=complaint):
        opened(data)


def test_a_label_outside_the_sample_is_refused_when_it_is_loaded():
    labels = np.zeros(1000, int)
    index = min(set(range(1000)) - set(indexed.sample_indices(labels).tolist()))
    labels[index] = 3
    source = opened((np.zeros((1000, 1)), labels))
    source.require_labels_below(3)
    with pytest.raises(UsageError, match=f"Example {index} of train has the label 3"):
        batches(source, 250)


def test_transforms_follow_the_position_alone_and_leave_the_generators_alone():
    source = opened(noisy_data_set())

    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()  # noqa: NPY002

    def seed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)  # noqa: NPY002

    seed()
    expected_draws = draws()
    seed()
    whole = batches(source, 6)
    assert draws() == expected_draws
    assert len(np.unique(whole)) == whole.size  # No epoch or generator repeats another's numbers.
    np.testing.assert_equal(batches(source, 6, start=4), whole[4:])
    shares = [batches(source, 6, process_index=rank, process_count=2) for rank in range(2)]
    np.testing.assert_equal(np.concatenate(shares, axis=1), whole)


@pytest.mark.full
def test_worker_processes_give_the_same_batches():
    source = opened(noisy_data_set(), use_workers=True)
    assert source.needs_decoding
    np.testing.assert_equal(batches(source, 6, workers=1), batches(source, 6))


@pytest.mark.parametrize("attribute", [threading.Lock(), np.zeros(1000), [bytes(5000)]])
def test_what_workers_cannot_copy_is_read_in_the_loop(attribute, monkeypatch, caplog):
    monkeypatch.setattr(pickling, "MAX_COPY_BYTES", 4000)
    source = opened(noisy_data_set(attribute=attribute), use_workers=True)
    assert "The training loop reads it instead" in caplog.text
    assert not source.is_thread_safe
    np.testing.assert_equal(batches(source, 3, workers=2), batches(opened(noisy_data_set()), 3))


def test_a_worker_maps_a_file_again_and_gets_no_copy_of_it(tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", np.arange(30_000.0).reshape(-1, 3))
    rows = np.load(tmp_path / "x.npy", mmap_mode="r")[100::2]

    class Rows:
        def __len__(self):
            return len(rows)

        def __getitem__(self, index):
            return rows[index], 0

    monkeypatch.setattr(pickling, "MAX_COPY_BYTES", 20_000)
    source = opened(Rows(), use_workers=True)
    assert source.needs_decoding
    np.testing.assert_equal(batches(source, 3, workers=1), batches(source, 3))


def test_a_trillion_examples_are_neither_read_nor_listed():
    source = opened(noisy_data_set(10**12))
    assert batches(source, 2).shape == (2, 4, 3)


@pytest.mark.parametrize("count", [2, 1000, 1025, 4096])
def test_a_computed_order_has_each_number_once_and_mixes_them(count):
    order = rng.ComputedOrder(7, count)
    assert sorted(order[:]) == list(range(count))
    np.testing.assert_equal(order[1:9], order[:][1:9])
    assert count == 2 or abs(np.corrcoef(order[:], np.arange(count))[0, 1]) < 0.1


def test_the_identity_follows_the_content():
    inputs, labels = np.zeros((5000, 2)), np.zeros(5000, int)
    before = opened((inputs, labels)).checksum()
    assert opened((inputs.copy(), labels)).checksum() == before
    labels[2345] = 1
    assert opened((inputs, labels)).checksum() != before
    assert opened(noisy_data_set()).checksum() == opened(noisy_data_set()).checksum()


def test_a_generator_that_cannot_be_seeded_makes_the_run_unofficial():
    class OwnGenerator(list):
        def __getitem__(self, index):
            return np.random.default_rng().random(3), 0

    data_sets = {"train": OwnGenerator(range(4)), "validation": as_data_set((X, Y), "validation")}
    (reason,) = indexed.open_splits(data_sets, "mse", use_workers=False).unofficial
    assert "train data set draws from a random generator of its own" in reason
