"""Reads fastMRI's single-coil knee scans, in which a part is a volume and a row is a slice."""

from collections.abc import Sequence

import numpy as np

from algoperf.data.datasets import fastmri_kspace
from algoperf.data.formats.tables import MemoryPart, Part, RowTable, open_prepared
from algoperf.data.options import DataOptions
from algoperf.data.pipeline import rng
from algoperf.data.source import Arrays, Load, Splits
from algoperf.errors import UsageError

IMAGE_SIZE = 320
TRAIN_SLICES, VALIDATION_SLICES, TEST_SLICES = 34_742, 3554, 3581

_VALIDATION_VOLUMES = 100
_FAKE_SLICES = 16
_IMAGES, _NUMBERS = ("inputs", "targets"), ("mean", "std", "volume_max")


class FastMriSource(RowTable):
    """Slices that are stored as finished examples, as those of validation and test are.

    Images that are larger than `image_size` are cropped to their centre.
    """

    def __init__(self, parts: Sequence[Part], image_size: int) -> None:
        super().__init__(parts)
        stored_shape = parts[0].shapes["targets"][1:]
        shape = tuple(min(side, image_size) for side in stored_shape)
        self._crop = tuple(map(fastmri_kspace.central, stored_shape, shape))
        shapes = dict.fromkeys(_IMAGES, shape) | dict.fromkeys(_NUMBERS, ())
        self.fields = {
            name: (field_shape, np.dtype(np.float32)) for name, field_shape in shapes.items()
        }

    def load(self, arrays: Arrays, rows: slice, seeds: np.ndarray | None, out: Arrays) -> None:
        for name, array in arrays.items():
            out[name][:] = array[rows, *self._crop] if name in _IMAGES else array[rows]


class FastMriTrainSource(FastMriSource):
    """Training slices, which are undersampled with a random mask as they are loaded.

    The masks depend on the trial's seed, so a part cannot store finished inputs. It stores the
    result of `fastmri_kspace.transformed_columns`.
    """

    needs_decoding = True

    def plan(self, indices: np.ndarray, seeds: np.ndarray | None) -> Load:
        if seeds is None:  # An eval of the train split uses the same random masks every time.
            parts, rows = self.locate(indices)
            seeds = rng.hashes(rng.hashes(rng.derive_seed("eval_train masks"), parts), rows)
        return super().plan(indices, seeds)

    def load(self, arrays: Arrays, rows: slice, seeds: np.ndarray | None, out: Arrays) -> None:
        assert seeds is not None
        columns, targets = arrays["columns"][rows], arrays["targets"][rows]
        uniforms = rng.uniforms(seeds, columns.shape[1])
        for row, arguments in enumerate(zip(columns, targets, uniforms, strict=True)):
            for name, value in fastmri_kspace.example(*arguments).items():
                out[name][row] = value[self._crop] if name in _IMAGES else value
        out["volume_max"][:] = arrays["volume_max"][rows]


def open_fastmri(data: DataOptions, image_size: int, smallest: int) -> Splits:
    """Opens the splits. The first 100 held-out volumes are validation, and the rest are test.

    `smallest` is the shortest side of an image that the model can take.
    """
    arrays = {"train": {"columns", "targets", "volume_max"}, "val": {*_IMAGES, *_NUMBERS}}
    prepared = open_prepared(data, "fastmri", arrays)
    held_out = prepared.splits["val"]
    # A smaller set of volumes is cut in half, which is close to the full set's proportion.
    cut = _VALIDATION_VOLUMES if len(held_out) > _VALIDATION_VOLUMES else -(-len(held_out) // 2)
    shape = held_out[0].shapes["targets"][1:]
    if min(shape) < smallest:
        raise UsageError(
            f"The images in {prepared.folder} are {shape[0]} x {shape[1]}, and this model needs "
            f"{smallest} x {smallest}. Lower num_pool_layers in --workload_config."
        )
    remarks = []
    if shape != (IMAGE_SIZE, IMAGE_SIZE):
        remarks.append(f"the images are {shape[0]} x {shape[1]}")
    train = FastMriTrainSource(prepared.splits["train"], image_size)
    test = FastMriSource(held_out[cut:], image_size) if held_out[cut:] else None
    return prepared.as_splits(train, FastMriSource(held_out[:cut], image_size), test, *remarks)


def fake_fastmri(split: str, count: int, image_size: int) -> FastMriSource:
    """Returns a source of `count` slices of noise, for --fake_data."""
    arrays: Arrays = {name: np.ones(_FAKE_SLICES, np.float32) for name in _NUMBERS}
    for name in _IMAGES:
        seeds = rng.hashes(rng.derive_seed("fake", split, name), np.arange(_FAKE_SLICES))
        noise = 2 * rng.uniforms(seeds, image_size**2).astype(np.float32) - 1
        arrays[name] = noise.reshape(-1, image_size, image_size)
    return FastMriSource([MemoryPart(_FAKE_SLICES, arrays)], image_size).repeated_to(count)
