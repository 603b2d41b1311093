"""Raw ImageNet that is damaged, incomplete or ambiguous is refused, and work is not lost."""

import re
import shutil

import pytest

from algoperf.data.layouts.classes import imagenet_synsets
from algoperf.data.prepare import common, imagenet_folders
from algoperf.errors import UsageError
from tests import support
from tests.data.layouts import writers
from tests.data.layouts.checks import labelled_images, stored
from tests.data.layouts.writers import put

SHARDS = {
    writers.parquet: "data/validation-00002-of-00003.parquet",
    writers.webdataset: "imagenet1k-validation-02.tar",
    writers.scattered_webdataset: "validation/000001.tar",
    writers.hugging_face_tars: "data/train_images_1.tar.gz",
    writers.cloud_tpu: "validation/validation-00002-of-00003",
    writers.array_record: "imagenet2012/5.1.0/imagenet2012-validation.array_record-00002-of-00003",
}


def relabelled(splits, change):
    return {
        split: [image._replace(label=change(image.label)) for image in images]
        for split, images in splits.items()
    }


@pytest.mark.parametrize("write", SHARDS)
def test_a_missing_shard_is_named_before_anything_is_written(write, prepare, raw, out, splits):
    write(raw, splits)
    (shard := raw / SHARDS[write]).unlink()
    message = prepare(expect=2).err
    assert ("lacks 1 of its" in message, shard.name.split(".")[0] in message) == (True, True)
    assert not out.exists()


@pytest.mark.parametrize("write", SHARDS)
def test_a_cut_shard_is_named_and_the_others_are_not_read_again(
    write, framework, prepare, raw, out, splits, original
):
    write(raw, splits)
    content = (shard := raw / SHARDS[write]).read_bytes()
    shard.write_bytes(content[:700])
    flags = (f"--framework={framework}", "--num_decompression_threads=1")
    assert f"{shard} cannot be converted" in prepare(*flags, expect=2).err
    with pytest.raises(UsageError):
        stored(out)
    finished = {path: path.stat().st_mtime_ns for path in out.rglob("images.json")}
    shard.write_bytes(content[:800])
    prepare(*flags, expect=2)
    assert finished
    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    shard.write_bytes(content)
    prepare(*flags)
    assert labelled_images(out) == labelled_images(original)


@pytest.mark.parametrize("write", [writers.parquet, writers.kaggle])
def test_an_interrupted_conversion_leaves_nothing_in_that_of_other_files(
    write, prepare, raw, out, splits, original, monkeypatch
):
    def write_then_stop(*arguments, usual=imagenet_folders._write_image):
        usual(*arguments)
        raise KeyboardInterrupt

    others = [image._replace(name=f"other{n}.JPEG") for n, image in enumerate(splits["train"])]
    write(raw, splits | {"train": others})
    with monkeypatch.context() as patch:
        patch.setattr(imagenet_folders, "_write_image", write_then_stop)
        prepare(expect=143)
    shutil.rmtree(raw)
    write(raw, splits)
    prepare()
    assert stored(out) == stored(original)


def test_two_sets_of_shards_are_not_mixed(prepare, raw, splits):
    writers.parquet(raw, splits)
    shutil.copy(
        raw / "data/train-00000-of-00003.parquet", raw / "data/train-00000-of-00001.parquet"
    )
    assert "two sets of shards" in prepare(expect=2).err


@pytest.mark.parametrize("name", ["same.JPEG", "../../../x.JPEG", ".hidden", "a\0b", "x" * 300])
def test_images_with_one_name_or_an_unsafe_one_are_all_kept(
    name, prepare, raw, out, splits, original
):
    writers.parquet(raw, splits, lambda image: name)
    assert "the name of another" in prepare().err
    assert labelled_images(out) == labelled_images(original)
    assert len(support.contents(out / "imagenet/pytorch")) == len(support.contents(out)) == 15


@pytest.mark.parametrize(
    ("write", "change", "complaint"),
    [
        (writers.parquet, lambda label: label - 1, "has no valid label: -1"),
        (writers.cloud_tpu, lambda label: label - 1, "labels count from 1"),
        (writers.caffe_lists, lambda label: label + 1, "seem to count from 1"),
        (writers.nameless_parquet, [1, 5, 1000].__getitem__, "seem to count from 1"),
        (writers.nameless_parquet, [0, 5, 4000].__getitem__, "has the label 4000"),
    ],
)
def test_numbers_that_cannot_be_imagenets_are_refused(
    write, change, complaint, prepare, raw, splits
):
    write(raw, relabelled(splits, change))
    assert complaint in prepare(expect=2).err


@pytest.mark.parametrize("change", [lambda label: label + 1, lambda label: 2 - label])
def test_synsets_in_the_data_overrule_numbers_in_another_order(
    change, prepare, raw, out, splits, original
):
    writers.webdataset(raw, relabelled(splits, change))
    assert "gets the label of the synset" in prepare().err
    assert stored(out) == stored(original)


def test_a_sample_without_its_label_is_refused(prepare, raw, splits):
    writers.scattered_webdataset(raw, splits)
    writers.write_tar(raw / "train/000003.tar", [("a.jpg", splits["train"][0].content)])
    assert "'a' does not have both an image and a .cls" in prepare(expect=2).err


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda rows: rows[:-1], "has no label"),
        (lambda rows: [*rows, "train,gone.JPEG,n01440764"], "line 17: .* has no image 'gone'"),
        (lambda rows: [*rows, rows[1][:-1] + "x"], "line 17: .* already has another label"),
        (lambda rows: [rows[0], rows[1][:-9] + "../up", *rows[2:]], "cannot be a folder's name"),
        (lambda rows: [rows[0], rows[1][:-9] + "3", *rows[2:]], "Use one kind of label"),
        (lambda rows: [*rows, ",photos/odd.png,n01440764"], "nothing says which split"),
        (lambda rows: [*rows, "train,test_tube/1.jpg,n04423845"], "has no image 'test_tube/1'"),
        (lambda rows: [rows[0], "dev" + rows[1][5:], *rows[2:]], "line 2: the split 'dev' is not"),
    ],
)
def test_a_tree_whose_labels_do_not_fit_it_is_refused(edit, complaint, prepare, raw, out, splits):
    writers.tree(raw, splits)
    put(raw / "photos/odd.png", b"")
    put(raw / "index.csv", "\n".join(edit((raw / "index.csv").read_text().splitlines())))
    assert re.search(complaint, prepare(expect=2).err)
    assert not out.exists()


def test_a_test_tube_without_a_line_is_not_taken_for_a_test_image(prepare, raw, splits):
    writers.tree(raw, splits)
    put(raw / "photos/box 0/test tube.jpg", splits["train"][0].content)
    assert "test tube.jpg has no label" in prepare(expect=2).err


@pytest.mark.parametrize(("saved", "typed"), [("e\u0301", "\xe9"), ("\xe9", "e\u0301")])
def test_an_accent_matches_however_it_is_composed(
    saved, typed, prepare, raw, out, splits, original
):
    writers.tree(raw, splits)
    (raw / "photos").rename(raw / saved)
    put(raw / "index.csv", (raw / "index.csv").read_text().replace("photos", typed))
    prepare()
    assert stored(out) == stored(original)


def test_a_file_of_labels_overrules_folders_that_are_no_classes(
    prepare, raw, out, splits, original, tmp_path
):
    lines = []
    for folder, images in zip(("train", "val"), splits.values(), strict=True):
        for number, image in enumerate(images):
            path = put(raw / folder / f"00{number % 2}" / image.name, image.content)
            lines.append(f"{path} {image.synset}\n")
    labels = put(tmp_path / "list", "".join(lines))
    prepare(f"--imagenet_labels={labels}")
    labels.rename(raw / "list.txt")
    prepare(f"--data_dir={tmp_path / 'found'}")
    assert stored(out) == stored(tmp_path / "found") == stored(original)


@pytest.mark.parametrize(
    ("header", "line", "encoding"),
    [
        ("", "{name} {label}\r\n", "utf-8-sig"),
        ("", "val/{stem}\t{true_label}\n", "utf-16"),
        ("My labels;;\nNr;Class;File name\n", '7;"{synset}";val\\{name}\n;;\n', "cp1252"),
        ("Bild, Klasse\n", "{name}, {label}.0\n", "utf-8"),
        ("# Made by a script\n", "{synset} ./{name}\n", "utf-8"),
    ],
)
def test_labels_are_read_however_they_were_saved(header, line, encoding, raw, splits, original):
    writers.validation_subfolder(raw, splits)
    (raw / "validation_labels.txt").unlink()
    lines = (
        line.format(
            **i._asdict(), stem=writers.stem(i), true_label=imagenet_synsets().index(i.synset)
        )
        for i in splits["validation"]
    )
    put(raw / "answers.csv", (header + "".join(lines)).encode(encoding))
    assert stored(raw) == stored(original)


@pytest.mark.parametrize(
    ("label_of", "keeps_list", "complaint"),
    [
        (lambda image: image.label + 1, False, "labels from 1 to 3, which do not say"),
        (lambda image: "n01440764", False, "'n01440764', which is no class"),
        (lambda image: image.label or "", False, "labels for 4 of the 6 validation images"),
        (lambda image: 2 - image.label, True, "give different labels"),
    ],
)
def test_doubtful_validation_labels_are_refused(label_of, keeps_list, complaint, raw, splits):
    writers.validation_subfolder(raw, splits)
    if not keeps_list:
        (raw / "validation_labels.txt").unlink()
    rows = (f"{image.name},{label_of(image)}\n" for image in splits["validation"])
    put(raw / "val.csv", "image,label\n" + "".join(rows))
    with pytest.raises(UsageError, match=complaint):
        stored(raw)


def test_the_devkits_numbers_are_refused_for_some_of_the_images_too(prepare, raw, splits):
    writers.validation_subfolder(raw, splits)
    (raw / "validation_labels.txt").unlink()
    # Each of these images gets the number 1, which is the label of a class too.
    devkit = put(raw / "ILSVRC2012_validation_ground_truth.txt", "1\n" * 49_999 + "1000\n")
    with pytest.raises(UsageError, match="published labels downloaded"):
        stored(raw)
    assert "from 1 to 1000" in prepare(f"--imagenet_val_labels={devkit}", expect=2).err


def test_numbers_that_differ_between_the_splits_are_warned_of(prepare, raw, splits):
    reversed_labels = relabelled(splits, lambda label: 2 - label)
    writers.parquet(raw, splits | {"validation": reversed_labels["validation"]})
    assert "are kept, but are not ImageNet's own" in prepare().err


def test_loose_train_images_are_mentioned(prepare, raw, splits):
    writers.validation_subfolder(raw, splits)
    put(raw / "train/stray.JPEG", splits["train"][0].content)
    assert "such as stray.JPEG, are in no class folder" in prepare().err


def test_a_link_to_a_deleted_shard_is_a_missing_shard(prepare, raw, splits):
    writers.parquet(raw, splits)
    (shard := raw / SHARDS[writers.parquet]).unlink()
    shard.symlink_to("../blobs/deleted")
    assert f"lacks 1 of its validation shards: {shard.name}" in prepare(expect=2).err


def test_labels_without_names_are_not_guessed_for_renamed_images(prepare, raw, splits):
    renamed = [i._replace(name=f"{3 * n}.JPEG") for n, i in enumerate(splits["validation"])]
    writers.validation_subfolder(raw, splits | {"validation": renamed})
    assert "is in doubt" in prepare(expect=2).err
    (raw / "validation_labels.txt").unlink()
    assert "published" not in prepare(expect=2).err.replace(str(raw), "")


def test_numbers_with_gaps_are_kept_whatever_the_names_say(prepare, raw, out, splits):
    writers.parquet(raw, relabelled(splits, [0, 7, 500].__getitem__))
    assert "are kept, but are not ImageNet's own" in prepare().err
    assert {label for label, _ in stored(out)["validation"]} == {0, 7, 500}


def test_a_link_that_leads_in_a_circle_is_refused(prepare, raw, splits):
    writers.tree(raw, splits)
    (raw / "photos/again").symlink_to(raw)
    assert "leads in a circle" in prepare(expect=2).err


def test_imagenet_v2_is_an_error_only_if_it_was_asked_for(prepare, raw, out, splits, original):
    writers.parquet(raw, splits)
    assert "is needed" in prepare("--imagenet_v2", expect=2).err
    put(raw / "imagenetv2-matched-frequency.tar.gz", "<html>Not found</html>")
    assert "without ImageNet-v2" in prepare().err
    assert stored(out) == stored(original)

    image = splits["train"][0]
    writers.write_tar(raw / "imagenetv2-matched-frequency.tar.gz", [("v2/1/a.jpeg", image.content)])
    assert "your raw files are not read" in prepare().err
    assert stored(out)["test"] == [(1, image.content)]


def test_a_second_command_is_kept_out(prepare, raw, out, splits, original, capsys, tmp_path):
    writers.parquet(raw, splits)
    with common.locked(out / "imagenet"):
        assert "Another command is preparing" in prepare(expect=2).err
        flags = ["--data_dir", original, "--output_dir", out / "imagenet"]
        assert "Another command" in support.command(capsys, "data", "pack", *flags, expect=2).err
        assert list(support.contents(out)) == ["imagenet/.lock"]
    prepare()
    assert stored(out) == stored(original)
