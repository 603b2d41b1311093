"""Packs ImageNet's class folders, from a disk or a bucket, into TFDS shards."""

from pathlib import Path

from algoperf.data.datasets import imagenet
from algoperf.data.images.stores import FileStore, ImageStore
from algoperf.data.options import DataOptions
from algoperf.data.prepare import imagenet_shards
from algoperf.data.prepare.common import Meter, require_room, size_of

_MAX_CLASSES = 1 << 20


def pack(data: DataOptions, root: Path, train_shards: int | None, meter: Meter) -> list[str]:
    """Writes the shards below `root`, and returns remarks about the data for the user."""
    stores = imagenet.find_stores(data, _MAX_CLASSES, records=False)
    splits = {"train": _images(stores.train), "validation": _images(stores.validation)}
    datasets = {imagenet.RECORDS: splits}
    remarks = [
        f"Note that {remark}." for remark in stores.remarks if "split has images" not in remark
    ]
    if isinstance(stores.test, FileStore) and stores.test.folder.name != "test":
        datasets[imagenet.V2_RECORDS] = {"test": _images(stores.test)}
    elif stores.test is not None:
        remarks.append(
            f"{stores.test.folder} is not ImageNet-v2 in class folders, and so is not packed."
        )
    total_bytes = sum(
        images.size for dataset_splits in datasets.values() for images in dataset_splits.values()
    )
    require_room(
        {
            root: total_bytes
            - sum(size_of(imagenet_shards.folder_of(root, name)) for name in datasets)
        }
    )
    for name, dataset_splits in datasets.items():
        imagenet_shards.write(root, name, dataset_splits, stores.classes, meter, train_shards)
    return remarks


def _images(store: ImageStore) -> imagenet_shards.Images:
    assert isinstance(store, FileStore)
    size = store.size_in_bytes()
    return imagenet_shards.Images(
        names=store.names.tolist(), fetch=lambda rows: store.request(rows).result(), size=size
    )
