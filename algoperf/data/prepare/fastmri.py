"""Converts fastMRI's HDF5 volumes, from their folders or straight from their archives.

In the names of arrays, S counts a volume's slices, H its rows and W its columns.
"""

import collections
import functools
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from algoperf.data.datasets import fastmri, fastmri_kspace
from algoperf.data.prepare import archives
from algoperf.data.prepare.common import Advance
from algoperf.data.prepare.tables import Entries, NewPart, Unit
from algoperf.data.source import Arrays
from algoperf.errors import UsageError
from algoperf.storage.paths import names_in

ARCHIVES = {split: f"knee_singlecoil_{split}.tar.xz" for split in ("train", "val")}
ROWS = {"train": fastmri.TRAIN_SLICES, "val": fastmri.VALIDATION_SLICES + fastmri.TEST_SLICES}

_VOLUME_NAME = re.compile(r"[^._][^/]*\.h5")
_SAFE_STEM = re.compile(r"\w[\w.-]{0,100}", re.ASCII)
_MAX_VOLUME_BYTES = 2 << 30
_ADVICE = "It must be a single-coil volume of the train or val set; get it again."


def find(folder: Path) -> list[Unit]:
    """Returns the units of work for both splits in a folder, or [] if it has neither."""
    units = {split: _find_split(folder, split) for split in ARCHIVES}
    for split in ARCHIVES:
        if any(units.values()) and not units[split]:
            raise UsageError(
                f"{folder} has neither knee_singlecoil_{split}/ with .h5 files nor "
                f"{ARCHIVES[split]}. Put one there, or give both of "
                "--fastmri_knee_singlecoil_{train,val}_url."
            )
    return [*units["train"], *units["val"]]


def from_archive(split: str, path: Path) -> Unit:
    """Returns one unit of work that converts all the volumes in a split's archive."""
    convert = functools.partial(_parts_of_archive, split, path)
    return Unit(name=split, files=[path], growth=0.8, convert=convert)


def check(splits: Entries) -> None:
    """Refuses a volume whose images differ in size from those of most volumes."""
    parts = [part for split_parts in splits.values() for part in split_parts]
    shapes = {part["file"]: tuple(part["arrays"]["targets"]["shape"][1:]) for part in parts}
    ((usual_shape, _),) = collections.Counter(shapes.values()).most_common(1)
    for file, shape in shapes.items():
        if shape != usual_shape:
            split, _, stem = file.removesuffix(".bin").partition("-")
            raise UsageError(
                f"The {split} volume {stem}.h5 has images of {shape}, but most volumes have "
                f"{usual_shape}. {_ADVICE}"
            )


def _find_split(folder: Path, split: str) -> list[Unit]:
    """Returns a unit for each of a split's unpacked volumes, or else one for its archive."""
    for candidate in (folder / f"knee_singlecoil_{split}", folder / f"singlecoil_{split}"):
        if names := list(filter(_VOLUME_NAME.fullmatch, names_in(candidate))):
            return [_from_file(split, candidate / name) for name in names]
    archive = folder / ARCHIVES[split]
    return [from_archive(split, archive)] if archive.is_file() else []


def _from_file(split: str, path: Path) -> Unit:
    def convert(advance: Advance) -> Iterator[NewPart]:
        with path.open("rb") as file:
            yield _part(split, path.name, file, path)
        advance(path.stat().st_size)

    return Unit(name=f"{split}-{path.name}", files=[path], growth=0.6, convert=convert)


def _parts_of_archive(split: str, path: Path, advance: Advance) -> Iterator[NewPart]:
    for name, content, origin in archives.stream(path, _VOLUME_NAME, _MAX_VOLUME_BYTES, advance):
        yield _part(split, name, io.BytesIO(content), origin)


def _part(split: str, name: str, file: IO[bytes], origin: object) -> NewPart:
    """Converts one volume to one part.

    Training slices keep their columns, to be masked anew each time. Eval slices are masked now.
    """
    if not _SAFE_STEM.fullmatch(stem := name.removesuffix(".h5")):
        raise UsageError(f"{origin} must be named with letters, digits, '.', '-' and '_' alone.")
    kspace_SHW, targets_SHW, peak = _read(file, origin)
    columns = [
        fastmri_kspace.transformed_columns(kspace_HW, targets_SHW.shape[1])
        for kspace_HW in kspace_SHW
    ]
    arrays: Arrays
    if split == "train":
        arrays = {"columns": np.stack(columns), "targets": targets_SHW}
    else:
        uniforms = fastmri_kspace.eval_draws(kspace_SHW.shape[2])
        slices = [
            fastmri_kspace.example(slice_columns, target_HW, uniforms)
            for slice_columns, target_HW in zip(columns, targets_SHW, strict=True)
        ]
        arrays = {name: np.stack([example[name] for example in slices]) for name in slices[0]}
    arrays["volume_max"] = np.full(len(columns), peak, np.float32)
    return NewPart(split, stem, arrays.items())


def _read(file: IO[bytes], origin: object) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns a volume's k-space, its target images and its `max` attribute, all checked."""
    import h5py

    def array(volume: Any, key: str, dtype: type[np.generic]) -> np.ndarray:
        if not isinstance(volume.get(key, getlink=True), h5py.HardLink):
            raise UsageError(f"{origin} has no dataset {key!r}, only {sorted(volume)}. {_ADVICE}")
        dataset = volume[key]
        fits = dataset.ndim == 3 and 0 < dataset.nbytes <= _MAX_VOLUME_BYTES
        if not fits or dataset.dtype.kind != np.dtype(dtype).kind:
            raise UsageError(
                f"{origin} has a {key!r} of {dataset.dtype} {dataset.shape}. {_ADVICE}"
            )
        return dataset[()].astype(dtype, copy=False)

    try:
        with h5py.File(file) as volume:
            kspace = array(volume, "kspace", np.complex64)
            targets = array(volume, "reconstruction_esc", np.float32)
            peak = float(volume.attrs.get("max", 0))
    except (OSError, KeyError, AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"{origin} cannot be read as HDF5: {error}. {_ADVICE}") from None
    if len(kspace) != len(targets) or np.less(kspace.shape, targets.shape).any():
        raise UsageError(
            f"{origin} has k-space {kspace.shape}, which is too small for its images or has "
            f"another number of slices: they are {targets.shape}. {_ADVICE}"
        )
    is_finite = np.isfinite(kspace).all((1, 2)) & np.isfinite(targets).all((1, 2))
    is_usable = is_finite & kspace.any((1, 2)) & np.isfinite(peak)
    if not is_usable.all():
        number = np.argmin(is_usable)
        raise UsageError(f"{origin}, slice {number}: it is empty, or not finite. {_ADVICE}")
    return kspace, targets, peak
