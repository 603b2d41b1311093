"""The stream is a function of the seed and the position, and its workers fail loudly."""

import contextlib
import functools
import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from algoperf.data.pipeline import rng
from algoperf.data.pipeline.recycling import Recycler
from algoperf.data.pipeline.samplers import EvalSampler, TrainSampler
from algoperf.data.pipeline.stream import Stream
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.data.source import ArraySource
from algoperf.errors import UsageError
from tests import support
from tests.support import key, make_workload, to_numpy


def image_source(folder, decoder="auto"):
    return support.opened("imagenet_vit", folder, inputs={"decoder": decoder}).sources["train"]


def take(iterator, count):
    return list(itertools.islice(iterator, count))


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_draws_are_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert rng.hashes(1234567, [0, 1, 2]).tolist() == published


def test_mixup_weights_follow_the_beta_distribution():
    from scipy import stats

    weights = rng.symmetric_beta(rng.hashes(0, np.arange(20_000)), 0.2)
    assert stats.kstest(weights, stats.beta(0.2, 0.2).cdf).pvalue > 0.01


def test_each_epoch_is_a_new_permutation_with_the_remainder_dropped():
    epochs = TrainSampler(examples=50, batch_size=8, seed=1).rows(0, 18).indices.reshape(3, 48)
    assert [len(set(epoch)) for epoch in epochs] == [48, 48, 48]
    assert len({tuple(epoch) for epoch in epochs}) == 3
    assert TrainSampler(50, 8, seed=2).rows(0, 6).indices.ravel().tolist() != epochs[0].tolist()


def test_a_batch_larger_than_the_data_takes_whole_epochs_with_new_draws():
    rows = TrainSampler(examples=5, batch_size=15, seed=1).rows(0, 2)
    assert np.sort(rows.indices.reshape(6, 5)).tolist() == [[0, 1, 2, 3, 4]] * 6
    assert len(np.unique(rows.seeds)) == 30


def test_an_epoch_of_shards_has_each_example_once_and_a_batch_mixes_a_shard_from_each_lane():
    lengths = np.resize([40, 39, 0, 41], 128)
    ends, count = np.cumsum(lengths), lengths.sum()
    epochs = TrainSampler(count, 64, 1, shard_ends=ends).rows(0, 120).indices.reshape(2, 60, 64)
    np.testing.assert_equal(np.sort(epochs.reshape(2, -1)), [np.arange(count)] * 2)
    shards = np.searchsorted(ends, epochs, "right")
    assert all(len(set(batch)) >= 32 for batch in shards[0])
    # A process's half of the batch reads about half of the shards, and other ones next time.
    halves = [set(epoch[:, :32].ravel()) for epoch in shards]
    assert len(halves[0]) <= 50
    assert halves[0] != halves[1]
    np.testing.assert_equal(
        TrainSampler(count, 64, 1, shard_ends=ends).rows(77, 1).indices[0], epochs[1, 17]
    )


def test_batches_keep_their_order_whichever_transfer_ends_first(imagenet):
    delays = itertools.cycle([0.05, 0, 0.02, 0])
    stream = Stream(source=image_source(imagenet), sampler=TrainSampler(21, 4, seed=0))
    with contextlib.closing(WorkerPool(2, transfer_threads=4)) as pool:
        sent = stream.blocks(pool, 6, send=lambda block: time.sleep(next(delays)) or block)
        np.testing.assert_equal(take(sent, 12), take(stream.blocks(), 12))


def test_blocks_hold_the_same_batches_whatever_their_size_and_start():
    source = ArraySource({"x": np.arange(50)})

    def batches(**extent):
        blocks = Stream(source=source, sampler=TrainSampler(50, 8, seed=1), **extent).blocks()
        return take((batch.tolist() for block in blocks for batch in block["x"]), 20)

    assert batches(block_batches=7) == batches()
    assert batches(block_batches=7, start=5)[:15] == batches()[5:]


@pytest.mark.parametrize(
    "sampler", [TrainSampler(21, 6, seed=1, mixup_alpha=0.2), EvalSampler(21, 12)]
)
def test_the_shares_of_several_processes_make_up_the_global_batch(imagenet, sampler):
    def blocks(**share):
        return take(Stream(source=image_source(imagenet), sampler=sampler, **share).blocks(), 4)

    shares = [blocks(process_index=index, process_count=3) for index in range(3)]
    for whole, *parts in zip(blocks(), *shares, strict=True):
        joined = {name: np.concatenate([part[name] for part in parts], axis=1) for name in whole}
        np.testing.assert_equal(joined, whole)


@pytest.mark.optimised
@pytest.mark.parametrize("name", ["imagenet_vit", "imagenet_resnet", "cifar", "mnist", "digits"])
def test_one_seed_gives_the_same_bits_in_both_frameworks_with_any_workers(name, imagenet, tmp_path):
    support.write_idx(tmp_path, "train", 60)
    support.write_binary_cifar(tmp_path / "cifar-10-batches-bin")
    is_imagenet = name.startswith("imagenet")

    def batches(framework, workers, split, seed=7):
        workload = make_workload(name, framework, imagenet if is_imagenet else tmp_path, workers)
        with contextlib.closing(workload):
            queue = workload._build_input_queue(key(seed), split, "", 8)
            arrays = [{k: to_numpy(v) for k, v in batch.items()} for batch in take(queue, 5)]
        for batch in arrays:
            assert batch["inputs"].dtype == np.float32
            if framework == "pytorch":
                assert batch["inputs"].flags.c_contiguous
                batch["inputs"] = batch["inputs"].transpose(0, 2, 3, 1)
        return arrays

    for split in ("validation", "train"):
        expected = batches("pytorch", 0, split)
        np.testing.assert_equal(batches("jax", 3, split), expected)
    np.testing.assert_equal(batches("pytorch", 1, "train"), expected)
    assert not np.array_equal(batches("pytorch", 0, "train", 8)[0]["inputs"], expected[0]["inputs"])


def test_mixup_blends_each_image_and_label_with_the_one_before(imagenet):
    def batches(alpha):
        workload = make_workload("imagenet_vit", "pytorch", imagenet, tiny=True, mixup_alpha=alpha)
        return take(workload._build_input_queue(key(0), "train", "", 8), 12)

    weights = []
    for mixed, plain in zip(batches(0.2), batches(0), strict=True):
        assert mixed.keys() == {"inputs", "targets"}
        x, y = plain["inputs"].numpy(), np.eye(1000)[plain["targets"]]
        gap = y - np.roll(y, 1, 0)
        weights.append(
            w := np.sum((mixed["targets"].numpy() - np.roll(y, 1, 0)) * gap) / np.sum(gap**2)
        )
        np.testing.assert_allclose(mixed["targets"], w * y + (1 - w) * np.roll(y, 1, 0), atol=1e-7)
        np.testing.assert_allclose(mixed["inputs"], w * x + (1 - w) * np.roll(x, 1, 0), atol=1e-5)
    assert min(weights) < 0.2 < 0.8 < max(weights)


@pytest.mark.parametrize(("name", "stop"), [("imagenet_vit", 2), ("digits", 5)])
def test_a_queue_continues_from_the_position_of_another(imagenet, name, stop):
    with contextlib.closing(make_workload(name, "pytorch", imagenet, 2, tiny=True)) as workload:

        def queue(start=0):
            return workload._build_input_queue(key(0), "train", "", 4, start=start)

        first = queue()
        resumed = take(first, stop) + take(queue(first.position), 9 - stop)
        for batch, expected in zip(resumed, take(queue(), 9), strict=True):
            assert batch["inputs"].equal(expected["inputs"])


@pytest.mark.parametrize("decoder", ["auto", "pillow"])
def test_an_error_in_a_worker_reaches_the_caller_with_the_path(tmp_path, decoder):
    (support.write_imagenet(tmp_path) / "train/n01443537/3.JPEG").write_bytes(b"")
    stream = Stream(source=image_source(tmp_path, decoder), sampler=EvalSampler(21, 4))
    with contextlib.closing(WorkerPool(2)) as pool, pytest.raises(UsageError, match="37/3.JPEG"):  # noqa: RUF043
        take(stream.blocks(pool), 6)


def test_killed_or_stopped_workers_change_no_batch_and_closing_leaves_nothing_behind(imagenet):
    process = psutil.Process()
    children, threads, files = (
        set(process.children()),
        set(threading.enumerate()),
        process.num_fds(),
    )
    with contextlib.closing(WorkerPool(2)) as pool:
        stream = Stream(
            source=image_source(imagenet, "pillow"), sampler=TrainSampler(21, 8, seed=0)
        )
        half_read, disturbed = stream.blocks(pool), stream.blocks(pool)
        next(half_read)
        workers = set(process.children()) - children
        assert len(workers) == 2
        for worker in workers:
            assert not any("torch" in m.path or "jaxlib" in m.path for m in worker.memory_maps())
            worker.send_signal(signal.SIGTERM)
        take(half_read, 5)
        half_read.close()
        workers.pop().kill()
        workers.pop().suspend()
        np.testing.assert_equal(take(disturbed, 9), take(stream.blocks(), 9))
    assert set(process.children()) <= children
    assert set(threading.enumerate()) <= threads
    assert process.num_fds() <= files


@pytest.mark.slow
def test_a_job_that_kills_every_worker_is_an_error_and_the_pool_still_works(tmp_path):
    with contextlib.closing(WorkerPool(1)) as pool:
        with pytest.raises(RuntimeError, match=r"Input worker \d+ died with status 7"):
            pool.offload(functools.partial(exec, "import os; os._exit(7)"), {})
        pool.offload(functools.partial(np.savez, tmp_path / "done.npz"), {})
    assert (tmp_path / "done.npz").exists()


def test_workers_die_with_their_parent_even_when_stuck_in_a_read(tmp_path):
    os.mkfifo(tmp_path / "never")
    program = f"""
import functools, time, numpy
from algoperf.data.pipeline.worker_pool import WorkerPool
pool = WorkerPool(2)
start = functools.partial(pool.threads.submit, pool.offload)
start(functools.partial(numpy.savez, {str(tmp_path / "started.npz")!r}), {{}})
start(functools.partial(exec, "open({str(tmp_path / "never")!r})"), {{}})
time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", program]) as parent:
        support.wait_until((tmp_path / "started.npz").exists)
        time.sleep(0.3)
        workers = psutil.Process(parent.pid).children()
        parent.kill()
    assert len(workers) == 2
    support.wait_until(lambda: all(map(is_gone, workers)))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batchs_memory_is_reused_only_after_its_last_view_is_gone(imagenet, workers):
    source = image_source(imagenet)
    stream = Stream(source=source, sampler=TrainSampler(len(source), 2, seed=0), stop=24)
    with contextlib.closing(WorkerPool(workers)) as pool:
        expected = [block["inputs"] for block in list(stream.blocks(pool))]
        kept, addresses = {}, []
        for number, block in enumerate(stream.blocks(pool)):
            addresses.append(block["inputs"].ctypes.data)
            np.testing.assert_equal(block["inputs"], expected[number])
            if number % 4 == 0:
                kept[number] = memoryview(block["inputs"][0, 1])
    for number, view in kept.items():
        np.testing.assert_equal(np.asarray(view), expected[number][0, 1])
        assert addresses[number] not in addresses[number + 1 :]


def test_reused_memory_has_zeros_in_the_rows_that_no_load_fills():
    recycler, fields = Recycler(), {"inputs": ((3,), np.dtype(np.uint8))}
    recycler.allocate(fields, 4, 4)["inputs"][:] = 9
    assert recycler.allocate(fields, 4, 1)["inputs"].tolist() == [[9] * 3] + [[0] * 3] * 3
