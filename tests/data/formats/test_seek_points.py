"""Shards with seek points are the same data as shards without them."""

import json

import numpy as np
import pytest

from algoperf.data.formats import seek_sizes, tfds, tfrecord
from algoperf.data.images import kernel
from algoperf.errors import UsageError
from tests import support

STORED = support.ROOT / "tests/formats/seek_points_1"


def pack(capsys, folders, output, *flags):
    flags = [f"--data_dir={folders}", f"--output_dir={output}", "--num_shards=3", *flags]
    return support.command(capsys, "data", "pack", *flags)


def features(root, split="train"):
    store = tfds.find(root, "imagenet2012").shards(split)
    for example in store.request(np.arange(len(store))).result():
        with open(example.path, "rb") as file:
            record = tfrecord.Example(file.read()[example.offset :][: example.size])
        yield tuple(b"".join(record.strings(key)) for key in ("image", "seek_points"))


def checksum(root):
    return tfds.find(root, "imagenet2012").shards("train").checksum()


def test_seek_points_change_neither_the_batches_nor_the_checksum(imagenet, tmp_path, capsys):
    support.built_kernel()
    roots = with_points, without_points = tmp_path / "with", tmp_path / "without"
    pack(capsys, imagenet, with_points)
    pack(capsys, imagenet, without_points, "--decoder=pillow")
    assert all(points for _, points in features(with_points))
    assert not any(points for _, points in features(without_points))
    assert checksum(with_points) == checksum(without_points)
    sources = [support.opened("imagenet_vit", root).whole["train"] for root in roots]
    for seeds in (None, np.arange(21, dtype=np.uint64)):
        np.testing.assert_equal(*(support.examples(source, seeds) for source in sources))


@pytest.mark.parametrize("decoders", [("pillow", "auto"), ("auto", "pillow")])
def test_a_pack_that_another_machine_finishes_is_the_same_data(
    imagenet, tmp_path, capsys, decoders
):
    support.built_kernel()
    pack(capsys, imagenet, tmp_path, f"--decoder={decoders[0]}")
    expected, folder = checksum(tmp_path), tmp_path / "imagenet2012/5.1.0"
    for name in (tfds.INFO_FILE, "imagenet2012-train.tfrecord-00001-of-00003"):
        (folder / name).unlink()
    pack(capsys, imagenet, tmp_path, f"--decoder={decoders[1]}")
    assert {bool(points) for _, points in features(tmp_path)} == {False, True}
    assert checksum(tmp_path) == expected


def test_packing_without_the_kernel_says_what_is_lost(imagenet, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(kernel, "find", lambda: "it was not built")
    assert "get no seek points" in pack(capsys, imagenet, tmp_path).err
    assert not any(points for _, points in features(tmp_path))


def test_stored_seek_points_are_still_the_ones_that_the_kernel_uses():
    stored = [*features(STORED), *features(STORED, "validation")]
    assert sum(bool(points) for _, points in stored) == 3
    for image, points in stored:
        assert support.built_kernel().seek_points(image) == points
    # This is the checksum of these images as packed by a release that had no seek points.
    assert checksum(STORED) == 948922229


@pytest.mark.parametrize(
    ("content", "complaint"),
    [({"format_version": 2}, "newer algoperf"), ({"format_version": 1, "bytes": 3}, "damaged")],
)
def test_a_file_of_sizes_that_cannot_be_read_is_refused(tmp_path, content, complaint):
    (tmp_path / seek_sizes.FILE).write_text(json.dumps(content))
    with pytest.raises(UsageError, match=complaint):
        seek_sizes.read(tmp_path)
