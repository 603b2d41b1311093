"""Finds and opens a data set as TensorFlow Datasets lays it out."""

import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from algoperf.data.formats import seek_sizes
from algoperf.data.images import encoded
from algoperf.data.images.stores import ShardStore
from algoperf.data.source import Arrays
from algoperf.errors import UsageError
from algoperf.storage.paths import Location, names_in

INFO_FILE, LABELS_FILE = "dataset_info.json", "label.labels.txt"
TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
MAX_SHARDS, MAX_EXAMPLES = 100_000, 1 << 31

_MAX_INFO_BYTES = 64 << 20
_MAX_SMALL_EXAMPLES = 1_000_000


@dataclass(frozen=True)
class TfdsDataset:
    """One version of a TFDS data set, as its dataset_info.json describes it."""

    folder: Location
    config: str | None
    splits: dict[str, tuple[list[str], list[int]]]  # Each split's shard names and lengths.
    file_format: str

    def require_tfrecord(self) -> None:
        if self.file_format != "tfrecord":
            raise UsageError(
                f"{self.folder} is in the {self.file_format} format. Prepare it again as tfrecord."
            )

    def shards(self, split: str, *, check: bool = True) -> ShardStore:
        """Returns the store of a split. With `check`, a missing shard is an error at once."""
        self.require_tfrecord()
        if split not in self.splits or not sum(self.splits[split][1]):
            raise UsageError(f"{self.folder / INFO_FILE} has no examples in a split named {split}.")
        names, lengths = self.splits[split]
        if check and (missing := sorted(set(names) - set(names_in(self.folder)))):
            examples = ", ".join(missing[:20]) + (", ..." if len(missing) > 20 else "")
            raise UsageError(
                f"{self.folder} lacks {len(missing)} of its {len(names)} {split} shards: "
                f"{examples}. Restore them."
            )
        return ShardStore(self.folder, names, lengths, seek_sizes.read(self.folder))

    def class_names(self) -> list[str]:
        """Returns the classes' names in the order of their labels, if the data set lists them."""
        return class_names_in(self.folder)

    def decoded(self, split: str, shape: tuple[int, int, int]) -> Arrays:
        """Decodes a whole split of small images into memory, in the order of its records."""
        store = self.shards(split)
        if len(store) > _MAX_SMALL_EXAMPLES:
            raise UsageError(
                f"{self.folder} has over {_MAX_SMALL_EXAMPLES:,} {split} examples, which is too "
                "many to decode into memory. Check that --data_dir holds the right data set."
            )
        examples = store.request(np.arange(len(store))).result()
        images, labels = np.empty((len(store), *shape), np.uint8), np.empty(len(store), np.int32)
        for row, example in enumerate(examples):
            try:
                data, labels[row] = example.read()
                image = encoded.open_image(data)
                if image.size != (shape[1], shape[0]):
                    raise ValueError(f"its image is {image.size}, not {shape[:2]}")
                pixels = np.array(image.convert("RGB" if shape[2] == 3 else "L"))
                images[row] = pixels.reshape(shape)
            except (*encoded.READ_ERRORS, OverflowError) as error:
                raise example.error(error) from None
        return {"inputs": images, "targets": labels}


def class_names_in(folder: Location) -> list[str]:
    """Returns the lines of the list of classes in a folder, or none if it has no such list."""
    if not (path := folder / LABELS_FILE).is_file():
        return []
    with path.open("rb") as file:
        lines = file.read(_MAX_INFO_BYTES).decode("utf-8-sig", "replace").splitlines()
    return [name for name in map(str.strip, lines) if name]


def shard_names(
    template: str, name: str, split: str, count: int, file_format: str = "tfrecord"
) -> list[str]:
    """Returns the file names of a split's `count` shards, by filling in TFDS's template."""

    def shard_name(index: int) -> str:
        values = {"DATASET": name, "SPLIT": split, "FILEFORMAT": file_format}
        values |= {"SHARD_INDEX": f"{index:05}", "NUM_SHARDS": f"{count:05}"}
        values["SHARD_X_OF_Y"] = f"{index:05}-of-{count:05}"
        return re.sub(r"\{(\w+)\}", lambda match: values[match[1]], template)

    return [shard_name(index) for index in range(count)]


def find(root: Location, path: str) -> TfdsDataset | None:
    """Returns the newest complete version of a data set under `root`, or None.

    `path` is a name such as `imagenet_v2/matched-frequency`. `root` may be the folder above that
    path, any folder along it, or the folder of one version.
    """
    parts = path.split("/")
    for start in range(len(parts) + 1):
        folder = root / ("/".join(parts[start:]) or ".")
        names = names_in(folder)
        versions = [name for name in names if re.fullmatch(r"\d+\.\d+\.\d+", name, re.ASCII)]
        versions.sort(key=lambda name: list(map(int, name.split("."))), reverse=True)
        complete_versions = (
            folder / version for version in versions if (folder / version / INFO_FILE).is_file()
        )
        version_folder = folder if INFO_FILE in names else next(complete_versions, None)
        if version_folder and (
            start == 0 or any(name.startswith(f"{parts[0]}-") for name in names_in(version_folder))
        ):
            dataset = _read(version_folder)
            if dataset.config and parts[1:] not in ([], [dataset.config]):
                raise UsageError(
                    f"{version_folder} holds {dataset.config}, not {path}. Give the folder that "
                    f"holds {path}."
                )
            return dataset
    return None


def _read(folder: Location) -> TfdsDataset:
    """Parses the dataset_info.json in a folder."""
    path = folder / INFO_FILE
    try:
        with path.open("rb") as file:
            if len(text := file.read(_MAX_INFO_BYTES + 1)) > _MAX_INFO_BYTES:
                raise ValueError("it is over the limit of 64 MiB")
        info = json.loads(text)
        file_format = str(info.get("fileFormat", "tfrecord"))
        splits = {
            split["name"]: _split(info["name"], split, file_format) for split in info["splits"]
        }
        return TfdsDataset(folder, info.get("configName"), splits, file_format)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged ({error!r:.200}). Restore it.") from None


def _split(dataset: str, split: dict[str, Any], file_format: str) -> tuple[list[str], list[int]]:
    """Returns the names and the lengths of a split's shards, from its entry in the info file."""
    lengths = [int(length) for length in split.get("shardLengths", ())]
    if len(lengths) > MAX_SHARDS or sum(lengths) > MAX_EXAMPLES or min(lengths, default=0) < 0:
        raise ValueError(f"a split may have {MAX_SHARDS:,} shards and {MAX_EXAMPLES:,} examples")
    template = split.get("filepathTemplate") or TEMPLATE
    names = shard_names(template, dataset, split["name"], len(lengths), file_format)
    if len(set(names)) < len(names):
        raise ValueError(f"the filepathTemplate {template} does not number the shards")
    return names, lengths
