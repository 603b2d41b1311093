"""Data in the GCS emulator and in moto gives the batches that it gives from disk."""

import asyncio
import contextlib
import errno
import itertools
import json
import os
import signal
import socket
import tempfile
import threading
import time
from pathlib import Path

import fsspec
import numpy as np
import pytest

from algoperf.data.formats import tfds
from algoperf.data.images import listing
from algoperf.data.pipeline.samplers import TrainSampler
from algoperf.data.pipeline.stream import Stream
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.errors import OutageError, UsageError
from algoperf.storage import bucket, disk_cache, retries, spill
from algoperf.storage.paths import BucketPath, names_in
from algoperf.storage.progress import WatchedSocket
from tests import support
from tests.storage import servers
from tests.support import command, examples, opened

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["gs", pytest.param("s3", marks=pytest.mark.full)])
def store(request, imagenet, packed, tmp_path_factory):
    small = tmp_path_factory.mktemp("small")
    support.write_idx(small, "train", 60)
    support.write_binary_cifar(small / "cifar-10-batches-bin")
    folders = {"folders": imagenet, "shards": packed, "small": small}
    with servers.store(request.param, tmp_path_factory.mktemp("server")) as (port, client):
        for name, folder in folders.items():
            for path, content in support.contents(folder).items():
                client.pipe_file(f"data/{name}/{path}", content)
        yield f"{request.param}://data", port, client, folders


@pytest.fixture
def proxy(store, monkeypatch):
    with servers.Proxy(store[1]) as proxy:
        for name, value in proxy.variables().items():
            monkeypatch.setenv(name, value)
        proxy.root, _, proxy.client, proxy.local = store
        yield proxy


@pytest.fixture
def small_ranges(monkeypatch):
    """Makes a shard count as large, so that it takes several ranges and goes to a file."""
    monkeypatch.setattr(bucket, "_RANGE_BYTES", 4000)


def batches(place, workers=2, count=12, **inputs):
    dataset = opened("imagenet_vit", place, inputs=inputs)
    source = dataset.sources["train"]
    stream = Stream(source=source, sampler=TrainSampler(21, 4, 0, 0.2, source.shard_ends))
    with contextlib.closing(WorkerPool(workers)) as pool:
        train = list(itertools.islice(stream.blocks(pool), count))
    return [
        *train,
        *(examples(dataset.sources[split]) for split in ("eval_train", "validation", "test")),
    ]


@pytest.mark.parametrize("layout", ["folders", "shards"])
@pytest.mark.parametrize(("workers", "decoder"), [(0, "auto"), (2, "pillow")])
def test_the_batches_are_those_of_a_local_copy(
    proxy, small_ranges, tmp_path, layout, workers, decoder
):
    remote = batches(f"{proxy.root}/{layout}/", workers, decoder=decoder, cache_dir=tmp_path)
    np.testing.assert_equal(remote, batches(proxy.local[layout]))


def open_files_in(folder):
    links = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    return [link for link in links if link.startswith(f"{folder}/")]


def test_a_shard_is_held_in_a_file_with_no_name_for_as_long_as_it_is_needed(
    proxy, small_ranges, tmp_path
):
    inputs = support.InputOptions(cache_dir=tmp_path)
    shards = tfds.find(inputs.locate(f"{proxy.root}/shards"), "imagenet2012").shards("train")
    local_shards = tfds.find(proxy.local["shards"], "imagenet2012").shards("train")
    request, expected = shards.request(np.arange(21)), local_shards.request(np.arange(21)).result()
    records = request.result()
    assert (len(open_files_in(tmp_path)), list(tmp_path.iterdir())) == (4, [])
    del request
    support.wait_until(lambda: not open_files_in(tmp_path), 10)
    assert [record.read() for record in records] == [record.read() for record in expected]
    assert f"at byte {expected[3].offset} of {proxy.root}/" in str(records[3].error("it is bad"))


def test_a_ram_disk_for_the_shards_gets_a_warning(monkeypatch):
    warned_of = []
    monkeypatch.setattr(spill.logging, "warning", lambda _, folder: warned_of.append(folder))
    for folder in ("/dev/shm/cache", support.ROOT):
        spill.warn_if_in_memory(Path(folder))
    assert warned_of == [Path("/dev/shm/cache")]


def test_a_full_disk_changes_no_batch(proxy, small_ranges, tmp_path, monkeypatch):
    writes, pwrite = itertools.count(), os.pwrite

    def fill_up(file, content, offset):
        if next(writes) > 5:
            raise OSError(errno.ENOSPC, "No space left on device")
        return pwrite(file, content, offset)

    monkeypatch.setattr(os, "pwrite", fill_up)
    remote = batches(f"{proxy.root}/shards", cache_dir=tmp_path)
    np.testing.assert_equal(remote, batches(proxy.local["shards"]))
    assert next(writes) > 6


@pytest.mark.parametrize("name", ["mnist", "cifar"])
def test_the_small_data_sets_too(proxy, name):
    remote, local = (
        opened(name, place).whole["train"]
        for place in (f"{proxy.root}/small", proxy.local["small"])
    )
    np.testing.assert_equal(examples(remote), examples(local))


@pytest.mark.parametrize("layout", ["folders", "shards"])
def test_faults_that_pass_change_no_batch(proxy, layout):
    faults = ["reset", "short", 503, "silent", "short, and says so"]
    pending_faults, faulted_targets = list(faults), set()

    def once_each(target):
        if pending_faults and target not in faulted_targets:
            faulted_targets.add(target)
            return pending_faults.pop()
        return None

    proxy.fault = once_each
    remote = batches(f"{proxy.root}/{layout}", bucket_timeout_sec=1)
    np.testing.assert_equal(remote, batches(proxy.local[layout]))
    assert not pending_faults


@pytest.mark.parametrize("fault", [404, 403, "short, and says so", 503])
def test_a_lasting_fault_is_an_error_that_names_the_object(proxy, fault):
    proxy.fault = lambda target: fault if "00002-of" in target else None
    name = f"{proxy.root}/shards/imagenet2012/5.1.0/imagenet2012-train.tfrecord-00002-of-00004"
    with pytest.raises(OutageError if fault == 503 else UsageError, match=f"{name} cannot be read"):
        batches(f"{proxy.root}/shards", bucket_timeout_sec=1)


def test_a_folder_holds_what_was_written_and_a_failed_write_names_the_object(proxy, tmp_path):
    folder = BucketPath.from_url(f"{proxy.root}//written/")
    assert str(folder) == f"{proxy.root}/written"
    assert (folder.object_names(), folder.read("a/b")) == ([], None)

    for name in ("a/b", "c", "gone"):
        folder.write(name, name.encode())
    for _ in range(2):
        folder.remove("gone")
    assert (sorted(folder.object_names()), folder.object_names("a")) == (["a/b", "c"], ["a/b"])
    assert names_in(folder) == ["a", "c"]
    folder.copy_to_disk(["a/b", "gone"], tmp_path / "copy")
    assert list(support.contents(tmp_path / "copy").values()) == [b"a/b"]

    with pytest.raises(bucket.BucketError, match=f"{proxy.root}-typo/a cannot be written"):
        BucketPath.from_url(f"{proxy.root}-typo").write("a", b"")


@pytest.mark.parametrize("content", [b"\r", b"a\r", b"a\n", b"a\r\n", b""])
def test_an_object_keeps_a_last_byte_that_looks_like_the_end_of_a_line(proxy, content):
    folder = BucketPath.from_url(f"{proxy.root}/endings")
    folder.write("object", content)
    assert folder.read("object") == content


def test_reads_are_concurrent_and_closing_does_not_wait_for_them(proxy):
    source = opened("imagenet_vit", f"{proxy.root}/folders").sources["train"]
    release = threading.Event()
    proxy.fault = lambda target: release.wait(30) and None
    pool = WorkerPool(1)
    load = pool.threads.submit(source.plan(np.arange(21), None), {}, pool)
    support.wait_until(lambda: len(proxy.reads) == 21, 20)
    pool.close()
    assert load.done()
    release.set()


@pytest.mark.parametrize("layout", ["folders", "shards"])
def test_the_disk_cache_spares_the_second_run_its_reads_and_keeps_to_its_limit(
    proxy, tmp_path, layout
):
    place, expected = f"{proxy.root}/{layout}", batches(proxy.local[layout])
    for _ in range(2):
        proxy.reads.clear()
        np.testing.assert_equal(
            batches(place, cache_dir=tmp_path / "a", disk_cache_bytes=1 << 20), expected
        )
    assert proxy.reads == []

    np.testing.assert_equal(
        batches(place, cache_dir=tmp_path / "b", disk_cache_bytes=20_000), expected
    )
    assert 0 < sum(path.stat().st_size for path in (tmp_path / "b").glob("objects/??/*")) <= 20_000


@pytest.mark.parametrize("layout", ["folders", "shards"])
def test_a_damaged_copy_in_the_disk_cache_is_downloaded_again(
    proxy, small_ranges, tmp_path, layout, monkeypatch
):
    monkeypatch.setattr(disk_cache, "_BLOCK_BYTES", 4096)  # So that a shard counts as large.
    place, options = f"{proxy.root}/{layout}", {"cache_dir": tmp_path, "disk_cache_bytes": 1 << 20}
    expected = batches(place, **options)
    intact = support.contents(tmp_path / "objects")
    first, *others = (path.with_suffix("") for path in tmp_path.glob("objects/??/*.crc32"))
    first.with_suffix(".crc32").unlink()  # Earlier releases stored no checksum.
    for copy in others:
        content = bytearray(copy.read_bytes())
        content[len(content) // 2] ^= 1
        copy.write_bytes(content)
    np.testing.assert_equal(batches(place, **options), expected)
    assert support.contents(tmp_path / "objects") == intact


def test_a_changed_object_is_not_served_from_the_cache(proxy, tmp_path):
    options = {"cache_dir": tmp_path, "disk_cache_bytes": 1 << 20}
    for content in (b"first", b"later"):
        proxy.client.pipe_file("data/note", content)
        assert support.InputOptions(**options).locate(f"{proxy.root}/note").open().read() == content
        time.sleep(1.1)  # The emulator's generations count seconds.


def test_the_index_spares_most_listings_and_notices_a_change_in_its_sample(
    proxy, tmp_path, monkeypatch
):
    monkeypatch.setattr(listing, "SAMPLED_CLASSES", 1)
    options = support.InputOptions(cache_dir=tmp_path)

    def listed(*added):
        for name, label in itertools.product(added, "abc"):
            proxy.client.pipe_file(f"data/growing/{label}/{name}", b"image")
        proxy.lists.clear()
        classes = listing.list_classes(options.locate(f"{proxy.root}/growing"), options)
        return [entry["files"] for entry in classes.values()], len(proxy.lists)

    (first, many), (again, few) = listed("1.jpg"), listed()
    assert first == again == [["1.jpg"]] * 3
    assert few < many
    assert listed("2.jpg")[0] == [["1.jpg", "2.jpg"]] * 3


def test_the_commands_take_a_bucket(proxy, run, tmp_path, capsys):
    flags = {"workload": "imagenet_vit", "workload_config": "tiny", "global_batch_size": 4}
    remote = run(data_dir=f"{proxy.root}/shards", input_workers=2, **flags)
    local = run(data_dir=proxy.local["shards"], experiment_name="local", **flags)
    assert remote.json()["params_sha256"] == local.json()["params_sha256"]
    assert (
        "has no objects"
        in run(data_dir=f"{proxy.root}/typo", experiment_name="x", expect=2, **flags).err
    )

    sizes = [f"--{name}={value}" for name, value in flags.items()]
    assert (
        "Examples/s"
        in command(capsys, "bench", "step", *sizes, f"--data_dir={proxy.root}/shards").out
    )
    place = f"--data_dir={proxy.root}/folders"
    assert json.loads(command(capsys, "data", "verify", place, "--json").out)["problems"] == []
    command(capsys, "data", "pack", place, "--output_dir", tmp_path / "packed", "--num_shards=4")
    assert support.contents(tmp_path / "packed") == support.contents(proxy.local["shards"])


def test_an_outage_of_the_data_is_restartable_at_the_start_and_later(proxy, run, tmp_path):
    flags = {"workload": "imagenet_vit", "workload_config": "tiny", "global_batch_size": 4}
    flags |= {"resume_last_run": True, "bucket_timeout_sec": 1, "eval_every_steps": 1}
    expected = run(data_dir=proxy.local["folders"], experiment_name="local", **flags).json()
    flags |= {"data_dir": f"{proxy.root}/folders", "cache_dir": tmp_path, "disk_cache_gib": 0}

    proxy.outage = lambda request: 503
    assert "the bucket has been out of reach" in run(expect=143, **flags).err
    proxy.outage = lambda request: (
        503 if "val" in request.target and "JPEG" in request.target else None
    )
    stopped = run(expect=143, **flags)
    assert (stopped.json()["status"], stopped.json()["global_step"]) == ("interrupted", 1)
    assert f"Waiting for {proxy.root}/folders/val/" in stopped.err
    proxy.outage = lambda request: None
    assert run(**flags).json()["params_sha256"] == expected["params_sha256"]


def test_sigterm_ends_a_wait_for_data(proxy, run, monkeypatch):
    monkeypatch.setattr(retries, "_HURRIED_DEADLINE_SEC", 0.5)
    signals = [signal.SIGTERM]

    def fall_silent(target):
        if "-validation" not in target:
            return None
        if signals:
            os.kill(os.getpid(), signals.pop())
        return "silent"

    proxy.fault = fall_silent
    flags = {"workload": "imagenet_vit", "workload_config": "tiny", "global_batch_size": 4}
    stopped = run(data_dir=f"{proxy.root}/shards", bucket_timeout_sec=3600, expect=143, **flags)
    assert stopped.json()["status"] == "interrupted"


def test_a_request_is_repeated_by_one_layer_and_a_refusal_by_none(proxy):
    folder = BucketPath.from_url(f"{proxy.root}/counted", timeout_sec=0.5)
    folder.write("a", b"a")
    operations = [
        lambda: folder.read("a"),
        lambda: folder.write("a", bytes(40_000_000)),
        folder.listing,
    ]
    for operation in operations:
        for fault, error, attempts in (("silent", OutageError, 2), (403, bucket.BucketError, 1)):
            proxy.requests.clear()
            proxy.outage = lambda request, fault=fault: fault
            with pytest.raises(error, match=f"{proxy.root}/counted"):
                operation()
            assert len(proxy.requests) == attempts

    faults = ["reset", "reset"]  # aiohttp would hide one of these, by trying again itself.
    proxy.outage = lambda request: faults.pop() if faults else None
    folder.bucket.retrier.may_repeat = lambda operation: False
    with pytest.raises(OutageError):
        folder.read("a")
    assert faults == ["reset"]


def test_the_goodbye_that_tls_sends_on_a_stalled_connection_is_not_progress():
    attempts = []

    async def stall():
        ours, theirs = socket.socketpair()
        with WatchedSocket(fileno=ours.detach()) as connection, theirs:
            attempts.append(connection.send(b"request"))
            try:
                await asyncio.Future()
            finally:
                connection.send(b"close_notify")

    async def send():
        retries.current_operation.set(retries.Operation("gs://a", "read", time.monotonic()))
        await retries.Retrier(1, lambda error: True).send(stall)

    with pytest.raises(OutageError):
        asyncio.run(send())
    assert len(attempts) == 2


def test_the_warnings_of_a_wait_count_down_across_its_attempts(proxy, monkeypatch):
    seconds_left = []
    monkeypatch.setattr(retries, "_WARN_AFTER_SEC", 0)
    monkeypatch.setattr(retries, "_WARN_EVERY_SEC", 0)
    monkeypatch.setattr(retries.logging, "warning", lambda *fields: seconds_left.append(fields[-1]))
    proxy.outage = lambda request: "silent"
    with pytest.raises(OutageError):
        BucketPath.from_url(proxy.root, timeout_sec=1).read("a")
    assert seconds_left[0] == 1.75
    assert seconds_left[-1] < 1


def test_requests_that_queue_behind_an_outage_share_its_deadline(proxy, monkeypatch, tmp_path):
    monkeypatch.setattr(bucket, "_SMALL_READS_AT_ONCE", 1)
    folder, proxy.outage = BucketPath.from_url(proxy.root, timeout_sec=0.25), lambda request: 503
    downloads = [(folder / name).start_download(bucket.ObjectInfo(1, "")) for name in "abc"]
    with pytest.raises(OutageError):
        downloads[-1].result()
    assert len(set(proxy.reads)) == 1


def test_one_failed_request_in_a_listing_does_not_hide_an_object(proxy):
    path = BucketPath.from_url(f"{proxy.root}/small/train-images-idx3-ubyte.gz")
    proxy.outage = lambda request: 503 if len(proxy.requests) == 2 else None
    assert path.is_file()


def test_a_slow_transfer_outlasts_the_deadline_as_long_as_it_moves(proxy):
    folder, content = BucketPath.from_url(proxy.root, timeout_sec=1), os.urandom(2_500_000)
    proxy.outage = lambda request: "slow"
    folder.write("slow", content)
    assert folder.read("slow") == content
    assert len(proxy.requests) == 2


@pytest.mark.full
def test_a_large_file_goes_in_parts_and_only_a_failed_part_is_sent_again(proxy, tmp_path):
    folder, content, faults = BucketPath.from_url(proxy.root), os.urandom(1000) * 110_000, [503]
    proxy.outage = lambda request: faults.pop() if faults and 1e6 < request.size < 2e7 else None
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(content)
        folder.upload("large", file)
    sizes = sorted(request.size >> 20 for request in proxy.requests if request.size > 1e6)
    assert sizes == [4, 4, 50, 50]
    folder.fetch("large", tmp_path)
    assert (tmp_path / "large").read_bytes() == content


def test_every_request_names_the_payer_that_fsspecs_variable_sets(proxy, monkeypatch):
    settings = {}
    variables = {"FSSPEC_GS_REQUESTER_PAYS": "my-project", "FSSPEC_S3_REQUESTER_PAYS": "true"}
    fsspec.config.set_conf_env(settings, variables)
    for scheme, options in settings.items():
        monkeypatch.setitem(fsspec.config.conf, scheme, options)
    folder = BucketPath.from_url(f"{proxy.root}/paid")
    folder.write("a", b"a")
    assert (folder.object_names(), folder.read("a")) == (["a"], b"a")
    assert (folder / "a").open().read() == b"a"
    folder.remove("a")
    sign = "userproject=my-project" if "gs:" in proxy.root else "x-amz-request-payer: requester"
    assert {sign in request.head for request in proxy.requests} == {True}
