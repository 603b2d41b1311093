"""Writes ImageNet and ImageNet-v2 as class folders or as records, from any raw layout."""

import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from absl import logging

from algoperf.data.datasets.imagenet import EXAMPLES, V2_FOLDER, V2_RECORDS
from algoperf.data.formats import tfds
from algoperf.data.images.encoded import EncodedImage
from algoperf.data.layouts import classes, folders
from algoperf.data.layouts.classes import Observation
from algoperf.data.layouts.detect import RECORDS
from algoperf.data.layouts.files import FileLayout
from algoperf.data.layouts.shards import ShardLayout
from algoperf.data.prepare import imagenet_folders, imagenet_shards, imagenet_staging, imagenet_tars
from algoperf.data.prepare.common import Meter, require_room, size_of
from algoperf.data.prepare.imagenet_readers import READERS
from algoperf.data.prepare.imagenet_shards import Images, images_in
from algoperf.data.prepare.imagenet_staging import StagedShard, Staging
from algoperf.data.prepare.imagenet_tars import Member
from algoperf.errors import UsageError
from algoperf.storage.files import draft_of
from algoperf.storage.paths import Location

_RECORDS = {"imagenet": RECORDS, "imagenet_v2": V2_RECORDS}
_V2_LABELS = {str(label): label for label in range(1000)}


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
        splits = ("train", "val") if name == "imagenet" else (f"imagenet_v2/{V2_FOLDER}",)
        return [self.root / split for split in splits]

    def is_done(self, name: str) -> bool:
        """Returns whether a data set is already prepared, and refuses a folder in its way."""
        marker, advice = "*/*", "Move it away, or choose another --data_dir or --framework."
        if self.as_records:
            marker, dataset = tfds.INFO_FILE, tfds.find(self.outputs(name)[0], _RECORDS[name])
            if dataset and dataset.file_format != "tfrecord":
                raise UsageError(f"{dataset.folder} holds {dataset.file_format} files. {advice}")
        for folder in self.outputs(name):
            if not self.as_records and any(folder.glob("*")) and not any(folder.glob(marker)):
                raise UsageError(f"{folder} has no class folders. {advice}")
        if is_done := all(any(folder.glob(marker)) for folder in self.outputs(name)):
            message = "%s is already in %s, and is left as it is. `algoperf data verify` checks it."
            logging.info(message, name, self.root)
        return is_done

    def written_bytes(self, name: str) -> int:
        """Returns the size of what earlier tries have written."""
        outputs = self.outputs(name)
        return sum(map(size_of, [*outputs, *map(draft_of, outputs)]))

    def from_tars(self, train_tar: Path, val_tar: Path, labels: Path, *, meter: Meter) -> None:
        """Writes ImageNet from its two published tar files."""
        validation, labels_of_images = imagenet_tars.validation_members(val_tar, labels)
        train = imagenet_tars.train_members(train_tar, meter)
        names = sorted({member.folder for member in train})
        class_of = classes.match(set(labels_of_images), names, labels)
        validation = sorted(
            member._replace(folder=class_of[label])
            for member, label in zip(validation, labels_of_images, strict=True)
        )
        splits = {
            "train": _images_in_tar(train_tar, train, _ranks(names)),
            "validation": _images_in_tar(val_tar, validation, _ranks(names)),
        }
        self._write("imagenet", splits, names, meter)

    def from_files(self, layout: FileLayout, meter: Meter) -> None:
        """Writes ImageNet from a layout that has one image in each file."""
        splits = {
            split: images_in(files.store(_ranks(layout.classes)), files.names())
            for split, files in (("train", layout.train), ("validation", layout.validation))
        }
        self._require_room("imagenet", sum(images.size for images in splits.values()))
        self._write("imagenet", splits, layout.classes, meter)

    def from_shards(self, layout: ShardLayout, meter: Meter) -> None:
        """Writes ImageNet from raw files that each hold many images."""
        staged = self._stage("imagenet", layout, meter)
        train, validation = (
            {Observation(image.label, image.synset) for shard in shards for image in shard.images}
            for shards in staged.values()
        )
        if not (train and validation):
            raise UsageError(f"The train or the validation files in {layout.root} hold no images.")
        names, class_of = classes.resolve(
            train, validation, layout.root, stored_names=layout.class_names
        )
        splits = {
            split: imagenet_staging.images_of(shards, class_of.__getitem__, _ranks(names))
            for split, shards in staged.items()
        }
        self._write("imagenet", splits, names, meter)

    def v2_from_archive(self, archive: Path, scratch: Path, meter: Meter) -> None:
        """Writes ImageNet-v2, the test split. A gzipped archive is first unzipped in `scratch`."""
        with imagenet_tars.unzipped(archive, scratch) as tar:
            self._write_v2(_images_in_tar(tar, imagenet_tars.v2_members(tar), _V2_LABELS), meter)

    def v2_from_folder(self, folder: Location, meter: Meter) -> None:
        files = folders.class_folders(folder, None)
        _require_v2_labels(files.classes, folder)
        images = images_in(files.store(_V2_LABELS), files.names())
        self._require_room("imagenet_v2", images.size)
        self._write_v2(images, meter)

    def v2_from_shards(self, layout: ShardLayout, meter: Meter) -> None:
        (shards,) = self._stage("imagenet_v2", layout, meter).values()
        labels = {str(image.label) for shard in shards for image in shard.images}
        _require_v2_labels(labels, layout.root)
        self._write_v2(imagenet_staging.images_of(shards, str, _V2_LABELS), meter)

    def _scratch(self, name: str) -> Path:
        return self.root / f".{name}.staged"

    def _require_room(self, name: str, size: int) -> None:
        # Class folders are links to the staged files, so those two are not added up.
        sizes = [size_of(self._scratch(name)), self.written_bytes(name)]
        require_room({self.root: size - (sum(sizes) if self.as_records else max(sizes))})

    def _stage(self, name: str, layout: ShardLayout, meter: Meter) -> dict[str, list[StagedShard]]:
        copies_all = not (self.as_records and isinstance(layout.root, Path))
        is_held_twice = self.as_records and (copies_all or not READERS[layout.format].has_offsets)
        paths = (path for paths in layout.splits.values() for path in paths)
        size = sum(imagenet_staging.stamp_of(path)[0] for path in paths)
        self._require_room(name, 2 * size if is_held_twice else size)
        staging = Staging(layout=layout, scratch=self._scratch(name), copies_all=copies_all)
        return staging.run(self.threads, meter)

    def _write_v2(self, images: Images, meter: Meter) -> None:
        self._write("imagenet_v2", {"test": images}, list(_V2_LABELS), meter)

    def _write(
        self, name: str, splits: Mapping[str, Images], names: Sequence[str], meter: Meter
    ) -> None:
        for split, images in splits.items():
            _warn_of_oddities(split, images)
        scratch = self._scratch(name)
        if self.as_records:
            imagenet_shards.write(self.root, _RECORDS[name], splits, names, meter)
        else:
            for (split, images), folder in zip(splits.items(), self.outputs(name), strict=True):
                if not any(folder.glob("*")):
                    advance = meter(f"Unpacking {split}", len(images.names), "images")
                    ranked = names if split == "train" else []  # Only these folders set the labels.
                    imagenet_folders.write(folder, images, ranked, self.threads, advance, scratch)
        shutil.rmtree(scratch, ignore_errors=True)


def _ranks(names: Sequence[str]) -> dict[str, int]:
    return {name: rank for rank, name in enumerate(names)}


def _require_v2_labels(labels: Collection[str], origin: Location) -> None:
    if not labels or not _V2_LABELS.keys() >= set(labels):
        raise UsageError(f"{origin} is not ImageNet-v2, whose labels are numbers from 0 to 999.")


def _warn_of_oddities(split: str, images: Images) -> None:
    count = len(images.names)
    if count != EXAMPLES.get(split, count):
        message = "The %s split has %s images, not the published %s. Runs will be unofficial."
        logging.warning(message, split, f"{count:,}", f"{EXAMPLES[split]:,}")
    if repeats := count - len(set(images.names)):
        message = (
            "%s %s images have the name of another in their class. All are kept, so check that no "
            "raw file is there twice."
        )
        logging.warning(message, f"{repeats:,}", split)


def _images_in_tar(tar: Path, members: list[Member], labels: Mapping[str, int]) -> Images:
    """Returns images that are read straight from the tar file, so that packing needs no copy."""
    path = os.fsencode(tar)

    def fetch(indices: np.ndarray) -> list[EncodedImage]:
        rows = (members[index] for index in indices)
        return [EncodedImage(path, None, row.offset, row.size, labels[row.folder]) for row in rows]

    return Images(
        names=[f"{member.folder}/{member.name}".encode() for member in members],
        fetch=fetch,
        sizes=np.array([member.size for member in members], np.int64),
    )
