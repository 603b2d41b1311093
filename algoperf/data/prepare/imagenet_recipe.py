"""Chooses the raw files of ImageNet and ImageNet-v2 for `data prepare`, and converts them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from absl import logging

from algoperf.data.datasets.imagenet import V2_FOLDER, V2_RECORDS, v2_folder
from algoperf.data.formats import tfds
from algoperf.data.layouts import detect, shards
from algoperf.data.layouts.detect import TRAIN_TAR, VAL_TAR, Layout, NotImageNetError, TarLayout
from algoperf.data.layouts.files import FileLayout
from algoperf.data.layouts.folders import UnlabelledError
from algoperf.data.layouts.label_files import KAGGLE_FILE
from algoperf.data.layouts.shards import ShardLayout
from algoperf.data.prepare.common import Meter
from algoperf.data.prepare.download import File
from algoperf.data.prepare.imagenet import ImageNet
from algoperf.data.prepare.imagenet_readers import READERS
from algoperf.data.prepare.request import PrepareRequest
from algoperf.errors import UsageError, require_packages
from algoperf.storage.paths import Location, require_folder

LABELS = "validation_labels.txt"
V2_TAR = "imagenetv2-matched-frequency.tar.gz"

# This describes a file of files.toml, from its group, its name and any path where it already is.
DescribeFile = Callable[[str, str, Path | None], File]


@dataclass(frozen=True)
class Plan:
    """The work for one data set: to download or verify `files`, and then to call `convert`."""

    files: list[File]
    convert: Callable[[Meter], None]


class ImageNetRecipe:
    """Plans the preparation of ImageNet and of ImageNet-v2, and refuses what cannot work."""

    def __init__(self, request: PrepareRequest, describe: DescribeFile) -> None:
        self.writer = ImageNet(request.imagenet_dir, request.as_records, request.threads)
        self._request = request
        self._describe = describe
        self._raw_roots: list[Location] = [request.raw_dir] if request.raw_dir else []

    def imagenet(self) -> Plan:
        """Plans ImageNet from the user's links, or else from a layout in --raw_dir or on disk."""
        request = self._request
        if request.sources.get(TRAIN_TAR) or request.sources.get(VAL_TAR):
            return self._from_tars()
        if request.raw_dir:
            require_folder(request.raw_dir, "--raw_dir")
            try:
                return self._from_raw_dir(request.raw_dir)
            except NotImageNetError as error:
                try:
                    plan = self._from_tars()
                except UsageError:
                    raise error from None
                if "imagenet" in request.optional or plan.files[0].path.exists():
                    return plan
                raise
        try:
            return self._from_tars()
        except UsageError as error:
            if not (folder := request.data_dir / "imagenet").is_dir():
                raise
            try:
                return self._from_raw_dir(folder)
            except NotImageNetError:
                raise error from None

    def v2(self) -> Plan:
        """Plans ImageNet-v2 from the user's link, or else from --raw_dir or its public address."""
        roots = [] if self._request.sources.get(V2_TAR) else self._raw_roots
        for root in roots:
            if folder := v2_folder(root) or (root if root.name == V2_FOLDER else None):
                return Plan([], functools.partial(self.writer.v2_from_folder, folder))
            if dataset := tfds.find(root, V2_RECORDS):
                layout = _checked(shards.from_tfds(dataset, ["test"]))
                return Plan([], functools.partial(self.writer.v2_from_shards, layout))
        file = self._file("imagenet_v2", V2_TAR)
        scratch = self._request.temp_dir
        return Plan([file], functools.partial(self.writer.v2_from_archive, file.path, scratch))

    def _from_tars(self) -> Plan:
        files = [self._file("imagenet", name) for name in (TRAIN_TAR, VAL_TAR)]
        files.append(self._file("imagenet_labels", LABELS, KAGGLE_FILE))
        train, val, labels = (file.path for file in files)
        return Plan(files, lambda meter: self.writer.from_tars(train, val, labels, meter=meter))

    def _from_raw_dir(self, raw_dir: Location) -> Plan:
        """Plans the conversion of whatever layout a folder has."""
        find = functools.partial(detect.for_converting, raw_dir, self._request.imagenet_labels)
        labels = (
            self._file("imagenet_labels", LABELS) if self._request.sources.get(LABELS) else None
        )
        try:
            layout = find(labels.path if labels and labels.path.exists() else None)
        except UnlabelledError as error:
            labels = labels or self._published_labels(error)
        else:
            self._raw_roots += [layout.root]
            if isinstance(layout, TarLayout):
                if not isinstance(layout.root, Path):
                    raise UsageError(f"Copy {layout.name} from {layout.root} to a local disk.")
                return self._from_tars()
            if isinstance(layout, ShardLayout):
                _checked(layout)
            if not labels or labels.path.exists():
                return Plan([], functools.partial(self._convert, layout))
        path = labels.path
        return Plan([labels], lambda meter: self._convert(find(path), meter))

    def _published_labels(self, error: UnlabelledError) -> File:
        """Returns the published list of labels, or refuses if it cannot fit or cannot be had."""
        advice = f"{error} Or name such a file in --imagenet_val_labels"
        if not error.has_published_names:
            raise UsageError(f"{advice}.")
        try:
            file = self._file("imagenet_labels", LABELS)
        except UsageError:
            raise UsageError(
                f"{advice}, or drop --skip_download to get the published one."
            ) from None
        message = (
            "No file labels the images in %s, so the published list is used. To use another, name "
            "it in --imagenet_val_labels."
        )
        logging.info(message, error.folder)
        return file

    def _convert(self, layout: Layout, meter: Meter) -> None:
        logging.info("Converting %s in %s.", layout.name, layout.root)
        if isinstance(layout, FileLayout):
            self.writer.from_files(layout, meter)
        else:
            assert isinstance(layout, ShardLayout)
            self.writer.from_shards(layout, meter)

    def _file(self, group: str, name: str, *other_names: str) -> File:
        """Describes a published file. A copy among the raw files is preferred to a download."""
        roots = [] if self._request.sources.get(name) else self._raw_roots
        paths = (root / n for root in roots if isinstance(root, Path) for n in (name, *other_names))
        return self._describe(group, name, next(filter(Path.is_file, paths), None))


def _checked(layout: ShardLayout) -> ShardLayout:
    layout.require_whole()
    require_packages(f"Converting {layout.name}", *READERS[layout.format].packages)
    return layout
