"""Finds the splits of ImageNet, or of any data set of its shape, in folders or in TFDS records."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from absl import logging

from algoperf.data.formats import tfds
from algoperf.data.images import encoded, listing
from algoperf.data.images.listing import Entry
from algoperf.data.images.source import ImageSource, choose_kernel
from algoperf.data.images.stores import FileStore, ImageStore, ShardStore
from algoperf.data.images.transforms import ImageTransform
from algoperf.data.options import DataOptions, InputOptions
from algoperf.data.source import Splits
from algoperf.errors import UsageError
from algoperf.storage.paths import BucketPath, Location, names_in, require_folder

RECORDS, V2_RECORDS = "imagenet2012", "imagenet_v2/matched-frequency"
V2_FOLDER = "imagenetv2-matched-frequency-format-val"

_LAYOUT = (
    f"It must hold train/<class>/<image> and val/<class>/<image>, or TFDS records in {RECORDS}/; "
    "see docs/data.md."
)
_SYNSET = re.compile(r"n\d{8}")
_LABELS_SAMPLED = 64
_MAX_UNSHUFFLED_IN_BUCKET = 20_000


@dataclass(frozen=True, kw_only=True)
class Stores:
    """The store of each split, as they were found in --data_dir."""

    train: ImageStore
    validation: ImageStore
    test: ImageStore | None
    classes: list[str]  # The names of the class folders. It is empty for TFDS records.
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
    """Finds the splits in --data_dir. If it has both layouts, the TFDS records are used.

    With `records=False`, only class folders are considered for the train and validation splits.
    """
    data_dir = options.data_dir
    require_folder(data_dir, "--data_dir", _LAYOUT)
    if options.test_dir is not None:
        require_folder(options.test_dir, "--imagenet_v2_data_dir")
    check_shards = not options.inputs.verifying
    for root in _roots(data_dir):
        if records and (dataset := tfds.find(root, RECORDS)):
            test, remarks = _find_test(_labels_of(dataset, num_classes), options)
            train, validation = (
                dataset.shards(split, check=check_shards) for split in ("train", "validation")
            )
            return Stores(
                train=train, validation=validation, test=test, classes=[], remarks=remarks
            )
        if (root / "train").is_dir():
            return _stores_in_folders(root, options, num_classes)
    if (data_dir / RECORDS).is_dir() and records:
        raise UsageError(f"{data_dir / RECORDS} has no <version>/{tfds.INFO_FILE}. {_LAYOUT}")
    raise UsageError(f"--data_dir {data_dir} has no train/ folder. {_LAYOUT}")


def _labels_of(records: tfds.TfdsDataset, num_classes: int) -> dict[str, int]:
    """Returns the label of each class, by the name that a folder of test images would have.

    If the classes are ImageNet's synsets, those names are numbers, as in ImageNet-v2.
    """
    names = records.class_names()
    if all(map(_SYNSET.fullmatch, names)):
        names = list(map(str, range(num_classes)))
    return {name: label for label, name in enumerate(names)}


def _roots(data_dir: Location) -> list[Location]:
    """Returns the folders that may hold the data. `algoperf data prepare` writes the last two."""
    return [data_dir, data_dir / "imagenet/jax", data_dir / "imagenet/pytorch"]


def _stores_in_folders(root: Location, options: DataOptions, num_classes: int) -> Stores:
    """Opens the splits in class folders. A label is its class's rank among the train folders."""
    train_folder = root / "train"
    if (validation_folder := _first_folder([root / "val", root / "validation"])) is None:
        raise UsageError(f"--data_dir {root} has no val/ folder. {_LAYOUT}")
    validation = _list_classes(validation_folder, options.inputs)
    train = _list_classes(train_folder, options.inputs)
    if len(train) > num_classes:
        raise UsageError(
            f"{train_folder} has {len(train)} class folders, but the model has {num_classes} "
            "outputs. Remove the folders that are not classes, or set num_classes in "
            "--workload_config."
        )
    labels = {name: rank for rank, name in enumerate(train)}
    test, remarks = _find_test(labels, options)
    for split, classes in (("train", train), ("validation", validation)):
        if (count := sum(bool(entry["files"]) for entry in classes.values())) != num_classes:
            remarks.append(f"the {split} split has images of {count} of {num_classes} classes")
    return Stores(
        train=_file_store(train_folder, train, labels),
        validation=_file_store(validation_folder, validation, labels),
        test=test,
        classes=list(train),
        remarks=remarks,
    )


def _first_folder(candidates: Iterable[Location]) -> Location | None:
    return next((folder for folder in candidates if folder.is_dir()), None)


def _list_classes(folder: Location, inputs: InputOptions) -> dict[str, Entry]:
    """Returns the classes in one split's folder, or raises an error if it has none."""
    classes = listing.list_classes(folder, inputs)
    if any(entry["files"] for entry in classes.values()):
        # An empty synset folder is still a class: without it, every later label would shift.
        return {
            name: entry
            for name, entry in classes.items()
            if entry["files"] or _SYNSET.fullmatch(name)
        }
    if any(map(listing.is_image, names_in(folder))):
        raise UsageError(
            f"{folder} is one flat folder of images, which says nothing of their classes. "
            "`algoperf data prepare --imagenet` sorts them from the tar file. Or, with a file "
            "`labels` that has the synset of each image, one to a line in the order of their "
            "names, run this in that folder:\n"
            "  find . -maxdepth 1 -name '*.JPEG' | LC_ALL=C sort | paste - labels | "
            'while read -r image class; do mkdir -p "$class" && mv "$image" "$class"; done'
        )
    raise UsageError(f"{folder} has no class folders with images. {_LAYOUT}")


def _file_store(
    folder: Location, classes: Mapping[str, Entry], labels: Mapping[str, int]
) -> FileStore:
    """Returns the store of one split's class folders, all of which must have a label."""
    if unknown := [
        name for name, entry in classes.items() if entry["files"] and name not in labels
    ]:
        raise UsageError(
            f"{folder} has {len(unknown)} classes that the train split lacks, such as "
            f"{unknown[0]}. Labels are ranks among the train split's class folders, so add these "
            "classes there or remove them here."
        )
    return FileStore(folder, classes, labels)


def _find_test(
    labels: Mapping[str, int], options: DataOptions
) -> tuple[ImageStore | None, list[str]]:
    """Returns the test split, if there is one, and the remarks on what was found."""
    test_dirs = [options.test_dir] if options.test_dir else []
    for root in [*test_dirs, *_roots(options.data_dir)] if options.need_test else []:
        test, remarks = _find_test_in(root, labels, options)
        if test or remarks:
            return test, remarks
        if root is options.test_dir:
            logging.warning("--imagenet_v2_data_dir %s holds no unpacked ImageNet-v2.", root)
    return None, []


def _find_test_in(
    root: Location, labels: Mapping[str, int], options: DataOptions
) -> tuple[ImageStore | None, list[str]]:
    """Looks in one folder for the test split, and returns it, or None, with any remarks.

    It tries ImageNet-v2 as records, then ImageNet-v2 in folders that are named by label, and then a
    test/ folder with the train split's classes.
    """
    # ImageNet-v2's labels are ranks among the synsets. If the train folders are named 0 to 999
    # instead, they sort as text, so a folder's rank is not its number and we match by number.
    are_numbers = all(name.isdecimal() for name in labels)
    labels_by_number = {
        str(int(name) if are_numbers else rank): rank for name, rank in labels.items()
    }
    remarks = []
    if not are_numbers and not all(map(_SYNSET.fullmatch, labels)):
        remarks = ["the classes are not named by synset, so ImageNet-v2's labels may not be theirs"]
    if dataset := tfds.find(root, V2_RECORDS):
        # `data pack` labels these records by the train folders that it packed with them, so they
        # are wrong for a train split whose classes are in another order.
        orders = [dataset.class_names(), list(labels)]
        if orders[0] != orders[1] and any(map(_are_numbers_out_of_order, orders)):
            return None, [
                f"{dataset.folder} is not used, as the train split's classes are in another order"
            ]
        return dataset.shards("test", check=not options.inputs.verifying), remarks
    candidates = [root / V2_FOLDER, root / "imagenet_v2" / V2_FOLDER]
    if folder := _first_folder([*candidates, root] if (root / "0").is_dir() else candidates):
        classes = _list_classes(folder, options.inputs)
        if classes.keys() <= labels_by_number.keys():
            return _file_store(folder, classes, labels_by_number), remarks
        return None, [f"{folder} is not used, as it has labels that the train split lacks"]
    folder = root / "test"
    # The competition's own test/ is flat and unlabelled, and so of no use.
    if not labels.keys().isdisjoint(names_in(folder)):
        files = _file_store(folder, _list_classes(folder, options.inputs), labels)
        return files, [f"the test split is {folder}, not ImageNet-v2"]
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
