"""TFDS records: reading, packing and verifying them."""

import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from algoperf import wire
from algoperf.data.formats import tfds, tfrecord
from algoperf.errors import UsageError
from tests import support
from tests.support import command, examples, labelled_crops, opened

RECORDS = "imagenet2012/5.1.0"
SHARD = f"{RECORDS}/imagenet2012-train.tfrecord-00001-of-00004"
VECTOR = bytes.fromhex(
    "2400000000000000 422b804d"
    "0a220a0f0a05696d61676512060a040a0261620a0f0a056c6162656c12061a040a02ac02 276c42b8"
)


@pytest.fixture
def copy(packed, tmp_path):
    return shutil.copytree(packed, tmp_path / "copy")


def write_tfds(folder, name, **splits):
    folder.mkdir(parents=True)
    for split, records in splits.items():
        (folder / f"{name}-{split}.tfrecord-00000-of-00001").write_bytes(b"".join(records))
    described = [{"name": s, "shardLengths": [str(len(r))]} for s, r in splits.items()]
    (folder / tfds.INFO_FILE).write_text(json.dumps({"name": name, "splits": described}))


def test_a_record_that_tensorflow_wrote():
    assert tfrecord.encode({"image": b"ab", "label": 300}) == VECTOR
    assert tfrecord.image_and_label(VECTOR) == (b"ab", 300)


@pytest.mark.parametrize("decoder", ["auto", "pillow"])
def test_keys_in_any_order_with_unpacked_integers_and_other_features(tmp_path, decoder):
    def entry(key, value):
        return wire.field(1, wire.field(2, value) + wire.field(1, key))

    support.photo(0).save(image := io.BytesIO(), "JPEG")
    features = [
        entry(b"label", wire.field(3, b"\x08\x02")),
        entry(b"weight", wire.field(2, b"\x0d\x00\x00\x80\x3f")),
        entry(b"image", wire.field(1, wire.field(1, image.getvalue()))),
    ]
    usual = tfrecord.encode({"image": image.getvalue(), "label": 2})
    odd = wire.record(wire.field(1, b"".join(features)))
    write_tfds(tmp_path / RECORDS, "imagenet2012", train=[odd], validation=[usual])
    splits = opened("imagenet_resnet", tmp_path, inputs={"decoder": decoder}).whole
    assert labelled_crops(splits["train"]) == labelled_crops(splits["validation"])


@pytest.mark.parametrize("decoder", ["auto", "pillow"])
@pytest.mark.parametrize("level", ["", "imagenet2012", RECORDS])
def test_packed_shards_hold_the_folders_examples_shuffled(imagenet, packed, decoder, level):
    folders = opened("imagenet_resnet", imagenet)
    records = opened("imagenet_resnet", packed / level, packed, {"decoder": decoder})
    for split in ("train", "validation", "test"):
        assert labelled_crops(records.whole[split]) == labelled_crops(folders.whole[split])
    assert records.whole["train"].shard_ends.tolist() == [6, 11, 16, 21]


@pytest.mark.slow
def test_either_framework_trains_on_records(run, packed, framework):
    flags = {"workload": "imagenet_vit", "workload_config": "tiny", "global_batch_size": 4}
    result = run(framework=framework, data_dir=packed, input_workers=2, max_global_steps=1, **flags)
    assert result.json("meta_data_0.json")["input.layout"] == "TFDS records"
    assert result.rows()[0]["test/num_examples"] == 6


@pytest.mark.parametrize(
    ("name", "place", "shape"),
    [("mnist", "MNIST/mnist/3.0.1", (28, 28)), ("cifar", "cifar10/3.0.2", (32, 32, 3))],
)
def test_the_small_data_sets_are_read_from_records(tmp_path, name, place, shape):
    images = np.random.default_rng(0).integers(0, 256, (30, *shape), np.uint8)
    records = []
    for number, image in enumerate(images):
        Image.fromarray(image).save(file := io.BytesIO(), "PNG")
        records.append(
            tfrecord.encode({"id": b"x", "image": file.getvalue(), "label": number % 10})
        )
    write_tfds(tmp_path / place, Path(place).parent.name, train=records, test=records[:4])
    splits = {split: examples(source) for split, source in opened(name, tmp_path).whole.items()}
    joined = np.concatenate([splits["train"]["inputs"], splits["validation"]["inputs"]])
    np.testing.assert_equal(joined.reshape(images.shape), images)
    assert splits["test"]["targets"].tolist() == [0, 1, 2, 3]


def test_records_that_were_written_by_class_get_a_full_shuffle(tmp_path):
    support.photo(0).save(image := io.BytesIO(), "JPEG")
    records = [tfrecord.encode({"image": image.getvalue(), "label": n // 4}) for n in range(12)]
    write_tfds(tmp_path / RECORDS, "imagenet2012", train=records, validation=records)
    assert opened("imagenet_resnet", tmp_path).sources["train"].shard_ends is None


def flip(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def with_length(length):
    return lambda data: (n := length.to_bytes(8, "little")) + wire.checksum(n) + data[12:]


def first_is(features):
    return lambda data: tfrecord.encode(features) + data[16 + int.from_bytes(data[:8], "little") :]


@pytest.mark.parametrize("decoder", ["auto", "pillow"])
@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (flip(700), "its checksum is wrong"),
        (flip(2), "checksum of a record's length"),
        (lambda data: data[:-9], "cut short"),
        (lambda data: data + VECTOR, "gives it 5 records, but it has more"),
        (lambda data: b"", "gives it 5 records, but it has 0"),
        (with_length(2**60), "over the limit of 128 MiB"),
        (first_is({"label": 1}), "one 'image'"),
    ],
)
def test_a_damaged_shard_is_named(copy, decoder, damage, complaint):
    (copy / SHARD).write_bytes(damage((copy / SHARD).read_bytes()))
    with pytest.raises(UsageError, match=f"{SHARD} cannot be read: .*{complaint}"):
        examples(opened("imagenet_resnet", copy, inputs={"decoder": decoder}).whole["train"])


@pytest.mark.parametrize("packs_v2", [False, True])
@pytest.mark.parametrize("names", [("0", "10", "2"), ("ant", "bee", "cat")])
def test_packed_classes_keep_their_names_for_imagenet_v2(tmp_path, capsys, names, packs_v2):
    folder = support.write_imagenet(tmp_path / "folders")
    for split in ("train", "val"):
        for path, name in zip(sorted((folder / split).iterdir()), names, strict=True):
            path.rename(path.with_name(name))
    if "10" in names:
        (folder / support.V2 / "1").rename(folder / support.V2 / "10")
    v2 = None if packs_v2 else (folder / support.V2).rename(tmp_path / "v2")
    command(capsys, "data", "pack", f"--data_dir={folder}", f"--output_dir={tmp_path / 'packed'}")
    plain, records = (
        opened("imagenet_vit", tmp_path / layout, v2) for layout in ("folders", "packed")
    )
    assert labelled_crops(records.whole["test"]) == labelled_crops(plain.whole["test"])
    assert any("not named by synset" in r for r in records.unofficial) == ("ant" in names)


def test_another_variant_of_imagenet_v2_is_refused(copy):
    folder = (copy / "imagenet_v2/matched-frequency").rename(copy / "imagenet_v2/topimages")
    info = folder / "3.0.0" / tfds.INFO_FILE
    info.write_text(info.read_text().replace("matched-frequency", "topimages"))
    with pytest.raises(UsageError, match="holds topimages, not imagenet_v2/matched-frequency"):
        opened("imagenet_vit", copy, folder)


def test_a_label_that_the_model_has_no_output_for_is_refused(packed):
    with pytest.raises(UsageError, match=r"its label, 2, is not in 0\.\.1"):
        examples(opened("imagenet_resnet", packed, num_classes=2).whole["validation"])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda text: text[:50], "is damaged"),
        (lambda text: text.replace('"6"', '"99999999999"'), "a split may have"),
        (lambda text: text.replace('"tfrecord"', '"array_record"'), "again as tfrecord"),
        (lambda text: text.replace('"validation"', '"val"'), "split named validation"),
        (lambda text: text.replace("{DATASET}", "../{DATASET}"), "lacks 4 of its 4 train shards"),
    ],
)
def test_a_bad_description_is_refused_at_the_start(copy, change, complaint):
    path = copy / RECORDS / tfds.INFO_FILE
    path.write_text(change(path.read_text()))
    with pytest.raises(UsageError, match=complaint):
        opened("imagenet_resnet", copy)


@pytest.mark.slow
def test_verify_lists_every_bad_file(tmp_path, copy, capsys):
    folder = support.write_imagenet(tmp_path / "folders")
    assert "found no problem" in command(capsys, "data", "verify", "--data_dir", folder).out
    bad = [
        folder / "train/n01440764/1.JPEG",
        folder / "train/n01440764/2.JPEG",
        folder / support.V2 / "2/0.JPEG",
    ]
    for path, length in zip(bad, (0, 300, -40), strict=True):
        path.write_bytes(path.read_bytes()[:length])
    printed = command(capsys, "data", "verify", "--data_dir", folder, "--json", expect=1).out
    assert [text.split()[2] for text in json.loads(printed)["problems"]] == list(map(str, bad))

    (copy / SHARD).write_bytes(flip(700)((copy / SHARD).read_bytes()))
    (copy / SHARD.replace("00001", "00000")).unlink()
    missing, flipped, last = command(
        capsys, "data", "verify", "--data_dir", copy, expect=1
    ).out.splitlines()[:3]
    assert ("00000-of" in missing, "00001-of" in flipped, "2 problem" in last) == (True,) * 3


def test_packing_goes_on_where_it_stopped_and_never_mixes_two_sources(
    imagenet, packed, copy, capsys
):
    for path in (copy / SHARD, copy / RECORDS / tfds.INFO_FILE):
        path.unlink()
    kept = (copy / SHARD.replace("00001", "00002")).stat().st_ino
    flags = ["data", "pack", "--data_dir", imagenet, "--output_dir", copy]
    command(capsys, *flags, "--num_shards=4")
    assert "other records" in command(capsys, *flags, "--num_shards=3", expect=2).err
    assert support.contents(copy) == support.contents(packed)
    assert (copy / SHARD.replace("00001", "00002")).stat().st_ino == kept


def test_a_cut_file_stops_the_packing_by_name_and_costs_only_its_own_split(tmp_path, capsys):
    bad = support.write_imagenet(tmp_path / "in") / "val/n01443537/1.JPEG"
    bad.write_bytes(bad.read_bytes()[:-100])
    flags = ["data", "pack", "--data_dir", tmp_path / "in", "--output_dir", tmp_path / "out"]
    assert f"{bad} cannot be read" in command(capsys, *flags, expect=2).err
    (train,) = (tmp_path / "out").rglob("*-train.*")
    written = train.stat().st_mtime_ns
    bad.unlink()
    command(capsys, *flags)
    assert train.stat().st_mtime_ns == written
    assert len(opened("imagenet_resnet", tmp_path / "out").whole["validation"]) == 20


@pytest.mark.full
def test_tensorflow_datasets_reads_our_shards_and_we_read_its(imagenet, packed, tmp_path):
    python = support.ROOT / ".venv-peers" / "bin" / Path(sys.executable).name
    support.need(python.exists(), ".venv-peers, which `make test-full` builds")
    script = Path(__file__).with_name("with_tfds.py")
    subprocess.run([python, script, imagenet, packed, tmp_path], check=True)
    from_folders, from_tfds = (
        opened("imagenet_resnet", imagenet),
        opened("imagenet_resnet", tmp_path),
    )
    for split in ("train", "validation", "test"):
        assert labelled_crops(from_tfds.whole[split]) == labelled_crops(from_folders.whole[split])
    for name in ("mnist", "cifar"):
        test = examples(opened(name, tmp_path).whole["test"])
        assert sorted(test["targets"]) == list(range(10))
        assert (test["inputs"].reshape(10, -1) == 20 * test["targets"][:, None]).all()
