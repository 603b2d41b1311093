"""Each workload keeps the order that its target was set with, from any position, on any ranks."""

from dataclasses import replace

import h5py
import numpy as np
import pytest

from algoperf.data.datasets import fastmri_kspace
from algoperf.data.datasets.criteo import TRAIN_ROWS
from algoperf.data.options import DataOptions
from algoperf.data.pipeline import rng
from algoperf.data.pipeline.shuffling import interleaved, shuffle_buffer
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.errors import UsageError
from algoperf.workloads import registry
from algoperf.workloads.dataset import open_dataset
from tests.data import raw_tables
from tests.support import examples, opened


def train_stream(name, folder, batch_size, seed=1, **overrides):
    dataset = opened(name, folder, **overrides)
    return dataset.task.train_stream(dataset.sources["train"], batch_size, seed)


@pytest.mark.parametrize(("count", "window"), [(1000, 16), (1000, 300), (5, 16), (9, 1)])
def test_the_window_is_a_shuffle_buffer(count, window):
    buffer, expected = list(range(min(window, count))), []
    for step, following in enumerate(range(len(buffer), count)):
        slot = int(rng.hashes(7, step)[0]) % window
        expected.append(buffer[slot])
        buffer[slot] = following
    expected += [buffer[n] for n in rng.permutation(rng.derive_seed(7, "drain"), len(buffer))]
    assert shuffle_buffer(np.arange(count), window, 7).tolist() == expected


def test_interleaving_takes_a_block_from_each_file_in_turn():
    rounds = interleaved(24, files=3, block=2, seed=1).reshape(4, 3, 2)
    assert sorted(rounds[0].tolist()) == [[0, 1], [8, 9], [16, 17]]
    assert (np.diff(rounds, axis=0) == 2).all()


def test_criteo_shuffles_files_but_never_rows_and_drops_the_remainder(prepared):
    batches = raw_tables.batches(train_stream("criteo1tb", prepared, 20), 4 * 6)
    epochs = np.reshape([raw_tables.line_numbers(batch["inputs"]) for batch in batches], (6, 80))
    for epoch in epochs:
        firsts = epoch[::30]
        assert sorted(firsts) == [0, 30, 60]
        assert epoch.tolist() == (firsts[:, None] + np.arange(30)).ravel()[:80].tolist()
    assert len({tuple(epoch) for epoch in epochs}) > 1


def test_criteos_test_split_is_the_start_of_the_last_day(prepared):
    sources = opened("criteo1tb", prepared, num_eval_train_examples=40).sources
    numbers = {
        split: raw_tables.line_numbers(examples(source)["inputs"])
        for split, source in sources.items()
    }
    assert (numbers["test"], numbers["validation"]) == ([*range(1000, 1023)], [*range(1023, 1045)])
    first, second = numbers["eval_train"][::30]
    assert numbers["eval_train"] == [*range(first, first + 30), *range(second, second + 10)]


def test_billions_of_rows_are_planned_without_being_listed(tmp_path):
    task = replace(registry.TASKS["criteo1tb"], num_train_examples=TRAIN_ROWS - 1)
    dataset = open_dataset(task, DataOptions(data_dir=tmp_path, fake=True))
    assert [len(dataset.sources[s]) for s in ("train", "eval_train")] == [
        TRAIN_ROWS - 1,
        83_361_792,
    ]
    stream = task.train_stream(dataset.sources["train"], 262_144, seed=0)
    (batch,) = raw_tables.batches(replace(stream, start=20_000), 1)
    assert batch["inputs"].any(axis=1).sum() == 262_144


def test_a_slice_keeps_its_mask_for_a_trial_and_the_remainder_is_carried_over(prepared):
    def epochs(seed):
        batches = raw_tables.batches(train_stream("fastmri", prepared, 8, seed), 5)
        images = [image.tobytes() for batch in batches for image in batch["inputs"]]
        return images[:20], images[20:]

    (first, second), (other, _) = epochs(1), epochs(2)
    assert first != second
    assert len(set(first)) == 20
    assert set(first) == set(second)
    assert not set(first) & set(other)


def test_fastmris_window_is_sixteen_batches(prepared):
    source = opened("fastmri", prepared).sources["train"].repeated_to(5000)
    sampler = registry.TASKS["fastmri"].train_stream(source, 4, seed=0).sampler
    lead = sampler.rows(0, 1250).indices.ravel() - np.arange(5000)
    assert lead.max() == 16 * 4 - 1


def test_a_training_slice_is_the_plain_transform_of_its_masked_kspace(prepared, raw_dir):
    seeds = np.arange(20, dtype=np.uint64)
    arrays = examples(opened("fastmri", prepared).sources["train"], seeds)
    with h5py.File(raw_dir / "fastmri" / "knee_singlecoil_train" / "file001.h5") as volume:
        frequencies, target, peak = (
            volume["kspace"][2],
            volume["reconstruction_esc"][2],
            volume.attrs["max"],
        )
    mask = np.isin(np.arange(37), fastmri_kspace.kept_columns(rng.uniforms(seeds, 37)[7]))
    image = np.abs(
        np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(frequencies * mask), norm="ortho"))
    )
    image = image[16:48, 2:34]
    for name, raw_image in {"inputs": image, "targets": target}.items():
        expected = np.clip((raw_image - image.mean()) / image.std(), -6, 6)
        np.testing.assert_allclose(arrays[name][7], expected, atol=1e-4)
    numbers = [arrays[name][7] for name in ("mean", "std", "volume_max")]
    assert numbers == pytest.approx([image.mean(), image.std(), peak], rel=1e-5)


def test_the_first_hundred_volumes_by_name_are_validation(tmp_path):
    for split, number in [("train", 0), *(("val", n) for n in range(103))]:
        noise = np.random.default_rng(number).normal(size=(1, 16, 16))
        raw_tables.write_volume(
            tmp_path / f"singlecoil_{split}" / f"f{number:03}.h5", noise, noise, number
        )
    sources = opened("fastmri", raw_tables.prepare("fastmri", tmp_path, tmp_path)).sources
    assert examples(sources["validation"])["volume_max"].tolist() == [*range(100)]
    assert examples(sources["test"])["volume_max"].tolist() == [100, 101, 102]


def test_graphs_fill_their_shards_across_epochs_and_none_is_lost(prepared):
    batches = raw_tables.batches(train_stream("ogbg", prepared, 16), 20)
    assert {batch["inputs/nodes"].shape for batch in batches} == {(4 * (26 * 4 + 1), 9)}
    numbers = [number for batch in batches for number in raw_tables.graph_numbers(batch)]
    assert sorted(numbers[:60]) == sorted(numbers[60:120]) == [*range(60)]
    assert numbers[:60] != numbers[60:120]


@pytest.mark.parametrize("name", raw_tables.NAMES)
def test_batches_are_the_same_from_any_start_with_workers_and_in_shares(name, prepared):
    expected = raw_tables.batches(train_stream(name, prepared, 16), 12)
    shares = []
    for index in (0, 1):
        stream = train_stream(name, prepared, 16)
        stream = replace(
            stream, start=9, stop=12, process_index=index, process_count=2, is_spmd=True
        )
        shares.append(list(stream.blocks(pool := WorkerPool(3))))
        pool.close()
    pairs = zip(*shares, strict=True)
    joined = [{k: np.concatenate([a[k][0], b[k][0]]) for k in a} for a, b in pairs]
    np.testing.assert_equal(joined, expected[9:])


def test_a_replica_numbers_its_nodes_from_zero(prepared):
    stream = replace(train_stream("ogbg", prepared, 16), process_index=1, process_count=2)
    (own,), (whole,) = (
        raw_tables.batches(stream, 1),
        raw_tables.batches(train_stream("ogbg", prepared, 16), 1),
    )
    for name in ("inputs/senders", "inputs/receivers"):
        assert (
            own[name].tolist() == (np.split(whole[name], 2)[1] - len(own["inputs/nodes"])).tolist()
        )


@pytest.mark.parametrize(("batch_size", "devices"), [(1, 1), (8, 4), (21, 3), (4096, 2)])
def test_an_eval_sees_each_graph_once_however_it_is_batched(prepared, batch_size, devices):
    dataset = opened("ogbg", prepared)
    batches = raw_tables.batches(
        dataset.task.eval_stream(dataset.sources["test"], batch_size, devices), 99
    )
    assert sorted(n for batch in batches for n in raw_tables.graph_numbers(batch)) == [
        *range(80, 100)
    ]


@pytest.mark.parametrize(
    ("batch_size", "devices", "words"),
    [(18, 1, "4 shards of ogbg; use 20"), (16, 8, '"num_shards": 8'), (4, 1, "at least 8")],
)
def test_a_batch_that_cannot_be_whole_shards_is_refused(prepared, batch_size, devices, words):
    dataset = opened("ogbg", prepared)
    with pytest.raises(UsageError, match=words):
        dataset.task.train_stream(dataset.sources["train"], batch_size, 0, devices)
