"""Converts fastMRI's HDF5 volumes, from their folders or straight from their archives."""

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
_MEND = "It must be a single-coil volume of the train or val set; get it again."


def find(folder: Path) -> list[Unit]:
    found = {split: _find_split(folder, split) for split in ARCHIVES}
    for split in (split for split, units in found.items() if any(found.values()) and not units):
        raise UsageError(
            f"{folder} has neither knee_singlecoil_{split}/ with .h5 files nor {ARCHIVES[split]}. "
            f"Put one there, or give both of --fastmri_knee_singlecoil_{{train,val}}_url."
        )
    return [*found["train"], *found["val"]]


def of_archive(split: str, path: Path) -> Unit:
    convert = functools.partial(_parts_of_archive, split, path)
    return Unit(name=split, files=[path], growth=0.8, convert=convert)


def check(splits: Entries) -> None:
    parts = [part for its in splits.values() for part in its]
    shapes = {part["file"]: tuple(part["arrays"]["targets"]["shape"][1:]) for part in parts}
    ((usual, _),) = collections.Counter(shapes.values()).most_common(1)
    for file, shape in ((file, shape) for file, shape in shapes.items() if shape != usual):
        split, _, stem = file.removesuffix(".bin").partition("-")
        raise UsageError(f"The {split} volume {stem}.h5 has images of {shape}, and others {usual}.")


def _find_split(folder: Path, split: str) -> list[Unit]:
    for place in (folder / f"knee_singlecoil_{split}", folder / f"singlecoil_{split}"):
        if names := list(filter(_VOLUME_NAME.fullmatch, names_in(place))):
            return [_of_file(split, place / name) for name in names]
    return [of_archive(split, path) for path in [folder / ARCHIVES[split]] if path.is_file()]


def _of_file(split: str, path: Path) -> Unit:
    def convert(advance: Advance) -> Iterator[NewPart]:
        with path.open("rb") as file:
            yield _part(split, path.name, file, path)
        advance(path.stat().st_size)

    return Unit(name=f"{split}-{path.name}", files=[path], growth=0.6, convert=convert)


def _parts_of_archive(split: str, path: Path, advance: Advance) -> Iterator[NewPart]:
    for name, content, origin in archives.stream(path, _VOLUME_NAME, _MAX_VOLUME_BYTES, advance):
        yield _part(split, name, io.BytesIO(content), origin)


def _part(split: str, name: str, file: IO[bytes], origin: object) -> NewPart:
    if not _SAFE_STEM.fullmatch(stem := name.removesuffix(".h5")):
        raise UsageError(f"{origin} must be named with letters, digits, '.', '-' and '_' alone.")
    kspace_SHW, targets_SHW, peak = _read(file, origin)
    columns = [fastmri_kspace.transformed_columns(its, targets_SHW.shape[1]) for its in kspace_SHW]
    arrays: Arrays
    if split == "train":
        arrays = {"columns": np.stack(columns), "targets": targets_SHW}
    else:
        uniforms = fastmri_kspace.eval_draws(kspace_SHW.shape[2])
        slices = [
            fastmri_kspace.example(*its, uniforms) for its in zip(columns, targets_SHW, strict=True)
        ]
        arrays = {name: np.stack([its[name] for its in slices]) for name in slices[0]}
    arrays["volume_max"] = np.full(len(columns), peak, np.float32)
    return NewPart(split, stem, arrays.items())


def _read(file: IO[bytes], origin: object) -> tuple[np.ndarray, np.ndarray, float]:
    import h5py

    def array(volume: Any, key: str, dtype: type[np.generic]) -> np.ndarray:
        if not isinstance(volume.get(key, getlink=True), h5py.HardLink):
            raise UsageError(f"{origin} has no dataset {key!r}, only {sorted(volume)}. {_MEND}")
        found = volume[key]
        fits = found.ndim == 3 and 0 < found.nbytes <= _MAX_VOLUME_BYTES
        if not fits or found.dtype.kind != np.dtype(dtype).kind:
            raise UsageError(f"{origin} has a {key!r} of {found.dtype} {found.shape}. {_MEND}")
        return found[()].astype(dtype, copy=False)

    try:
        with h5py.File(file) as volume:
            frequencies = array(volume, "kspace", np.complex64)
            targets = array(volume, "reconstruction_esc", np.float32)
            peak = float(volume.attrs.get("max", 0))
    except (OSError, KeyError, AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"{origin} cannot be read as HDF5: {error}. {_MEND}") from None
    if len(frequencies) != len(targets) or np.less(frequencies.shape, targets.shape).any():
        raise UsageError(f"{origin} has k-space {frequencies.shape} for images {targets.shape}.")
    is_sound = np.isfinite(frequencies).all((1, 2)) & np.isfinite(targets).all((1, 2))
    for number in np.flatnonzero(~(is_sound & frequencies.any((1, 2)) & np.isfinite(peak))):
        raise UsageError(f"{origin}, slice {number}: it is empty, or not finite. {_MEND}")
    return frequencies, targets, peak
