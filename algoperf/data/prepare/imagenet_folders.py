"""Writes images into class folders, with their bytes unchanged."""

import collections
import contextlib
import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from algoperf.data.images import encoded, listing
from algoperf.data.images.encoded import EncodedImage
from algoperf.data.prepare.common import Advance
from algoperf.data.prepare.imagenet_shards import Images
from algoperf.storage.files import draft_of, remove

_IMAGES_AT_ONCE = 64
_MAX_NAME_BYTES = 220
# A bucket has no empty folders, so without this a copy would lose a class and shift the labels.
_PLACEHOLDER = "no-images.txt"


def write(
    folder: Path,
    images: Images,
    classes: Sequence[str],
    threads: int,
    advance: Advance,
    scratch: Path,
) -> None:
    """Writes one split, and keeps the images that an earlier try wrote.

    Each of `classes` gets a folder, even if it has no images. An image that is a file in `scratch`
    is linked, and so takes no more room. The split's folder gets its name only when it is complete,
    so that no run trains on a part of it.
    """
    draft, paths, staged = draft_of(folder), _unique_paths(images.names), os.fsencode(f"{scratch}/")
    names = collections.defaultdict(set, {name: set[str]() for name in classes})
    for path in paths:
        names[os.path.dirname(path)].add(os.path.basename(path))
    _prepare_draft(draft, names)

    def write_some(indices: np.ndarray) -> int:
        for index, image in zip(indices, images.fetch(indices), strict=True):
            _write_image(draft / paths[index], image, image.path.startswith(staged))
        return len(indices)

    # Links cost little, so they are all made again.
    is_linking, pairs = scratch.exists(), zip(paths, images.sizes, strict=True)
    missing = np.flatnonzero([is_linking or not _has_size(draft / p, size) for p, size in pairs])
    advance(len(paths) - len(missing))
    groups = np.split(missing, range(_IMAGES_AT_ONCE, len(missing), _IMAGES_AT_ONCE))
    with ThreadPoolExecutor(threads) as pool:
        for count in pool.map(write_some, groups):
            advance(count)
    draft.replace(folder)


def _unique_paths(names: Sequence[bytes]) -> list[str]:
    """Returns a path for each image that a run will list, and that no other image has."""
    paths, taken, copies = [], set(), collections.Counter[str]()
    for index, name in enumerate(map(os.fsdecode, names)):
        class_name, _, file = name.partition("/")
        if not file.isprintable() or file[0] == "." or len(file.encode()) > _MAX_NAME_BYTES:
            file = f"{index:07}"
        stem, suffix = os.path.splitext(file if listing.is_image(file) else f"{file}.JPEG")
        path = f"{class_name}/{stem}{suffix}"
        while path.lower() in taken:  # Some file systems ignore case.
            copies[name] += 1
            path = f"{class_name}/{stem}~{copies[name]}{suffix}"
        taken.add(path.lower())
        paths.append(path)
    return paths


def _prepare_draft(draft: Path, names: Mapping[str, Collection[str]]) -> None:
    """Makes the class folders, and deletes whatever an earlier try wrote from other raw files."""
    draft.mkdir(parents=True, exist_ok=True)
    for stale in set(os.listdir(draft)).difference(names):
        remove(draft / stale)
    for class_name, files in names.items():
        (draft / class_name).mkdir(exist_ok=True)
        for stale in set(os.listdir(draft / class_name)).difference(files):
            remove(draft / class_name / stale)
        if not files:
            text = "This class has no images. Its folder keeps the labels of the later classes.\n"
            (draft / class_name / _PLACEHOLDER).write_text(text)


def _has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def _write_image(path: Path, image: EncodedImage, may_link: bool) -> None:
    path.unlink(missing_ok=True)
    if may_link:
        with contextlib.suppress(OSError):  # Some file systems have no hard links.
            os.link(image.path, path)
            return
    try:
        content, _ = image.read()
    except encoded.READ_ERRORS as error:
        raise image.error(error) from None
    path.write_bytes(content)
