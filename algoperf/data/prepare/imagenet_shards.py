"""Writes images as shuffled TFDS shards, on a disk or in a bucket. TFDS can read them too."""

import contextlib
import hashlib
import io
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import BinaryIO, TypeVar, cast

import numpy as np
from absl import logging

from algoperf.data.formats import seek_sizes, tfds, tfrecord
from algoperf.data.images import encoded, kernel
from algoperf.data.images.encoded import EncodedImage
from algoperf.data.images.kernel import Kernel
from algoperf.data.images.stores import FileStore, ImageStore
from algoperf.data.pipeline import rng
from algoperf.data.pipeline.stream import read_ahead
from algoperf.data.prepare.common import Meter
from algoperf.errors import UsageError
from algoperf.storage.bucket import MAX_OBJECT_BYTES
from algoperf.storage.files import drafted, to_json
from algoperf.storage.paths import BucketPath, Location, names_in

Folder = TypeVar("Folder", bound=Location)

VERSIONS = {"imagenet2012": "5.1.0", "imagenet_v2/matched-frequency": "3.0.0"}

_EXAMPLES_PER_SHARD = 1252  # This gives ImageNet its usual 1024 training shards.
_PLAN_FILE = ".packing"
_THREADS = 4  # Finding seek points takes about as long as all the rest, and releases the GIL.


@dataclass(frozen=True, kw_only=True)
class Images:
    """The images of one split. `fetch` returns those at the given indices into `names`."""

    names: Sequence[bytes]  # Each has the form <class>/<image>.
    fetch: Callable[[np.ndarray], list[EncodedImage]]
    sizes: np.ndarray

    @property
    def size(self) -> int:
        """Returns the total size in bytes."""
        return int(self.sizes.sum())


def images_in(store: ImageStore, names: Sequence[bytes]) -> Images:
    """Returns the images of a store of files, which get these names."""
    assert isinstance(store, FileStore)
    return Images(names=names, fetch=lambda rows: store.request(rows).result(), sizes=store.sizes())


def folder_of(root: Folder, dataset: str) -> Folder:
    """Returns the versioned folder in which TFDS keeps a data set."""
    return cast(Folder, root / dataset / VERSIONS[dataset])


def write(
    root: Location,
    dataset: str,
    splits: Mapping[str, Images],
    classes: Sequence[str],
    meter: Meter,
    train_shards: int | None = None,
    *,
    with_seek_points: bool = True,
) -> None:
    """Writes each split as shuffled shards, and then the metadata that TFDS needs.

    Finished shards from an earlier try are kept. dataset_info.json is written last, so that a run
    never takes an unfinished folder for a data set.
    """
    folder, (name, *config) = folder_of(root, dataset), dataset.split("/")
    shard_counts = {
        split: math.ceil(len(images.names) / _EXAMPLES_PER_SHARD)
        for split, images in splits.items()
    }
    if train_shards and "train" in shard_counts:
        shard_counts["train"] = min(train_shards, len(splits["train"].names))
    if isinstance(folder, BucketPath):
        _require_small_shards(splits, shard_counts)
    _prepare_folder(folder, splits, classes, shard_counts)
    split_infos, finished_shards = [], set(names_in(folder))
    writer = _ShardWriter(folder, _seeking_kernel() if with_seek_points else None)
    for split, images in splits.items():
        advance = meter(f"Packing {split}", len(images.names), "images")
        order = rng.permutation(rng.derive_seed("pack", split), len(images.names))
        parts = np.array_split(order, shard_counts[split])
        shards = tfds.shard_names(tfds.TEMPLATE, name, split, len(parts))
        for shard, indices in zip(shards, parts, strict=True):
            if shard not in finished_shards:
                writer.write(shard, images, indices)
            advance(len(indices))
        split_infos.append(
            {
                "name": split,
                "filepathTemplate": tfds.TEMPLATE,
                "shardLengths": [str(len(part)) for part in parts],
                "numBytes": str(_size_of(folder, shards)),
            }
        )
    lines = (f"{os.fsencode(label).decode(errors='replace')}\n" for label in classes)
    _write_text(folder, tfds.LABELS_FILE, "".join(lines))
    _write_text(folder, "features.json", to_json(_features(len(classes))) + "\n")
    info = {
        "name": name,
        "version": VERSIONS[dataset],
        "fileFormat": "tfrecord",
        "splits": split_infos,
    }
    info |= {"configName": config[0]} if config else {}
    _write_text(folder, tfds.INFO_FILE, to_json(info) + "\n")


def _require_small_shards(splits: Mapping[str, Images], shard_counts: Mapping[str, int]) -> None:
    """Refuses shards that a run could not read from a bucket. Shards differ a little in size."""
    for split, images in splits.items():
        if shard_counts[split] < (fewest := math.ceil(1.25 * images.size / MAX_OBJECT_BYTES)):
            raise UsageError(
                f"The {split} shards would be near or over the limit of 4 GiB for an object in a "
                f"bucket. Set --num_shards to at least {fewest}."
            )


@contextlib.contextmanager
def _new_file(folder: Location, name: str) -> Iterator[BinaryIO]:
    """Opens a file that appears in the folder, whole, when the `with` block succeeds."""
    if isinstance(folder, BucketPath):
        yield (content := io.BytesIO())
        folder.write(name, content.getvalue())
    else:
        folder.mkdir(parents=True, exist_ok=True)
        with drafted(folder / name) as file:
            yield file


def _write_text(folder: Location, name: str, text: str) -> None:
    with _new_file(folder, name) as file:
        file.write(text.encode())


def _size_of(folder: Location, names: Sequence[str]) -> int:
    if isinstance(folder, BucketPath):
        return sum(info.size for info in map(folder.listing().get, names) if info)
    return sum((folder / name).stat().st_size for name in names)


def _prepare_folder(
    folder: Location,
    splits: Mapping[str, Images],
    classes: Sequence[str],
    shard_counts: Mapping[str, int],
) -> None:
    """Makes sure that shards from two different sources never end up in one split.

    It stores a fingerprint of each split's source. If the source has changed since an unfinished
    try, that try's shards are deleted. A folder that holds any other records is refused.
    """
    fingerprints = {}
    for split, images in splits.items():
        figures = json.dumps([list(classes), shard_counts[split], images.size]).encode()
        fingerprints[split] = hashlib.sha256(b"\0".join([figures, *images.names])).hexdigest()
    names, stored_fingerprints = names_in(folder), []
    if _PLAN_FILE in names:
        with (folder / _PLAN_FILE).open("rb") as file:
            stored_fingerprints = file.read().decode(errors="replace").split()
    changed_splits = [
        split
        for split, fingerprint in fingerprints.items()
        if fingerprint not in stored_fingerprints
    ]
    is_unfinished_pack = stored_fingerprints and tfds.INFO_FILE not in names
    if changed_splits and not is_unfinished_pack and any(name[0] != "." for name in names):
        raise UsageError(
            f"{folder} already holds other records. Remove it, or choose another folder."
        )
    for name in names:
        if any(f"-{split}.tfrecord-" in name for split in changed_splits):
            if isinstance(folder, BucketPath):
                folder.remove(name)
            else:
                (folder / name).unlink()
    _write_text(folder, _PLAN_FILE, "\n".join(fingerprints.values()))


def _seeking_kernel() -> Kernel | None:
    """Returns the C kernel if it can compute seek points, and otherwise says what is lost."""
    c_kernel = kernel.find()
    if isinstance(c_kernel, Kernel) and c_kernel.has_own_decoder:
        return c_kernel
    message = (
        "These shards get no seek points, so runs will load them more slowly. `algoperf doctor` "
        "says why the image kernel cannot compute them here."
    )
    logging.log_first_n(logging.WARNING, message, 1)
    return None


class _ShardWriter:
    """Writes shards into a folder. With a kernel, the records get seek points."""

    def __init__(self, folder: Location, c_kernel: Kernel | None) -> None:
        self._folder, self._kernel = folder, c_kernel
        self._seek_bytes = seek_sizes.read(folder)

    def write(self, shard: str, images: Images, indices: np.ndarray) -> None:
        """Writes the images at these indices as one shard."""
        with _new_file(self._folder, shard) as file, ThreadPoolExecutor(_THREADS) as threads:
            encodings = (
                threads.submit(self._encode, example, images.names[index])
                for index, example in zip(indices, images.fetch(indices), strict=True)
            )
            seek_bytes = 0
            for encoding in read_ahead(encodings, 4 * _THREADS):
                record, added_bytes = encoding.result()
                file.write(record)
                seek_bytes += added_bytes
            # This is saved before the shard appears, because a later try skips finished shards.
            if seek_bytes != self._seek_bytes.get(shard, 0):
                self._seek_bytes[shard] = seek_bytes
                _write_text(self._folder, seek_sizes.FILE, seek_sizes.to_text(self._seek_bytes))

    def _encode(self, example: EncodedImage, name: bytes) -> tuple[bytes, int]:
        """Returns an image's record, and the number of bytes that seek points add to it."""
        try:
            data, label = example.read()
            encoded.check_whole(data)
        except encoded.READ_ERRORS as error:
            path = example.path + (b":" + name if example.offset else b"")
            raise example._replace(path=path).error(error) from None
        features: dict[str, bytes | int] = {
            "file_name": os.path.basename(name),
            "image": data,
            "label": label,
        }
        record = plain_record = tfrecord.encode(features)
        if self._kernel and (seek_points := self._kernel.seek_points(data)):
            record = tfrecord.encode(features | {"seek_points": seek_points})
        return record, len(record) - len(plain_record)


def _features(classes: int) -> dict[str, object]:
    """Returns the content of TFDS's features.json for images with this many classes."""

    def feature(class_name: str, **content: object) -> dict[str, object]:
        return {"pythonClassName": f"tensorflow_datasets.core.features.{class_name}", **content}

    image = {"dtype": "uint8", "encodingFormat": "jpeg", "shape": {"dimensions": ["-1", "-1", "3"]}}
    features = {
        "file_name": feature("text_feature.Text", text={}),
        "image": feature("image_feature.Image", image=image),
        "label": feature("class_label_feature.ClassLabel", classLabel={"numClasses": str(classes)}),
    }
    return feature("features_dict.FeaturesDict", featuresDict={"features": features})
