"""What is done only once: listing the files, and decoding the eval crops."""

import contextlib
import json
import os
import shutil
import time

import numpy as np
import pytest

from algoperf.data.pipeline import eval_cache
from algoperf.errors import UsageError
from tests import support
from tests.support import examples, key, opened


@pytest.fixture
def folder(tmp_path):
    folder = support.write_imagenet(tmp_path / "data")
    time.sleep(0.03)  # A folder that has only just changed is always listed again.
    return folder


def test_a_second_start_lists_no_class_folder_but_one_that_changed(folder, monkeypatch):
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path.name) or listdir(path))

    def start():
        listed.clear()
        count = len(opened("imagenet_resnet", folder).whole["train"])
        return count, [name for name in listed if name.startswith("n0")]

    assert len(start()[1]) == 6
    assert start() == (21, [])
    (folder / "train/n01443537/2.JPEG").unlink()
    assert start() == (20, ["n01443537"])
    shutil.copytree(folder / "train/n01440764", folder / "train/n09")
    assert start()[0] == 27


@pytest.mark.parametrize("damage", ["", "[]", '{"format_version": 1, "classes": {"a": 1}}', None])
def test_an_index_that_is_damaged_or_cannot_be_written_does_no_harm(folder, tmp_path, damage):
    inputs = {"cache_dir": tmp_path / "cache"}
    if damage is None:
        support.write(tmp_path / "cache", "a file")
    before = examples(opened("imagenet_resnet", folder, inputs=inputs).whole["train"])
    for path in (tmp_path / "cache").glob("indexes/*"):
        path.write_text(damage)
    np.testing.assert_equal(
        examples(opened("imagenet_resnet", folder, inputs=inputs).whole["train"]), before
    )


@pytest.mark.parametrize("has_checksum", [True, False], ids=["ours", "an earlier release's"])
def test_an_index_that_has_lost_a_name_is_made_again(folder, tmp_path, has_checksum):
    inputs = {"cache_dir": tmp_path / "cache"}
    opened("imagenet_resnet", folder, inputs=inputs)
    intact = support.contents(tmp_path / "cache")
    for path in (tmp_path / "cache").glob("indexes/*"):
        text = path.read_text().replace('"3.JPEG", ', "", 1)
        fields = {name: value for name, value in json.loads(text).items() if name != "crc32"}
        path.write_text(text if has_checksum else json.dumps(fields))
    assert len(opened("imagenet_resnet", folder, inputs=inputs).whole["train"]) == 21
    assert support.contents(tmp_path / "cache") == intact


def test_damaged_eval_images_on_disk_are_decoded_again_once(folder):
    source = opened("imagenet_resnet", folder, inputs={"eval_cache_bytes": 0}).sources["test"]
    expected = examples(source)
    descriptor = source.plan(np.arange(len(source)), None).descriptor
    os.pwrite(descriptor, bytes([os.pread(descriptor, 1, 99)[0] ^ 1]), 99)
    np.testing.assert_equal(examples(source), expected)
    shutil.rmtree(folder)
    np.testing.assert_equal(examples(source), expected)


@pytest.mark.parametrize("memory", [1 << 30, 30_000, 0], ids=["in memory", "both", "on disk"])
def test_a_second_eval_decodes_nothing(folder, tmp_path, memory):
    inputs = {"eval_cache_bytes": memory, "cache_dir": tmp_path / "cache"}
    with contextlib.closing(
        support.make_workload("imagenet_resnet", "pytorch", workers=2, tiny=True)
    ) as workload:
        workload.use_dataset(opened("imagenet_resnet", folder, inputs=inputs))
        model = workload.init_model_fn(key(0))
        first = workload.eval_model(8, *model, key(0), "", None, 0)
        shutil.rmtree(folder)
        assert workload.eval_model(8, *model, key(0), "", None, 0) == first
    assert os.listdir(tmp_path / "cache") == ["indexes"]


def test_with_no_room_on_disk_the_rest_is_decoded_again(folder, monkeypatch):
    monkeypatch.setattr(eval_cache, "KEEP_FREE_BYTES", 1 << 60)
    sources = opened("imagenet_resnet", folder, inputs={"eval_cache_bytes": 30_000}).sources
    first = {split: examples(sources[split]) for split in ("test", "validation")}
    np.testing.assert_equal(examples(sources["validation"]), first["validation"])
    shutil.rmtree(folder)
    np.testing.assert_equal(examples(sources["test"]), first["test"])
    with pytest.raises(UsageError, match="No such file"):
        examples(sources["validation"])
