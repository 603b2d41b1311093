"""Each layout of ImageNet gives the labels and the images of the class folders."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from algoperf.data.layouts.classes import imagenet_synsets
from algoperf.errors import UsageError
from tests import support
from tests.data.layouts import writers
from tests.data.layouts.checks import labelled_images, stored
from tests.data.layouts.writers import put
from tests.storage import servers
from tests.support import command, contents, opened


def refusal(place):
    with pytest.raises(UsageError) as error:
        stored(place)
    return str(error.value)


def paste(message, capsys, *more):
    """Runs the command in a refusal, with its words as a real shell would split them."""
    (line,) = (line for line in message.splitlines() if line.startswith("  algoperf data prepare"))
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {line}"], text=True).splitlines()
    return command(capsys, *words[1:], "--skip_download", *more)


@pytest.mark.parametrize("write", writers.IN_PLACE)
def test_image_files_are_read_where_they_lie(write, raw, out, splits, original, capsys):
    write(raw, splits)
    assert stored(raw) == stored(original)
    assert "found no problem" in command(capsys, "data", "verify", "--data_dir", raw).out
    command(capsys, "data", "pack", "--data_dir", raw, "--output_dir", out)
    assert labelled_images(out) == labelled_images(original)


@pytest.mark.parametrize("write", writers.CONVERTED)
def test_a_refusal_names_the_layout_and_its_command_mends_it(write, raw, splits, original, capsys):
    write(raw, splits)
    message = refusal(raw)
    assert writers.CONVERTED[write] in message
    paste(message, capsys)
    assert labelled_images(raw) == labelled_images(original)


@pytest.mark.parametrize("write", writers.ALL)
def test_converting_keeps_labels_and_bytes_and_only_reads_the_raw_files(
    write, framework, prepare, raw, out, splits, original
):
    write(raw, splits)
    before = {path: path.stat().st_ctime_ns for path in raw.rglob("*")}
    printed = prepare(f"--framework={framework}", "--json")
    assert json.loads(printed.out) == {"imagenet": str(out / "imagenet" / framework)}
    assert "without ImageNet-v2" in printed.err
    assert labelled_images(out, num_classes=3) == labelled_images(original)
    assert {path: path.stat().st_ctime_ns for path in raw.rglob("*")} == before
    assert [path.name for path in out.rglob(".*")] == [".packing"] * (framework == "jax")


@pytest.mark.parametrize("write", [writers.parquet, writers.webdataset, writers.tree])
def test_images_that_keep_their_names_keep_their_order(write, prepare, raw, out, splits, original):
    write(raw, splits)
    prepare()
    assert stored(out) == stored(original)


@pytest.mark.parametrize("level", ["ILSVRC", "ILSVRC/Data", "ILSVRC/Data/CLS-LOC"])
def test_kaggles_labels_are_found_from_any_level(
    level, prepare, raw, out, splits, original, monkeypatch
):
    writers.kaggle(raw, splits)
    monkeypatch.chdir(raw / level)
    prepare("--raw_dir=.")
    assert stored(".") == stored(out) == stored(original)


def test_kaggles_labels_are_found_through_links(raw, out, splits, original):
    writers.kaggle(raw, splits)
    out.mkdir()
    for name in ("train", "val"):
        (out / name).symlink_to(raw / "ILSVRC/Data/CLS-LOC" / name)
    assert stored(out) == stored(original)


@pytest.mark.parametrize(
    ("write", "place", "level"),
    [
        (writers.parquet, ".", "data"),
        (writers.parquet, f"datasets--ILSVRC--imagenet-1k/snapshots/{'a1' * 20}", "."),
        (writers.cloud_tpu, "tf_records", "."),
        (writers.cloud_tpu, "imagenet/pytorch", "."),
        (writers.array_record, ".", "imagenet2012/5.1.0"),
        (writers.array_record, "imagenet/jax", "."),
    ],
)
def test_shards_are_found_from_any_level(write, place, level, raw, splits, original, capsys):
    write(raw / place, splits)
    paste(refusal(raw / level), capsys)
    assert labelled_images(raw / level) == labelled_images(original)


@pytest.mark.slow
@pytest.mark.parametrize(
    "write", [writers.nameless_parquet, writers.cloud_tpu, writers.caffe_lists]
)
def test_a_subset_keeps_its_labels_and_so_matches_imagenet_v2(
    write, framework, prepare, raw, out, tmp_path
):
    synsets = imagenet_synsets()
    subset = writers.class_folders(tmp_path / "subset", [synsets[n] for n in (1, 7, 90)], synsets)
    write(raw, writers.samples(subset))
    for folder, label in ((f, label) for f in (subset, raw) for label in (7, 999)):
        support.photo(label).save(put(folder / support.V2 / f"{label}/a.jpeg", b""))
    prepare(f"--framework={framework}")
    for path, content in contents(out).items():  # Like a bucket, this copy has no empty folders.
        put(tmp_path / "copy" / path, content)
    assert labelled_images(tmp_path / "copy") == labelled_images(subset)
    assert [label for label, _ in stored(tmp_path / "copy")["test"]] in ([7, 999], [999, 7])


def test_records_of_a_renumbered_subset_doubt_imagenet_v2(prepare, raw, out, splits):
    writers.kaggle(raw, splits)
    support.photo(0).save(put(raw / support.V2 / "2/a.jpeg", b""))
    prepare("--framework=jax")
    assert any("renumbered subset" in r for r in opened("imagenet_resnet", out).unofficial)


def test_imagenet_v2_in_array_records_is_converted_too(raw, splits, capsys):
    writers.array_record(raw, splits)
    writers.array_record(raw, {"test": splits["train"]}, "imagenet_v2/matched-frequency/3.0.0")
    paste(refusal(raw), capsys)
    assert labelled_images(raw)["test"] == sorted((i.label, i.content) for i in splits["train"])


def test_a_refusal_describes_an_unknown_layout(prepare, raw):
    for number in range(12):
        put(raw / f"lmdb/part{number}.mdb", b"")
    put(raw / "README", b"")
    for message in (refusal(raw), prepare(expect=2).err):
        assert f"{raw}: README; lmdb/\n  {raw}/lmdb: 12 files such as part0.mdb" in message


def test_an_unlabelled_validation_subfolder_is_not_called_a_class(
    prepare, raw, out, splits, original, capsys, tmp_path
):
    writers.validation_subfolder(raw, splits)
    labels = (raw / "validation_labels.txt").rename(tmp_path / "elsewhere")
    put(raw / "synsets.txt", labels.read_text())  # Nothing says that this labels the images.
    message = refusal(raw)
    assert ("LOC_val_solution.csv" in message, "add these classes" in message) == (True, False)
    assert "--imagenet_val_labels" in prepare(expect=2).err
    paste(message, capsys, f"--imagenet_val_labels={labels}")
    assert stored(raw) == stored(original)


@pytest.mark.slow
def test_the_published_list_labels_some_of_the_published_images(raw, splits, original):
    writers.validation_subfolder(raw, splits)
    synsets = {int(writers.stem(image)[-8:]): image.synset for image in splits["validation"]}
    lines = (f"{synsets.get(number, splits['train'][0].synset)}\n" for number in range(1, 50_001))
    (raw / "validation_labels.txt").unlink()
    put(raw / "meta/validation_labels.txt", "".join(lines))
    assert stored(raw) == stored(original)


def test_a_half_sorted_validation_split_is_mentioned_and_prepare_finishes_it(
    prepare, raw, out, splits, original, capsys
):
    writers.kaggle(raw, splits)
    val = raw / "ILSVRC/Data/CLS-LOC/val"
    for image in splits["validation"][:4]:
        (val / image.name).rename(put(val / image.synset / image.name, b""))
    assert f"2 loose images in {val}" in command(capsys, "data", "verify", "--data_dir", raw).out
    assert len(stored(raw)["validation"]) == 4
    prepare()
    assert stored(out) == stored(original)


def test_classes_may_be_named_like_folders_that_only_hold_images(tmp_path):
    for path in ("train/set1/1.png", "train/set2/2.png", "val/set2/3.png"):
        put(tmp_path / path, path)
    assert stored(tmp_path)["validation"] == [(1, b"val/set2/3.png")]


def test_class_folders_keep_the_checksum_of_earlier_releases(tmp_path):
    for path in ("train/b/1.png", "train/a/2.png", "val/b/3.png", "val/loose.png"):
        put(tmp_path / path, path)
    put(tmp_path / "val.txt", "loose.png a")
    assert opened("imagenet_resnet", tmp_path).identity() == {
        "train": "2 examples, checksum e9dfbb38",
        "validation": "1 examples, checksum c789b815",
    }


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["gs", pytest.param("s3", marks=pytest.mark.full)])
def test_buckets_are_read_in_place_converted_and_packed_into(
    scheme, prepare, raw, out, splits, original, capsys, monkeypatch, tmp_path
):
    for write in (writers.kaggle, writers.validation_subfolder, writers.cloud_tpu):
        write(raw / write.__name__, splits)
    with servers.store(scheme, tmp_path) as (port, client):
        for name in ("STORAGE_EMULATOR_HOST", "AWS_ENDPOINT_URL"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{port}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "test")
        client.pipe({f"data/{path}": content for path, content in contents(raw).items()})
        top = f"{scheme}://data"
        for place in ("kaggle", "kaggle/ILSVRC/Data/CLS-LOC", "validation_subfolder"):
            assert stored(f"{top}/{place}") == stored(original)
        prepare(f"--raw_dir={top}/kaggle")
        assert stored(out) == stored(original)
        paste(refusal(f"{top}/cloud_tpu"), capsys, f"--data_dir={out}", "--framework=jax")
        assert labelled_images(out / "imagenet/jax") == labelled_images(original)

        flags = ["data", "pack", f"--data_dir={top}/kaggle", f"--output_dir={top}/packed"]
        command(capsys, *flags, "--num_shards=3")
        folder = "data/packed/imagenet2012/5.1.0"
        kept, lost = (f"{folder}/imagenet2012-train.tfrecord-0000{n}-of-00003" for n in (0, 1))
        content = client.cat_file(kept)
        client.pipe_file(kept, b"This would be replaced if the shard were packed again.")
        for key in (lost, f"{folder}/dataset_info.json"):
            client.rm_file(key)
        command(capsys, *flags, "--num_shards=3")
        assert client.cat_file(kept).startswith(b"This would")
        client.pipe_file(kept, content)
        assert labelled_images(f"{top}/packed") == labelled_images(original)
        assert "other records" in command(capsys, *flags, "--num_shards=2", expect=2).err


@pytest.fixture(scope="module")
def real_folders(real_photos, tmp_path_factory):
    """Each of the 200 photographs is in both splits. Empty folders give them their true labels."""
    root = tmp_path_factory.mktemp("real")
    for number, path in enumerate(sorted(real_photos.glob("*/*.JPEG"), reverse=True), 1):
        shutil.copy(path, put(root / "train" / path.parent.name / path.name, b""))
        name = f"ILSVRC2012_val_{number:08}.JPEG"
        shutil.copy(path, put(root / "val" / path.parent.name / name, b""))
    for synset in (real_photos / "synsets.txt").read_text().split():
        (root / "train" / synset).mkdir(exist_ok=True)
    return root


def test_the_synsets_are_imagenets(real_photos):
    assert imagenet_synsets() == (real_photos / "synsets.txt").read_text().split()


@pytest.mark.full
@pytest.mark.parametrize("write", writers.ALL)
def test_real_photographs_give_the_same_eval_metrics(
    write, real_folders, run, prepare, raw, tmp_path
):
    folders, splits = real_folders, writers.samples(real_folders)
    if write in (*writers.IN_PLACE, writers.hugging_face_tars, writers.tree):
        # These store no numbers, so they equal class folders that have no empty ones.
        for path, content in contents(real_folders).items():
            put((folders := tmp_path / "folders") / path, content)
    write(raw, splits)
    places = [folders, *([raw] if write in writers.IN_PLACE else [])]
    for framework in ("pytorch", "jax"):
        places += json.loads(prepare(f"--framework={framework}", "--json").out).values()
    # The submission changes nothing, so the order of the images does not affect the model.
    flags = {"workload": "imagenet_resnet", "workload_config": "tiny", "max_global_steps": 1}
    flags["tuning_ruleset"] = "self"
    flags["submission_path"] = support.submission(tmp_path / "idle.py")
    metrics = []
    for number, place in enumerate(places):
        assert labelled_images(place) == labelled_images(folders)
        (row,) = run(data_dir=place, experiment_name=f"run{number}", **flags).rows()
        assert row["validation/num_examples"] == 200
        splits = ("train", "validation")
        metrics.append([row[f"{s}/{name}"] for s in splits for name in ("loss", "accuracy")])
    assert metrics[1:] == [pytest.approx(metrics[0], rel=1e-6)] * (len(places) - 1)


@pytest.mark.full
@pytest.mark.parametrize("library", ["datasets", "tensorflow", "tfds"])
def test_what_the_publishers_libraries_write_is_converted(
    library, framework, real_folders, prepare, raw, out
):
    python, extra = sys.executable, support.ROOT / ".venv-hf"
    if library != "datasets":
        python, extra = support.ROOT / ".venv-peers/bin/python", support.ROOT / ".venv-peers"
    support.need((extra / "installed").exists(), f"{extra.name}, which `make test-full` builds")
    env = os.environ | {"PYTHONPATH": str(extra), "HF_HUB_OFFLINE": "1", "HF_HOME": str(out)}
    script = Path(__file__).with_name("with_libraries.py")
    subprocess.run([python, script, library, real_folders, raw], check=True, env=env)
    assert "algoperf data prepare" in refusal(raw)
    prepare(f"--framework={framework}")
    assert labelled_images(out) == labelled_images(real_folders)
