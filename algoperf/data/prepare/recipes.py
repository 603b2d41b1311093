"""Carries out `algoperf data prepare`: it finds or downloads raw files, and converts them."""

import collections
import os
import re
from pathlib import Path

from absl import logging

from algoperf.data.datasets import cifar
from algoperf.data.formats import idx
from algoperf.data.formats.tables import FOLDER
from algoperf.data.layouts.detect import TRAIN_TAR, VAL_TAR
from algoperf.data.prepare import common, fastmri, hub, tables
from algoperf.data.prepare.common import Meter, locked, require_room, require_unlocked
from algoperf.data.prepare.conversions import CONVERSIONS
from algoperf.data.prepare.download import File, is_link
from algoperf.data.prepare.imagenet_recipe import LABELS as LABELS
from algoperf.data.prepare.imagenet_recipe import V2_TAR, ImageNetRecipe, Plan
from algoperf.data.prepare.request import PrepareRequest
from algoperf.errors import UsageError, require_file, require_folder, require_packages
from algoperf.user_files import read_text

DATASETS = ("mnist", "fashion_mnist", "cifar", "imagenet", "imagenet_v2", *CONVERSIONS)

# These files need a personal link. Each entry says where to get it, and which flag takes it.
_LINKS = {
    TRAIN_TAR: "image-net.org in --imagenet_train_url, name another copy of ImageNet in --raw_dir",
    VAL_TAR: "image-net.org in --imagenet_val_url",
    **{
        name: f"fastmri.med.nyu.edu in --fastmri_knee_singlecoil_{split}_url"
        for split, name in fastmri.ARCHIVES.items()
    },
}


class Preparation:
    """Plans the work for a request when it is built, and does that work in `run`.

    Planning checks the raw files, the packages and the disk space, so that mistakes are reported
    before any long download starts.
    """

    def __init__(self, request: PrepareRequest) -> None:
        self._request = request
        if any("imagenet" in name for name in request.datasets):
            require_unlocked(request.data_dir / "imagenet")
        self._imagenet = ImageNetRecipe(request, self._file)
        self._imagenet_plans: dict[str, Plan] = {}
        self._published = common.published_files()
        self._checksums = _read_checksums(request.checksums) if request.checksums else {}
        self._units: dict[str, list[tables.Unit]] = {}
        self._tokenizer_files: dict[str, list[Path]] = {}
        self._skipped_datasets: list[str] = []
        self._files = {
            name: self._plan(name) for name in request.datasets if not self._is_done(name)
        }
        self._check_room()

    def run(self, meter: Meter) -> dict[str, Path]:
        """Prepares every data set, and returns the --data_dir to use for each one."""
        for name, files in self._files.items():
            if "imagenet" in name:
                self._prepare_imagenet(name, meter)
                continue
            for file in files:
                file.get(meter)
            paths = [file.path for file in files]
            if name in CONVERSIONS:
                self._convert(name, paths, meter)
            elif name == "cifar":
                cifar.read_cifar(paths[0].parent)
            else:
                for prefix in ("train", "t10k"):
                    idx.read_examples(paths[0].parent, prefix)
        request = self._request
        return {
            name: request.imagenet_dir if "imagenet" in name else request.data_dir
            for name in request.datasets
            if name not in self._skipped_datasets
        }

    def downloads(self) -> list[Path]:
        """Returns the downloaded archives that no run needs, which the user may delete."""
        files = (
            file
            for name, dataset_files in self._files.items()
            if "imagenet" in name or name in CONVERSIONS
            for file in dataset_files
        )
        return [
            file.path for file in files if file.url and file.path.parent == self._request.temp_dir
        ]

    def _is_done(self, name: str) -> bool:
        """Returns whether a data set is already prepared, and tells the user if it is."""
        if name in CONVERSIONS and tables.is_whole(folder := self._prepared_folder(name)):
            message = "%s is already in %s, and is left as it is. To remake it, delete that folder."
            logging.info(message, name, folder)
            if self._request.raw_dir or self._has_user_source(name):
                logging.warning("%s is already prepared, so your raw files are not read.", name)
            return True
        # The small data sets are never done: runs read their downloads, which are verified again.
        is_done = "imagenet" in name and self._imagenet.writer.is_done(name)
        if is_done and name == "imagenet" and self._request.raw_dir:
            logging.warning("%s is already prepared, so your raw files are not read.", name)
        return is_done

    def _plan(self, name: str) -> list[File]:
        """Plans a data set, and returns the files to download or verify for it."""
        if name in CONVERSIONS:
            return self._files_to_convert(name)
        if "imagenet" not in name:
            return self._files_of(name)
        if self._may_do_without(name):
            return []  # It is planned later, so that its server cannot hold up the conversion.
        plan = self._imagenet.imagenet() if name == "imagenet" else self._imagenet.v2()
        self._imagenet_plans[name] = plan
        return plan.files

    def _may_do_without(self, name: str) -> bool:
        """Tells whether this is ImageNet-v2, and is wanted only along with the user's raw files."""
        request = self._request
        is_implied = name == "imagenet_v2" and name in request.optional
        return is_implied and bool(request.raw_dir) and not request.sources.get(V2_TAR)

    def _prepare_imagenet(self, name: str, meter: Meter) -> None:
        # The lock is for both layouts, since they share their downloads.
        with locked(self._request.data_dir / "imagenet"):
            if self._is_done(name):  # Another command has done it since this one began.
                return
            try:
                plan = self._imagenet_plans.get(name) or self._imagenet.v2()
                for file in plan.files:
                    file.get(meter)
                plan.convert(meter)
                self._files[name] = plan.files
            except (UsageError, OSError) as error:
                if not self._may_do_without(name):
                    raise
                message = (
                    "ImageNet is ready, but without ImageNet-v2, so runs will have no test split "
                    "and be unofficial. To add it, run this command again once this is mended: %s"
                )
                logging.warning(message, error)
                self._skipped_datasets.append(name)

    def _prepared_folder(self, name: str) -> Path:
        return self._request.data_dir / name / FOLDER

    def _has_user_source(self, name: str) -> bool:
        """Returns whether the user gave a link or a path for any of a data set's files."""
        files = self._published.get(name, {"files": ()})["files"]
        return any(self._request.sources.get(file) for file in files)

    def _files_to_convert(self, name: str) -> list[File]:
        """Plans the conversion of a data set, and returns the files to download or verify first.

        If the raw files are already on disk, it also records their units of work.
        """
        request, conversion = self._request, CONVERSIONS[name]
        folders = [request.data_dir / name, request.temp_dir / name, request.data_dir]
        if request.raw_dir:
            if not isinstance(request.raw_dir, Path):
                raise UsageError(f"--raw_dir must be a local folder for {name}, and not a URL.")
            require_folder(request.raw_dir, "--raw_dir")
            folders = [request.raw_dir / name, request.raw_dir]
        published = self._published.get(name, {"files": ()})
        has_user_source = self._has_user_source(name)
        tokenizer_files = (
            self._published[conversion.tokenizer_group]["files"]
            if conversion.tokenizer_group
            else ()
        )
        paths = self._tokenizer_files[name] = [
            self._locate(conversion.tokenizer_group, file)[0] for file in tokenizer_files
        ]
        units_by_folder = (conversion.find(folder, *paths) for folder in folders)
        units = [] if has_user_source else next(filter(None, units_by_folder), [])
        if units and not request.raw_dir and hub.holds(request.temp_dir, name, units[0].files[0]):
            units = []  # These are our own downloads, of which some may still be missing.
        is_downloaded = any((request.temp_dir / file).exists() for file in published["files"])
        # With --all, a public data set that is not in --raw_dir is downloaded instead.
        must_be_local = conversion.advice or (request.raw_dir and name not in request.optional)
        if not (units or has_user_source or is_downloaded) and must_be_local:
            advice = conversion.advice or "Put them there"
            problem = f"{folders[-1 if request.raw_dir else 0]} has no raw files of {name}."
            if name not in request.optional:
                raise UsageError(
                    f"{problem} {advice}, or name their folder in --raw_dir. docs/data.md has the "
                    "names and the forms that are read."
                )
            logging.warning("%s That data set is skipped.", problem)
            self._skipped_datasets.append(name)
            return []
        require_packages(f"Preparing {name}", conversion.package)
        self._units[name] = units
        needs_tokenizer = not units or any(path in unit.files for unit in units for path in paths)
        raw_paths = dict.fromkeys(path for unit in units for path in unit.files)
        files = [
            self._file(name, path.name, path)
            for path in raw_paths
            if path.name in published["files"]
        ]
        files = files if units else self._files_of(name)
        files += [
            self._file(conversion.tokenizer_group, file)
            for file in tokenizer_files
            if needs_tokenizer
        ]
        return hub.pin(files, request.temp_dir)

    def _convert(self, name: str, archives: list[Path], meter: Meter) -> None:
        """Converts a data set to tables, from the planned units or from the downloaded archives."""
        conversion, threads = CONVERSIONS[name], self._request.threads
        units, tokenizer_files = self._units.get(name), self._tokenizer_files.get(name, [])
        archives = [path for path in archives if path not in tokenizer_files]
        if not units and archives and conversion.from_archives:
            units = conversion.from_archives(archives, *tokenizer_files)
        if not units:
            return
        reasons = conversion.unofficial([path for unit in units for path in unit.files])
        for reason in reasons:
            logging.warning("Runs will be unofficial: %s.", reason)
        folder, second_stage = self._prepared_folder(name), conversion.second_stage
        sources = hub.snapshots(self._files[name])
        tables.write(
            folder, name, units, conversion.inspect, threads, meter, second_stage, reasons, sources
        )

    def _files_of(self, name: str) -> list[File]:
        """Returns all of a data set's published files."""
        return [self._file(name, file) for file in self._published[name]["files"]]

    def _locate(self, group: str, name: str) -> tuple[Path, str | None]:
        """Returns the path where a file is or will be, and its URL if it has one."""
        request, published = self._request, self._published[group]
        user_source = request.sources.get(name)
        site = published["files"][name].get("url") or published.get("url")
        url = user_source or (site and site + name)
        if request.mirror and not user_source:
            url = f"{request.mirror.rstrip('/')}/{group}/{name}"
        if "folder" in published:
            candidates = [request.data_dir / published["folder"] / name]
        else:
            folders = (
                request.temp_dir,
                request.imagenet_dir,
                request.data_dir / "imagenet",
                request.data_dir,
            )
            candidates = [folder / name for folder in folders]
        path = next((candidate for candidate in candidates if candidate.exists()), candidates[0])
        if user_source and not is_link(user_source):
            path, url = Path(os.path.expanduser(user_source.removeprefix("file://"))), None
            require_file(path, f"The file for {name},")
        return path, url

    def _file(self, group: str, name: str, local_path: Path | None = None) -> File:
        """Describes one file of a group in files.toml, and refuses if it cannot be had."""
        request, (path, url) = (
            self._request,
            (local_path, None) if local_path else self._locate(group, name),
        )
        user_source, figures = request.sources.get(name), self._published[group]["files"][name]
        if not path.exists() and (request.skip_download or not url):
            advice = "Drop --skip_download" if url else f"Give your link from {_LINKS[name]}"
            if group == "gpt2":
                advice += ", name your copy in --finewebedu_tokenizer_url"
            raise UsageError(f"{name} is needed. {advice}, or put the file at {path}.")
        if user_source and url and path.exists():
            message = "%s is already there, so your link is not used. To use it, delete that file."
            logging.warning(message, path)
        user_checksum = self._checksums.get(f"{group}/{name}") or self._checksums.get(name)
        return File(
            path=path,
            url=url,
            checksum=user_checksum or figures["checksum"],
            size=figures.get("size"),
            must_match=bool(user_checksum) or not (path.exists() or user_source or request.mirror),
            is_personal=bool(user_source),
        )

    def _check_room(self) -> None:
        """Refuses to start if the downloads and the unpacked ImageNet would not fit on disk."""
        needs: dict[Path, int] = collections.Counter()
        for name, files in self._files.items():
            sizes = [file.full_size() for file in files]
            for file, size in zip(files, sizes, strict=True):
                needs[file.path.parent] += max(0, size - file.bytes_on_disk())
            if "imagenet" in name:
                written_bytes = self._imagenet.writer.written_bytes(name)
                needs[self._request.imagenet_dir] += max(0, sum(sizes) - written_bytes)
        require_room(needs)


def _read_checksums(path: Path) -> dict[str, str]:
    """Returns the checksums by file name, from a file in the format of sha256sum or md5sum."""
    checksums = {}
    for number, line in enumerate(read_text(path, "--checksums").splitlines(), 1):
        if match := re.fullmatch(r"\s*([0-9a-fA-F]{64}|[0-9a-fA-F]{32})\s+\*?(.*?)\s*", line):
            group, name = Path(match[2]).parent.name, Path(match[2]).name
            key = f"{group}/{name}" if group in DATASETS else name
            checksums[key] = match[1].lower()
        elif line.strip() and not line.lstrip().startswith("#"):
            raise UsageError(
                f"--checksums {path}, line {number}: write a checksum, and a file name."
            )
    if not checksums:
        raise UsageError(f"--checksums {path} lists no file.")
    return checksums
