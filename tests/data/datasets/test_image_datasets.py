"""Data sets as people have them on disk."""

import gzip
import pickle
import shutil
import tarfile

import numpy as np
import pytest

from algoperf.errors import UsageError
from tests import support
from tests.support import V2, key, make_workload, opened, photo


def examples(dataset, split):
    return support.examples(dataset.sources[split])


def labels(dataset, split):
    return examples(dataset, split)["targets"].tolist()


@pytest.fixture
def folder(tmp_path):
    return support.write_imagenet(tmp_path / "imagenet")


def test_a_small_imagenet_is_used_whole_and_marked_unofficial(imagenet):
    dataset = opened("imagenet_resnet", imagenet)
    task = dataset.task
    assert (task.num_train_examples, task.num_validation_examples) == (21, 21)
    assert (task.num_eval_train_examples, task.num_test_examples) == (21, 6)
    assert "the train split has 21 examples, not 1,281,167" in dataset.unofficial


def test_a_missing_test_set_is_left_out_and_marked(tmp_path):
    dataset = opened("imagenet_vit", support.write_imagenet(tmp_path, test=False))
    assert dataset.task.num_test_examples is None
    assert "there is no test set" in dataset.unofficial


def test_labels_are_ranks_among_the_train_classes(folder):
    shutil.rmtree(folder / "val/n01440764")
    (folder / "train/n00000001").mkdir()
    assert labels(opened("imagenet_resnet", folder), "validation") == [2] * 7 + [3] * 7


def test_a_class_that_training_lacks_is_refused(folder):
    (folder / "val/n01440764").rename(folder / "val/n09999999")
    with pytest.raises(UsageError, match="train split lacks, such as n09999999"):
        opened("imagenet_resnet", folder)


def test_litter_changes_neither_labels_nor_counts(folder, imagenet):
    for litter in [
        *(".DS_Store", "README.txt", "n01440764.tar", "logs/run.txt", "n01440764/Thumbs.db"),
        *("n01440764/._0.JPEG", ".ipynb_checkpoints/0.JPEG", "__MACOSX/0.JPEG"),
    ]:
        support.write(folder / "train" / litter, "litter")
        support.write(folder / "val" / litter, "litter")
    for split in ("train", "validation"):
        littered, clean = (
            examples(opened("imagenet_resnet", f), split) for f in (folder, imagenet)
        )
        np.testing.assert_equal(littered, clean)


def test_a_flat_validation_folder_is_refused_with_advice_that_mends_it(folder):
    images = sorted((folder / "val").glob("*/*"), key=lambda path: path.name)
    for number, image in enumerate(images):
        image.rename(folder / "val" / f"ILSVRC2012_val_{number:08}.JPEG")
    with pytest.raises(UsageError, match=r"flat folder.* validation_labels\.txt"):
        opened("imagenet_resnet", folder)
    synsets = "".join(f"{image.parent.name}\n" for image in images)
    support.write(folder / "val/validation_labels.txt", synsets)
    assert labels(opened("imagenet_resnet", folder), "validation") == [0] * 7 + [1] * 7 + [2] * 7


def test_imagenet_v2_folders_are_read_as_numbers_from_their_own_directory(tmp_path):
    for path in [*(f"d/{split}/c{n:02}" for split in ("train", "val") for n in range(12)),
                 f"v2/{V2}/2", f"v2/{V2}/10"]:  # fmt: skip
        (tmp_path / path).mkdir(parents=True)
        photo(0).save(tmp_path / path / "a.jpeg")
    for test_dir in (tmp_path / "v2", tmp_path / "v2" / V2):
        (tmp_path / "v2" / V2 / "0").mkdir(exist_ok=True)
        assert sorted(labels(opened("imagenet_vit", tmp_path / "d", test_dir), "test")) == [2, 10]


@pytest.mark.parametrize("names", [("0", "10", "2"), ("ant", "bee", "cat")])
def test_imagenet_v2_is_matched_to_numbered_classes_and_doubted_beside_other_names(folder, names):
    for split in ("train", "val"):
        for path, name in zip(sorted((folder / split).iterdir()), names, strict=True):
            path.rename(path.with_name(name))
    shutil.rmtree(folder / V2 / "1")
    (folder / "empty").mkdir()
    dataset = opened("imagenet_resnet", folder / ".", folder / "empty")
    assert labels(dataset, "test") == [0, 0, 2, 2]
    assert any("not named by synset" in r for r in dataset.unofficial) == (names[0] == "ant")
    if names[0] == "0":
        (folder / V2 / "0").rename(folder / V2 / "10")
        assert labels(opened("imagenet_resnet", folder), "test") == [1, 1, 2, 2]


def test_fewer_examples_by_override_keep_the_mix_of_classes(imagenet):
    dataset = opened("imagenet_resnet", imagenet, num_validation_examples=6)
    assert labels(dataset, "validation") == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(("subfolder", "compress"), [(".", True), ("MNIST/raw", False)])
def test_mnist_holds_out_its_last_sixth_and_keeps_its_odd_scale(tmp_path, subfolder, compress):
    images, targets = support.write_idx(tmp_path / subfolder, "train", 60, compress)
    _, test_targets = support.write_idx(tmp_path / subfolder, "t10k", 7, compress)
    dataset = opened("mnist", tmp_path)
    assert labels(dataset, "train") == targets[:50].tolist()
    assert labels(dataset, "test") == test_targets.tolist()
    assert any("not those of MNIST" in reason for reason in dataset.unofficial)

    queue = make_workload("mnist", "pytorch")._build_input_queue(key(0), "validation", tmp_path, 10)
    np.testing.assert_allclose(
        next(queue)["inputs"][:, 0], (images[50:] - 0.1307) / 0.3081, rtol=1e-6
    )


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: b"<html>Not found</html>",
        lambda data: gzip.compress(b"\0\0\x08\x03" + b"\xff" * 12),
    ],
)
def test_a_damaged_idx_file_is_named(tmp_path, damage):
    support.write_idx(tmp_path, "train", 60)
    path = tmp_path / "train-images-idx3-ubyte.gz"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UsageError, match=r"train-images-idx3-ubyte\.gz cannot be read"):
        opened("mnist", tmp_path)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("protocol", [None, 2, 4, 5])
def test_every_form_of_cifar_gives_the_same_images(tmp_path, protocol, packed):
    place = tmp_path / "cifar-10-batches-bin"
    records = support.write_binary_cifar(place)
    if protocol:
        place = place.rename(tmp_path / "cifar-10-batches-py")
        for path in list(place.iterdir()):
            rows = np.fromfile(path, np.uint8).reshape(-1, 3073)
            batch = {b"data": rows[:, 1:].copy(), b"labels": rows[:, 0].tolist()}
            path.rename(path.with_suffix("")).write_bytes(pickle.dumps(batch, protocol))
    if packed:
        with tarfile.open(tmp_path / "cifar-10-python.tar.gz", "w:gz") as archive:
            archive.add(place, place.name)
        shutil.rmtree(place)
    dataset = opened("cifar", tmp_path)
    validation = examples(dataset, "validation")
    assert validation["targets"].tolist() == records[36:, 0].tolist()
    np.testing.assert_equal(
        validation["inputs"].transpose(0, 3, 1, 2).reshape(4, -1), records[36:, 1:]
    )
    assert (dataset.task.num_train_examples, dataset.task.num_test_examples) == (36, 8)


def test_cifar_as_python_2_pickled_it_is_read(tmp_path):
    pixels = bytes(range(256)) * 24
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x02M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T\x00\x18\x00\x00"
        + pixels
        + b"tb"
    )
    (tmp_path / "data_batch_1").write_bytes(
        b"\x80\x02}(U\x04data" + array + b"U\x06labels](K\x06K\x09eu."
    )
    validation = examples(opened("cifar", tmp_path), "validation")
    assert validation["targets"].tolist() == [9]
    assert validation["inputs"].transpose(0, 3, 1, 2).tobytes() == pixels[3072:]


def test_a_cifar_pickle_cannot_run_code(tmp_path):
    (tmp_path / "data_batch_1").write_bytes(f"cos\nmkdir\n(V{tmp_path}/ran\ntR.".encode())
    with pytest.raises(UsageError, match=r"asks to run os\.mkdir"):
        opened("cifar", tmp_path)
    assert not (tmp_path / "ran").exists()


def test_digits_is_scikit_learns_set_dealt_into_disjoint_splits(tmp_path):
    from sklearn.datasets import load_digits

    dataset = opened("digits", tmp_path / "no data needed")
    splits = [examples(dataset, split) for split in ("train", "validation", "test")]
    rows = [(*x.ravel(), y) for s in splits for x, y in zip(s["inputs"], s["targets"], strict=True)]
    assert sorted(rows) == sorted(map(tuple, np.column_stack(load_digits(return_X_y=True))))
    assert dataset.unofficial == []


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist", "cifar", "imagenet_vit"])
def test_missing_data_is_refused_and_never_downloaded(tmp_path, name):
    with pytest.raises(UsageError, match=r"docs/data\.md"):
        opened(name, tmp_path)
    assert not list(tmp_path.iterdir())
