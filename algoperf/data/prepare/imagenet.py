"""Writes ImageNet and ImageNet-v2 from their tar files, as class folders or as records."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from absl import logging

from algoperf.data.datasets.imagenet import RECORDS, V2_FOLDER, V2_RECORDS
from algoperf.data.formats import tfds
from algoperf.data.images.encoded import EncodedImage
from algoperf.data.prepare import imagenet_shards, imagenet_tars
from algoperf.data.prepare.common import Meter
from algoperf.data.prepare.imagenet_tars import Member
from algoperf.errors import UsageError

_RECORDS = {"imagenet": RECORDS, "imagenet_v2": V2_RECORDS}


@dataclass(frozen=True)
class ImageNet:
    """Writes ImageNet and ImageNet-v2 below `root`, as class folders or as TFDS records."""

    root: Path
    as_records: bool
    threads: int

    def outputs(self, name: str) -> list[Path]:
        """Returns the folders that are written for "imagenet" or for "imagenet_v2"."""
        if self.as_records:
            return [imagenet_shards.folder_of(self.root, _RECORDS[name])]
        folders = ("train", "val") if name == "imagenet" else (f"imagenet_v2/{V2_FOLDER}",)
        return [self.root / folder for folder in folders]

    def is_done(self, name: str) -> bool:
        """Returns whether a data set is already prepared, and refuses a folder in its way."""
        marker = tfds.INFO_FILE if self.as_records else "*/*"
        for folder in self.outputs(name):
            if not self.as_records and any(folder.glob("*")) and not any(folder.glob(marker)):
                raise UsageError(
                    f"{folder} has no class folders. Move it away, and run the command again."
                )
        if is_done := all(any(folder.glob(marker)) for folder in self.outputs(name)):
            message = "%s is already in %s, and is left as it is. `algoperf data verify` checks it."
            logging.info(message, name, self.root)
        return is_done

    def write(self, train_tar: Path, val_tar: Path, labels: Path, *, meter: Meter) -> None:
        """Writes ImageNet's train and validation splits."""
        validation = imagenet_tars.validation_members(val_tar, labels)
        train = imagenet_tars.train_members(train_tar, meter)
        classes = sorted({member.folder for member in train})
        if unknown_labels := sorted({member.folder for member in validation} - set(classes)):
            raise UsageError(
                f"{labels} has the label {unknown_labels[0]!r:.40}, which is no class of "
                f"{train_tar}. Give synsets such as n01440764 in --imagenet_val_labels."
            )
        splits = {"train": (train_tar, train), "validation": (val_tar, validation)}
        self._write("imagenet", splits, classes, meter)

    def write_v2(self, archive: Path, scratch: Path, meter: Meter) -> None:
        """Writes ImageNet-v2, the test split. A gzipped archive is first unzipped in `scratch`."""
        with imagenet_tars.unzipped(archive, scratch) as tar:
            splits = {"test": (tar, imagenet_tars.v2_members(tar))}
            self._write("imagenet_v2", splits, list(map(str, range(1000))), meter)

    def _write(
        self,
        name: str,
        splits: dict[str, tuple[Path, list[Member]]],
        classes: list[str],
        meter: Meter,
    ) -> None:
        if self.as_records:
            images = {
                split: _images_in_tar(tar, members, classes)
                for split, (tar, members) in splits.items()
            }
            imagenet_shards.write(self.root, _RECORDS[name], images, classes, meter)
            return
        for (tar, members), folder in zip(splits.values(), self.outputs(name), strict=True):
            if not any(folder.glob("*")):
                imagenet_tars.extract(tar, members, folder, self.threads, meter)


def _images_in_tar(tar: Path, members: list[Member], classes: list[str]) -> imagenet_shards.Images:
    """Returns images that are read straight from the tar file, so that packing needs no copy."""
    path, labels = os.fsencode(tar), {name: label for label, name in enumerate(classes)}

    def fetch(indices: np.ndarray) -> list[EncodedImage]:
        rows = (members[index] for index in indices)
        return [EncodedImage(path, None, row.offset, row.size, labels[row.folder]) for row in rows]

    names = [f"{member.folder}/{member.name}".encode() for member in members]
    return imagenet_shards.Images(
        names=names, fetch=fetch, size=sum(member.size for member in members)
    )
