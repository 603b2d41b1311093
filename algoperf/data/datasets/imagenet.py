"""Opens the splits of ImageNet, or of any data set of its shape, from files or TFDS records."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from absl import logging

from algoperf.data.formats import tfds
from algoperf.data.images import encoded
from algoperf.data.images.source import ImageSource, choose_kernel
from algoperf.data.images.stores import ImageStore, ShardStore
from algoperf.data.images.transforms import ImageTransform
from algoperf.data.layouts import detect, folders
from algoperf.data.layouts.classes import SYNSET, imagenet_synsets
from algoperf.data.layouts.files import FileLayout
from algoperf.data.options import DataOptions
from algoperf.data.source import Splits
from algoperf.errors import UsageError
from algoperf.storage.paths import BucketPath, Location, names_in, require_folder

V2_RECORDS, V2_FOLDER = "imagenet_v2/matched-frequency", "imagenetv2-matched-frequency-format-val"
EXAMPLES = {"train": 1_281_167, "validation": 50_000}

_LABELS_SAMPLED = 64
_MAX_UNSHUFFLED_IN_BUCKET = 20_000


@dataclass(frozen=True, kw_only=True)
class Stores:
    """The store of each split, as they were found in --data_dir."""

    train: ImageStore
    validation: ImageStore
    test: ImageStore | None
    files: FileLayout | None  # It is None for TFDS records.
    remarks: list[str]  # The ways in which the data differs from the benchmark's.


def open_imagenet(options: DataOptions, transform: ImageTransform, num_classes: int) -> Splits:
    """Opens the splits as sources that decode their images and apply `transform`."""
    stores = find_stores(options, num_classes)
    if isinstance(stores.train, ShardStore) and not options.inputs.verifying:
        _check_shuffled(stores.train)
    c_kernel = choose_kernel(options.inputs.decoder)
    return Splits(
        train=ImageSource(stores.train, transform, num_classes, c_kernel),
        validation=ImageSource(stores.validation, transform, num_classes, c_kernel),
        test=ImageSource(stores.test, transform, num_classes, c_kernel) if stores.test else None,
        unofficial=tuple(stores.remarks),
        facts={
            "layout": stores.train.layout,
            "folder": str(stores.train.folder),
            "decoder": "kernel" if c_kernel else "pillow",
        },
    )


def find_stores(options: DataOptions, num_classes: int, *, records: bool = True) -> Stores:
    """Finds the splits in --data_dir. If it has both image files and records, the records are used.

    With `records=False`, only image files are considered for the train and validation splits.
    """
    require_folder(options.data_dir, "--data_dir", detect.EXPECTED)
    if options.test_dir is not None:
        require_folder(options.test_dir, "--imagenet_v2_data_dir")
    layout = detect.for_reading(options.data_dir, options.inputs, records=records)
    if isinstance(layout, FileLayout):
        return _stores_of_files(layout, options, num_classes)
    test, remarks = _find_test(_labels_of(layout, num_classes), options, options.data_dir)
    if test and not remarks and _is_renumbered(layout.class_names(), test):
        remarks = ["the classes are a renumbered subset, so ImageNet-v2's labels may not be theirs"]
    train, validation = (
        layout.shards(split, check=not options.inputs.verifying) for split in EXAMPLES
    )
    return Stores(train=train, validation=validation, test=test, files=None, remarks=remarks)


def _is_renumbered(classes: list[str], test: ImageStore) -> bool:
    """Tells whether records number some of ImageNet's classes otherwise than the test split may."""
    official = imagenet_synsets()
    is_subset = len(classes) < len(official) and classes != official[: len(classes)]
    return is_subset and classes != tfds.class_names_in(test.folder)


def _labels_of(records: tfds.TfdsDataset, num_classes: int) -> dict[str, int]:
    """Returns the label of each class, by the name that a folder of test images would have.

    If the classes are ImageNet's synsets, those names are numbers, as in ImageNet-v2.
    """
    names = records.class_names()
    if all(map(SYNSET.fullmatch, names)):
        names = list(map(str, range(num_classes)))
    return {name: label for label, name in enumerate(names)}


def _stores_of_files(layout: FileLayout, options: DataOptions, num_classes: int) -> Stores:
    """Opens splits of image files. A label is its class's rank among the train split's classes."""
    splits = {"train": layout.train, "validation": layout.validation}
    filled = {
        split: {name for name, entry in files.classes.items() if entry["files"]}
        for split, files in splits.items()
    }
    labels = {name: rank for rank, name in enumerate(layout.classes[:num_classes])}
    if not filled["train"] | filled["validation"] <= labels.keys():
        raise UsageError(
            f"{layout.train.folder} has {len(layout.classes)} class folders, but the model has "
            f"{num_classes} outputs. Remove the folders that are not classes, or set num_classes "
            "in --workload_config."
        )
    test, remarks = _find_test(labels, options, layout.root)
    for split, classes in filled.items():
        if len(classes) != num_classes:
            remarks.append(
                f"the {split} split has images of {len(classes)} of {num_classes} classes"
            )
    train, validation = (files.store(labels) for files in splits.values())
    train.layout = layout.name
    if layout.unsorted:
        remark = (
            f"{len(layout.unsorted):,} loose images in {layout.validation.folder}, such as "
            f"{layout.unsorted[0]}, are in no class folder and are not read"
        )
        logging.warning("%s. If they belong to the split, finish sorting them.", remark)
        if len(validation) < EXAMPLES["validation"]:  # Beside a whole split, they do no harm.
            remarks.append(remark)
    return Stores(train=train, validation=validation, test=test, files=layout, remarks=remarks)


def _find_test(
    labels: Mapping[str, int], options: DataOptions, train_root: Location
) -> tuple[ImageStore | None, list[str]]:
    """Returns the test split, if there is one, and the remarks on what was found."""
    test_dirs = [options.test_dir] if options.test_dir else []
    roots = dict.fromkeys([*test_dirs, *detect.roots(options.data_dir), train_root])
    other_formats = []
    for root in roots if options.need_test else ():
        if (dataset := tfds.find(root, V2_RECORDS)) and dataset.file_format != "tfrecord":
            other_formats.append(dataset)  # A later root may have its conversion.
            dataset = None
        test, remarks = _find_test_in(root, dataset, labels, options)
        if test or remarks:
            return test, remarks
        if root is options.test_dir and not other_formats:
            logging.warning("--imagenet_v2_data_dir %s holds no unpacked ImageNet-v2.", root)
    if other_formats:
        raise UsageError(
            f"{other_formats[0].folder} is in the {other_formats[0].file_format} format. Convert "
            "it with `algoperf data prepare --imagenet_v2 --raw_dir=FOLDER`, or prepare it again "
            "as tfrecord."
        )
    return None, []


def v2_folder(root: Location) -> Location | None:
    """Returns the folder in `root` that has ImageNet-v2's images in subfolders by label."""
    candidates = (root / V2_FOLDER, root / "imagenet_v2" / V2_FOLDER)
    return next((folder for folder in candidates if folder.is_dir()), None)


def _find_test_in(
    root: Location,
    dataset: tfds.TfdsDataset | None,
    labels: Mapping[str, int],
    options: DataOptions,
) -> tuple[ImageStore | None, list[str]]:
    """Looks in one folder for the test split, and returns it, or None, with any remarks.

    It tries ImageNet-v2's records in `dataset`, then ImageNet-v2 in folders that are named by
    label, and then a test/ folder with the train split's classes.
    """
    # ImageNet-v2's labels are ranks among the synsets. If the train folders are named 0 to 999
    # instead, they sort as text, so a folder's rank is not its number and we match by number.
    are_numbers = all(name.isdecimal() for name in labels)
    labels_by_number = {
        str(int(name) if are_numbers else rank): rank for name, rank in labels.items()
    }
    remarks = []
    if not are_numbers and not all(map(SYNSET.fullmatch, labels)):
        remarks = ["the classes are not named by synset, so ImageNet-v2's labels may not be theirs"]
    if dataset:
        # `data pack` labels these records by the train folders that it packed with them, so they
        # are wrong for a train split whose classes are in another order.
        orders = [dataset.class_names(), list(labels)]
        if orders[0] != orders[1] and any(map(_are_numbers_out_of_order, orders)):
            return None, [
                f"{dataset.folder} is not used, as the train split's classes are in another order"
            ]
        return dataset.shards("test", check=not options.inputs.verifying), remarks
    if folder := v2_folder(root) or (root if (root / "0").is_dir() else None):
        files = folders.class_folders(folder, options.inputs)
        if files.classes.keys() <= labels_by_number.keys():
            return files.store(labels_by_number), remarks
        return None, [f"{folder} is not used, as it has labels that the train split lacks"]
    folder = root / "test"
    # The competition's own test/ is flat and unlabelled, and so of no use.
    if not labels.keys().isdisjoint(names_in(folder)):
        files = folders.class_folders(folder, options.inputs)
        folders.require_known(folder, files.classes, labels)
        return files.store(labels), [f"the test split is {folder}, not ImageNet-v2"]
    return None, []


def _are_numbers_out_of_order(names: list[str]) -> bool:
    """Tells whether the names are all numbers, but are not 0, 1, 2, ... in that order."""
    return all(map(str.isdecimal, names)) and list(map(int, names)) != list(range(len(names)))


def _check_shuffled(shards: ShardStore) -> None:
    """Turns off reading shard by shard if the first records are sorted by class.

    Such shards would give batches of only a few classes. Their records are read at random instead,
    which from a bucket is possible only for a small data set.
    """
    labels = []
    for example in shards.request(np.arange(min(len(shards), _LABELS_SAMPLED))).result():
        try:
            labels.append(example.read()[1])
        except encoded.READ_ERRORS as error:
            raise example.error(error) from None
    if labels != sorted(labels):
        return
    shards.shard_ends = None
    if isinstance(shards.folder, BucketPath):
        if len(shards) > _MAX_UNSHUFFLED_IN_BUCKET:
            raise UsageError(
                f"The records in {shards.folder} are sorted by class, so they must be read at "
                "random. Copy them to a local disk, or pack the images with `algoperf data pack`."
            )
        shards.examples_ahead = max(shards.examples_ahead, len(shards))
