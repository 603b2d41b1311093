"""Defines the image tasks that fit in memory: MNIST, Fashion-MNIST, digits and CIFAR-10."""

import functools
import gzip
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from algoperf.data.datasets import cifar
from algoperf.data.formats import idx, tfds
from algoperf.data.images.transforms import shift_and_flip
from algoperf.data.options import DataOptions
from algoperf.data.pipeline import rng
from algoperf.data.source import Arrays, ArraySource, Augment, Splits
from algoperf.errors import UsageError
from algoperf.storage.paths import Location, require_folder
from algoperf.workloads.common.classification.task import ImageTask
from algoperf.workloads.task import DEFAULT_DATA_DIR


def _rows(examples: Arrays, rows: slice | np.ndarray) -> Arrays:
    return {name: array[rows] for name, array in examples.items()}


def _hold_out(
    train: Arrays, one_in: int, augment: Augment | None = None
) -> tuple[ArraySource, ArraySource]:
    """Splits a published training set into (train, validation).

    The validation split is the last 1 / `one_in` of the examples.
    """
    if (count := len(train["targets"])) < 2:
        raise UsageError("The train set needs at least 2 examples. Check --data_dir.")
    cut = count - max(1, count // one_in)
    head, tail = _rows(train, slice(cut)), _rows(train, slice(cut, None))
    return ArraySource(head, augment), ArraySource(tail)


def _from_records(
    root: Location, name: str, shape: tuple[int, int, int]
) -> tuple[Arrays, Arrays | None] | None:
    """Reads (train, test) from tensorflow-datasets' files, or returns None if there are none.

    It also looks one folder below `root`, which is where the reference's set-up puts them.
    """
    folders = (root, root / {"mnist": "MNIST"}.get(name, name))
    if (dataset := next(filter(None, (tfds.find(f, name) for f in folders)), None)) is None:
        return None
    test = dataset.decoded("test", shape) if "test" in dataset.splits else None
    return dataset.decoded("train", shape), test


@dataclass(frozen=True, kw_only=True)
class MnistTask(ImageTask):
    """Reads MNIST, and holds out the last sixth of its training set for validation."""

    image_shape = (28, 28, 1)
    title: ClassVar[str] = "MNIST"
    tfds_name: ClassVar[str] = "mnist"
    subfolders: ClassVar[tuple[str, ...]] = ("MNIST/raw", "MNIST", "mnist", ".")
    system_folder: ClassVar[Path | None] = None
    advice: ClassVar[str] = "Run `algoperf data prepare --mnist`"
    # MNIST and Fashion-MNIST have the same file names, so they are told apart by the number of
    # training examples with the label 0.
    first_class_count: ClassVar[int] = 5923

    num_classes: int = 10
    num_train_examples: int = 50_000
    num_validation_examples: int = 10_000
    num_test_examples: int | None = 10_000
    eval_batch_size: int = 10_000
    # These suit pixels in 0..1, yet the benchmark applies them to 0..255. Its target assumes that.
    train_mean: float | tuple[float, ...] = 0.1307
    train_stddev: float | tuple[float, ...] = 0.3081

    def open_splits(self, data: DataOptions) -> Splits:
        folder = data.data_dir
        if (records := _from_records(folder, self.tfds_name, self.image_shape)) is not None:
            train_set, test_set = records
        else:
            folder = self._find_folder(folder)
            has_test = idx.has_examples(folder, "t10k")
            test_set = idx.read_examples(folder, "t10k") if has_test else None
            train_set = idx.read_examples(folder, "train")
        published = self.check_examples(train_set, folder)
        train, validation = _hold_out(published, one_in=6)
        test = ArraySource(self.check_examples(test_set, folder)) if test_set else None
        is_genuine = np.count_nonzero(published["targets"] == 0) == self.first_class_count
        remarks = () if is_genuine else (f"the labels in {folder} are not those of {self.title}",)
        return Splits(train=train, validation=validation, test=test, unofficial=remarks)

    def _find_folder(self, data_dir: Location) -> Location:
        """Returns the folder that holds the IDX files, or raises UsageError with advice."""
        candidates = [data_dir / name for name in self.subfolders]
        if self.system_folder and data_dir == Path(os.path.expanduser(DEFAULT_DATA_DIR)):
            candidates.insert(-1, self.system_folder)
        if folder := idx.find_folder(candidates):
            return folder
        advice = f"{self.advice} (see docs/data.md), or pass --fake_data."
        require_folder(data_dir, "--data_dir", f"It must hold {self.title}. {advice}")
        raise UsageError(f"--data_dir {data_dir} holds no {self.title}. {advice}")


@dataclass(frozen=True, kw_only=True)
class FashionMnistTask(MnistTask):
    """Reads Fashion-MNIST, which has the format and the sizes of MNIST."""

    pixel_unit = 255
    title = "Fashion-MNIST"
    tfds_name = "fashion_mnist"
    subfolders = ("FashionMNIST/raw", "FashionMNIST", "fashion_mnist", "fashion-mnist", ".")
    system_folder = Path("/usr/share/datasets/fashion-mnist")
    advice = (
        "Run `algoperf data prepare --fashion_mnist`, or install Debian's dataset-fashion-mnist"
    )
    first_class_count = 6000

    train_mean: float | tuple[float, ...] = 0.2860
    train_stddev: float | tuple[float, ...] = 0.3530


@dataclass(frozen=True, kw_only=True)
class DigitsTask(ImageTask):
    """Reads the UCI handwritten digits (Alpaydin and Kaynak, 1998) that come with scikit-learn."""

    image_shape = (8, 8, 1)

    num_classes: int = 10
    num_train_examples: int = 1197
    num_validation_examples: int = 300
    num_test_examples: int | None = 300
    eval_batch_size: int = 300
    train_mean: float | tuple[float, ...] = 4.88  # Pixels run from 0 to 16.
    train_stddev: float | tuple[float, ...] = 6.02

    def open_splits(self, data: DataOptions) -> Splits:
        digits = self.check_examples(_read_digits(), "scikit-learn's digits")
        # The file is sorted by writer, so it is shuffled, always in the same way, before the split.
        order = rng.permutation(rng.derive_seed("digits"), len(digits["targets"]))
        test, validation, train = (
            ArraySource(_rows(digits, rows)) for rows in np.split(order, [300, 600])
        )
        return Splits(train=train, validation=validation, test=test)


def _read_digits() -> Arrays:
    # The file is read directly, because importing scikit-learn takes longer than a whole trial.
    package = importlib.util.find_spec("sklearn")
    if package is None or package.origin is None:
        raise UsageError("The digits data comes with scikit-learn: `pip install scikit-learn`.")
    with gzip.open(Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz") as file:
        table = np.loadtxt(file, delimiter=",").astype(np.uint8)
    return {"inputs": table[:, :-1].reshape(-1, 8, 8, 1), "targets": table[:, -1].astype(np.int32)}


@dataclass(frozen=True, kw_only=True)
class CifarTask(ImageTask):
    """Reads CIFAR-10, and holds out the last tenth of its training set for validation."""

    image_shape = (32, 32, 3)
    pixel_unit = 255

    num_classes: int = 10
    num_train_examples: int = 45_000
    num_validation_examples: int = 5_000
    num_test_examples: int | None = 10_000
    eval_batch_size: int = 1024
    train_mean: float | tuple[float, ...] = (0.49139968, 0.48215827, 0.44653124)
    train_stddev: float | tuple[float, ...] = (0.24703233, 0.24348505, 0.26158768)
    crop_size: int = 32
    padding_size: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crop_size != 32 or not 0 <= self.padding_size <= 32:
            raise ValueError(
                f"crop_size is {self.crop_size} and padding_size is {self.padding_size}, but "
                "crop_size must be 32, and padding_size from 0 to 32"
            )

    def open_splits(self, data: DataOptions) -> Splits:
        data_dir = data.data_dir
        require_folder(data_dir, "--data_dir", "It must hold CIFAR-10; see docs/data.md.")
        records = _from_records(data_dir, "cifar10", self.image_shape)
        published, test = records or cifar.read_cifar(data_dir)
        augment = functools.partial(shift_and_flip, padding=self.padding_size)
        train, validation = _hold_out(self.check_examples(published, data_dir), 10, augment)
        test_source = None if test is None else ArraySource(self.check_examples(test, data_dir))
        return Splits(train=train, validation=validation, test=test_source)
