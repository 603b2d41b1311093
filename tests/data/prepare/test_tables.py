"""From raw files to the prepared form, and what is said of bad ones."""

import fcntl
import gzip
import json
import shutil
import struct

import h5py
import numpy as np
import pytest

from algoperf import wire
from algoperf.data.prepare import criteo, delimited_text, ogbg
from algoperf.errors import UsageError
from tests import support
from tests.data import raw_tables
from tests.storage import servers
from tests.support import command, contents, examples, opened

VOLUME = "knee_singlecoil_val/file001.h5"


@pytest.fixture
def prepare(tmp_path, capsys):
    def run(name, *more, expect=0):
        flags = f"--{name}", f"--data_dir={tmp_path}", "--num_decompression_threads=1"
        return command(capsys, "data", "prepare", *flags, *more, expect=expect).err

    return run


@pytest.fixture
def copy_of(raw_dir, tmp_path):
    return lambda name: shutil.copytree(raw_dir / name, tmp_path / name)


def is_same(name, folder, other):
    return contents(folder / name / "prepared") == contents(other / name / "prepared") != {}


def edit(path, change):
    """`change` gets and returns the lines of a text file, gzipped or not."""
    is_zipped = path.suffix == ".gz"
    lines = (gzip.decompress if is_zipped else bytes)(path.read_bytes()).decode().splitlines()
    path.write_bytes((gzip.compress if is_zipped else bytes)("\n".join(change(lines)).encode()))


def line(number, change):
    return lambda lines: [change(x) if n == number else x for n, x in enumerate(lines, 1)]


def field(number, value, delimiter="\t"):
    return lambda x: delimiter.join(line(number, lambda _: value)(x.split(delimiter)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file", "change", "words"),
    [
        (
            "criteo1tb",
            "day_1",
            line(27, lambda x: x.rpartition("\t")[0]),
            "line 27: it has 39 fields",
        ),
        ("criteo1tb", "day_0.gz", line(1, lambda x: x + "\t"), "line 1: it has 41 fields"),
        ("criteo1tb", "day_2_01", line(10, field(1, "2")), "line 10: field 1 is '2'"),
        ("criteo1tb", "day_23", line(3, field(1, "")), "line 3: field 1 is ''"),
        ("criteo1tb", "day_23", line(4, field(3, "1.5")), "line 4: field 3 is '1.5'"),
        ("criteo1tb", "day_23", line(45, field(40, "0a1b")), "line 45: field 40 is '0a1b'"),
        ("criteo1tb", "day_23", line(5, field(15, "0A1B2C3D")), "line 5: field 15 is '0A1B2C3D'"),
        ("criteo1tb", "day_1", lambda lines: [], "has no rows"),
        ("ogbg", "raw/node-feat.csv.gz", line(700, lambda x: x[:-2]), "line 700: it has 8 fields"),
        ("ogbg", "raw/node-feat.csv.gz", line(9, field(2, "256", ",")), "line 9: field 2 is '256'"),
        ("ogbg", "raw/graph-label.csv.gz", line(8, lambda x: x + ","), "line 8: it has 129 fields"),
        ("ogbg", "raw/graph-label.csv.gz", line(2, field(5, "2", ",")), "line 2: field 5 is '2'"),
        ("ogbg", "raw/graph-label.csv.gz", lambda lines: lines[:-1], "99 lines, but the other"),
        ("ogbg", "raw/edge.csv.gz", line(6, field(2, "99", ",")), "line 6: its graph has no such"),
        ("ogbg", "split/scaffold/test.csv.gz", line(2, lambda x: "0"), "line 2: that graph is in"),
        (
            "ogbg",
            "split/scaffold/test.csv.gz",
            line(2, lambda x: "100"),
            "line 2: field 1 is '100'",
        ),
    ],
)
def test_a_wrong_line_is_named(name, file, change, words, prepare, copy_of, tmp_path, monkeypatch):
    monkeypatch.setattr(delimited_text, "_BLOCK_BYTES", 3000)
    edit(path := copy_of(name) / file, change)
    refusal = prepare(name, expect=2)
    assert str(path) in refusal
    assert words in refusal
    with pytest.raises(UsageError, match=f"algoperf data prepare --{name}"):
        opened(name, tmp_path)


@pytest.mark.parametrize(
    ("name", "file", "words"),
    [
        ("criteo1tb", "day_0.gz", "is cut off or damaged at byte"),
        ("ogbg", "raw/edge-feat.csv.gz", "is cut off or damaged at byte"),
        ("fastmri", VOLUME, "cannot be read as HDF5"),
    ],
)
def test_a_file_that_is_cut_off_is_named(name, file, words, prepare, copy_of):
    path = copy_of(name) / file
    path.write_bytes(path.read_bytes()[:-100])
    assert f"{path} {words}" in prepare(name, expect=2)


@pytest.mark.parametrize(
    ("name", "lost", "words"),
    [
        ("criteo1tb", "day_2_00", "lacks day_2_00"),
        ("criteo1tb", "day_23", "It needs day_23"),
        ("ogbg", "raw/edge.csv.gz", "lacks raw/edge.csv.gz"),
        ("fastmri", "knee_singlecoil_val", "has neither knee_singlecoil_val/"),
    ],
)
def test_a_missing_file_is_named(name, lost, words, prepare, copy_of, tmp_path):
    (copy_of(name) / lost).rename(tmp_path / "elsewhere")
    assert words in prepare(name, expect=2)


@pytest.mark.parametrize("name", ["criteo1tb", "fastmri"])
def test_data_with_no_public_address_is_asked_for(name, prepare):
    assert f"has no raw files of {name}" in prepare(name, expect=2)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("kspace", None, "has no dataset 'kspace'"),
        ("reconstruction_esc", None, "has no dataset 'reconstruction_esc'"),
        (
            "kspace",
            np.ones((5, 2, 64, 37), np.complex64),
            "(5, 2, 64, 37). It must be a single-coil",
        ),
        ("kspace", np.ones((4, 64, 37), np.complex64), "has k-space (4, 64, 37)"),
        ("kspace", np.zeros((5, 64, 37), np.complex64), "slice 0: it is empty"),
        ("reconstruction_esc", np.ones((5, 30, 30)), "has images of (30, 30)"),
    ],
)
def test_a_wrong_volume_is_named(key, value, words, prepare, copy_of):
    with h5py.File(copy_of("fastmri") / VOLUME, "a") as volume:
        del volume[key]
        if value is not None:
            volume[key] = value
    refusal = prepare("fastmri", expect=2)
    assert "file001.h5" in refusal
    assert words in refusal


@pytest.mark.parametrize("lost", [0, 20, 60_000])
def test_fastmris_archives_give_the_same_unless_cut_off(lost, prepare, raw_dir, prepared, tmp_path):
    links = []
    for split in ("train", "val"):
        content = raw_tables.tar_xz(raw_dir / "fastmri" / f"knee_singlecoil_{split}")
        (path := tmp_path / f"{split}.tar.xz").write_bytes(content[: len(content) - lost])
        links.append(f"--fastmri_knee_singlecoil_{split}_url={path}")
    printed = prepare("fastmri", *links, expect=2 if lost else 0)
    assert is_same("fastmri", tmp_path, prepared) == (not lost)
    assert ("train.tar.xz is cut off or damaged after file00" in printed) == bool(lost)


def test_ogbgs_archive_gives_the_same_unless_cut_off(prepare, raw_dir, prepared, tmp_path):
    (path := tmp_path / "pcba.zip").write_bytes(raw_tables.zipped(raw_dir / "ogbg")[:-50])
    assert f"{path} is cut off" in prepare("ogbg", expect=2)
    path.write_bytes(raw_tables.zipped(raw_dir / "ogbg"))
    prepare("ogbg")
    assert is_same("ogbg", tmp_path, prepared)


def record(graph):
    def integers(values):
        return wire.field(3, wire.field(1, b"".join(map(wire.varint, np.ravel(values).tolist()))))

    def floats(values):
        return wire.field(2, wire.field(1, np.array(values, "<f4").tobytes()))

    features = {name: floats(graph[name]) for name in ("node_feat", "edge_feat", "labels")}
    features["edge_index"] = integers(graph["edge_index"])
    features["num_nodes"] = integers(len(graph["node_feat"]))
    features["num_edges"] = integers(len(graph["edge_feat"]))
    entries = (wire.field(1, k.encode()) + wire.field(2, v) for k, v in features.items())
    return wire.record(wire.field(1, b"".join(wire.field(1, entry) for entry in entries)))


def test_the_references_records_of_ogbg_give_the_same(prepare, prepared, tmp_path):
    folder, graphs, splits = (
        tmp_path / "ogbg" / "ogbg_molpcba" / "0.1.3",
        raw_tables.molecules(),
        [],
    )
    folder.mkdir(parents=True)
    for split, indices in zip(
        ("train", "validation", "test"), np.split(np.arange(100), [60, 80]), strict=True
    ):
        shards = np.split(ogbg.stored_order(split, indices), 2)
        splits.append({"name": split, "shardLengths": [str(len(shard)) for shard in shards]})
        for number, shard in enumerate(shards):
            path = folder / f"ogbg_molpcba-{split}.tfrecord-{number:05}-of-00002"
            path.write_bytes(b"".join(record(graphs[n]) for n in shard))
    support.write(
        folder / "dataset_info.json", json.dumps({"name": "ogbg_molpcba", "splits": splits})
    )
    whole = path.read_bytes()
    path.write_bytes(whole[:-9] + b"x" + whole[-8:])
    assert f"{path}, record 9: its checksum is wrong" in prepare("ogbg", expect=2)
    path.write_bytes(whole)
    prepare("ogbg")
    assert is_same("ogbg", tmp_path, prepared)


@pytest.mark.parametrize("name", ["criteo1tb", "ogbg"])
def test_text_reads_the_same_however_it_was_saved(name, prepare, copy_of, prepared, tmp_path):
    for path in [path for path in copy_of(name).rglob("*") if path.is_file()]:
        edit(path, lambda lines: ["\ufeff" + lines[0] + "\r", "", *(x + "\r" for x in lines[1:])])
        if path.name == "graph-label.csv.gz":
            path.with_suffix("").write_bytes(
                gzip.decompress(path.read_bytes()).replace(b",,", b",nan,")
            )
            path.unlink()
    prepare(name)
    assert is_same(name, tmp_path, prepared)


def test_a_day_is_cut_into_parts_whatever_its_files(prepare, copy_of, tmp_path, monkeypatch):
    monkeypatch.setattr(criteo, "ROWS_PER_PART", 12)
    monkeypatch.setattr(delimited_text, "_BLOCK_BYTES", 2000)
    copy_of("criteo1tb")
    assert "not the published 4,195,197,692" in prepare("criteo1tb")
    train = opened("criteo1tb", tmp_path / "criteo1tb").whole["train"]
    assert [part.rows for part in train.parts] == [12, 12, 6] * 3
    assert raw_tables.line_numbers(examples(train)["inputs"]) == [*range(90)]


def test_a_second_try_converts_only_what_is_left(prepare, copy_of, raw_dir, prepared, tmp_path):
    folder = copy_of("criteo1tb")
    edit(folder / "day_1", lambda lines: lines[:-1])
    edit(folder / "day_23", line(3, field(1, "x")))
    prepare("criteo1tb", expect=2)
    finished = (folder / "prepared" / "train-00-0000.bin").stat()
    for day in ("day_1", "day_23"):
        shutil.copy(raw_dir / "criteo1tb" / day, folder)
    prepare("criteo1tb")
    assert (folder / "prepared" / "train-00-0000.bin").stat().st_mtime_ns == finished.st_mtime_ns
    assert is_same("criteo1tb", tmp_path, prepared)
    assert "is left as it is" in prepare("criteo1tb")


@pytest.mark.parametrize(
    ("name", "words"), [("criteo1tb", "lacks day 3, 4, 5"), ("fastmri", "not the published 34,742")]
)
def test_a_partial_set_is_warned_of_and_so_are_files_that_come_too_late(
    name, words, prepare, raw_dir
):
    assert words in prepare(name, f"--raw_dir={raw_dir}")
    assert "are not read" in prepare(name, f"--raw_dir={raw_dir}")


def test_two_commands_do_not_prepare_one_folder(prepare, copy_of):
    with support.write(copy_of("ogbg") / "prepared" / ".progress" / "lock", "").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "Another command is preparing" in prepare("ogbg", expect=2)


@pytest.mark.parametrize("name", raw_tables.NAMES)
def test_verify_finds_a_changed_byte_and_a_run_a_short_part(name, prepared, tmp_path, capsys):
    folder = shutil.copytree(prepared / name, tmp_path / name)
    verify = ("data", "verify", f"--workload={name}", f"--data_dir={tmp_path}")
    assert "found no problem" in command(capsys, *verify).out
    content = (path := max(folder.rglob("*.bin"))).read_bytes()
    path.write_bytes(content[:-1] + struct.pack("B", content[-1] ^ 1))
    assert f"{path} has changed" in command(capsys, *verify, expect=1).out
    path.write_bytes(content[:-1])
    with pytest.raises(UsageError, match=f"{path.name} has {len(content) - 1:,} bytes"):
        opened(name, tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"format_version": 1', '"format_version": 2', "upgrade to read it"),
        ('"criteo1tb"', '"ogbg"', "holds ogbg, not criteo1tb"),
        ('"<f4"', '"O"', "is damaged"),
        ('"train-00', '"../train-00', "is damaged"),
        ('"rows": 30', '"rows": 31', "is damaged"),
        ('"splits"', "splits", "is damaged"),
    ],
)
def test_a_wrong_index_is_refused(old, new, words, prepared, tmp_path):
    path = shutil.copytree(prepared / "criteo1tb" / "prepared", tmp_path / "copy") / "index.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UsageError, match=words):
        opened("criteo1tb", path.parent)


@pytest.mark.parametrize("name", raw_tables.NAMES)
def test_the_first_format_still_reads_as_its_raw_files_do(name, tmp_path):
    stored = support.ROOT / "tests" / "formats" / "tables_1"
    raw_tables.prepare(name, raw_tables.write_miniature(name, tmp_path / "raw"), tmp_path)
    for split in ("train", "validation", "test"):
        old, new = (
            raw_tables.batches(dataset.task.eval_stream(dataset.sources[split], 4), 1)[0]
            for dataset in (opened(name, stored), opened(name, tmp_path))
        )
        assert old.keys() == new.keys()
        for key in old:
            np.testing.assert_allclose(old[key], new[key], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", raw_tables.NAMES)
def test_bench_input_measures_it(name, prepared, capsys):
    flags = f"--workload={name}", f"--data_dir={prepared}", "--seconds=0", "--json"
    speed = json.loads(command(capsys, "bench", "input", *flags).out)
    assert (speed["layout"], speed["images"]) == ("prepared tables", 3 * 128)


@pytest.mark.slow
def test_a_bucket_gives_the_batches_of_a_disk(prepared, tmp_path, monkeypatch):
    def first_batches(dataset):
        return raw_tables.batches(dataset.task.train_stream(dataset.sources["train"], 16, 1), 7)

    monkeypatch.setattr("algoperf.storage.bucket._RANGE_BYTES", 20_000)  # So that parts spill.
    with servers.store("gs", tmp_path) as (port, client):
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        for key, content in contents(prepared).items():
            client.pipe_file(f"data/sets/{key}", content)
        for name, cache_bytes in zip(raw_tables.NAMES, (0, 10**9, 0), strict=True):
            inputs = {"cache_dir": tmp_path / "cache", "disk_cache_bytes": cache_bytes}
            local, remote = opened(name, prepared), opened(name, "gs://data/sets", inputs=inputs)
            assert remote.identity() == local.identity()
            np.testing.assert_equal(first_batches(remote), first_batches(local))
