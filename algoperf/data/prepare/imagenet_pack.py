"""Packs ImageNet's image files into TFDS shards. Both may be on a disk or in a bucket."""

import contextlib
from pathlib import Path

from algoperf.data.datasets import imagenet
from algoperf.data.images.stores import FileStore
from algoperf.data.layouts.detect import RECORDS
from algoperf.data.options import DataOptions
from algoperf.data.prepare import imagenet_shards
from algoperf.data.prepare.common import Meter, locked, require_room, size_of
from algoperf.data.prepare.imagenet_shards import images_in
from algoperf.storage.paths import Location

_MAX_CLASSES = 1 << 20


def pack(data: DataOptions, root: Location, train_shards: int | None, meter: Meter) -> list[str]:
    """Writes the shards below `root`, and returns remarks about the data for the user."""
    stores = imagenet.find_stores(data, _MAX_CLASSES, records=False)
    files = stores.files
    assert files is not None
    splits = {
        "train": images_in(stores.train, files.train.names()),
        "validation": images_in(stores.validation, files.validation.names()),
    }
    datasets = {RECORDS: splits}
    remarks = [
        f"Note that {remark}." for remark in stores.remarks if "split has images" not in remark
    ]
    if isinstance(stores.test, FileStore) and stores.test.folder.name != "test":
        datasets[imagenet.V2_RECORDS] = {"test": images_in(stores.test, stores.test.names.tolist())}
    elif stores.test is not None:
        remarks.append(
            f"{stores.test.folder} is not ImageNet-v2 in class folders, and so is not packed."
        )
    with contextlib.ExitStack() as stack:
        if isinstance(root, Path):  # A bucket has neither a limit on its size, nor locks.
            stack.enter_context(locked(root))
            size = sum(images.size for splits in datasets.values() for images in splits.values())
            written = sum(size_of(imagenet_shards.folder_of(root, name)) for name in datasets)
            require_room({root: size - written})
        for name, dataset_splits in datasets.items():
            imagenet_shards.write(
                root,
                name,
                dataset_splits,
                files.classes,
                meter,
                train_shards,
                with_seek_points=data.inputs.decoder != "pillow",
            )
    return remarks
