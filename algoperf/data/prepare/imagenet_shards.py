"""Writes images as shuffled TFDS shards, which tensorflow-datasets can read too."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from algoperf.data.formats import tfds, tfrecord
from algoperf.data.images import encoded
from algoperf.data.images.encoded import EncodedImage
from algoperf.data.pipeline import rng
from algoperf.data.prepare.common import Meter
from algoperf.errors import UsageError
from algoperf.storage.files import drafted, replacing, write_json

VERSIONS = {"imagenet2012": "5.1.0", "imagenet_v2/matched-frequency": "3.0.0"}

_EXAMPLES_PER_SHARD = 1252  # This gives ImageNet its usual 1024 training shards.
_PLAN_FILE = ".packing"


@dataclass(frozen=True, kw_only=True)
class Images:
    """The images of one split. `fetch` returns those at the given indices into `names`."""

    names: Sequence[bytes]
    fetch: Callable[[np.ndarray], list[EncodedImage]]
    size: int  # This is the total size in bytes.


def folder_of(root: Path, dataset: str) -> Path:
    """Returns the versioned folder in which TFDS keeps a data set."""
    return root / dataset / VERSIONS[dataset]


def write(
    root: Path,
    dataset: str,
    splits: Mapping[str, Images],
    classes: Sequence[str],
    meter: Meter,
    train_shards: int | None = None,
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
    _prepare_folder(folder, splits, classes, shard_counts)
    split_infos = []
    for split, images in splits.items():
        advance = meter(f"Packing {split}", len(images.names), "images")
        order = rng.permutation(rng.derive_seed("pack", split), len(images.names))
        parts = np.array_split(order, shard_counts[split])
        paths = [folder / file for file in tfds.shard_names(tfds.TEMPLATE, name, split, len(parts))]
        for path, indices in zip(paths, parts, strict=True):
            if not path.exists():
                _write_shard(path, images, indices)
            advance(len(indices))
        split_infos.append(
            {
                "name": split,
                "filepathTemplate": tfds.TEMPLATE,
                "shardLengths": [str(len(part)) for part in parts],
                "numBytes": str(sum(path.stat().st_size for path in paths)),
            }
        )
    with replacing(folder / tfds.LABELS_FILE) as file:
        file.writelines(f"{os.fsencode(label).decode(errors='replace')}\n" for label in classes)
    write_json(folder / "features.json", _features(len(classes)))
    info = {
        "name": name,
        "version": VERSIONS[dataset],
        "fileFormat": "tfrecord",
        "splits": split_infos,
    }
    write_json(folder / tfds.INFO_FILE, info | ({"configName": config[0]} if config else {}))


def _prepare_folder(
    folder: Path,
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
    path = folder / _PLAN_FILE
    stored_fingerprints = path.read_text().split() if path.is_file() else []
    changed_splits = [
        split
        for split, fingerprint in fingerprints.items()
        if fingerprint not in stored_fingerprints
    ]
    is_unfinished_pack = stored_fingerprints and not (folder / tfds.INFO_FILE).exists()
    if changed_splits and not is_unfinished_pack and any(folder.glob("[!.]*")):
        raise UsageError(
            f"{folder} already holds other records. Remove it, or choose another folder."
        )
    for split in changed_splits:
        for shard in folder.glob(f"*-{split}.tfrecord-*"):
            shard.unlink()
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write("\n".join(fingerprints.values()))


def _write_shard(path: Path, images: Images, indices: np.ndarray) -> None:
    with drafted(path) as file:
        for index, example in zip(indices, images.fetch(indices), strict=True):
            try:
                data, label = example.read()
                encoded.check_whole(data)
            except encoded.READ_ERRORS as error:
                name = example.path + (b":" + images.names[index] if example.offset else b"")
                raise example._replace(path=name).error(error) from None
            name = os.path.basename(images.names[index])
            file.write(tfrecord.encode({"file_name": name, "image": data, "label": label}))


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
