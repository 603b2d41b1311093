"""A source of image files, decoded with Pillow."""

import functools
import os
from collections.abc import Sequence

import numpy as np
from PIL import Image

from algoperf.data import draws
from algoperf.data.source import Arrays, Load, Source
from algoperf.data.transforms import PhotoTransform
from algoperf.errors import UsageError

# Content decides among these, not the name. Others stay off: Pillow hands EPS to an interpreter.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP")


class PhotoSource(Source):
    needs_decoding = True

    def __init__(
        self, root: str, names: Sequence[str], labels: Sequence[int], transform: PhotoTransform
    ) -> None:
        self._root = root
        # An array, because the garbage collector would walk a list of a million names.
        self._names = np.array([os.fsencode(name) for name in names])
        self._labels = np.array(labels, np.int32)
        self._transform = transform
        self.fields = {
            "inputs": ((transform.crop_size, transform.crop_size, 3), np.dtype(np.uint8)),
            "targets": ((), np.dtype(np.int32)),
        }

    def __len__(self) -> int:
        return len(self._labels)

    def plan(self, indices: np.ndarray, seeds: np.ndarray | None) -> Load:
        paths = [os.path.join(self._root, os.fsdecode(name)) for name in self._names[indices]]
        return functools.partial(_load, paths, self._labels[indices], seeds, self._transform)


def _load(
    paths: list[str],
    labels: np.ndarray,
    seeds: np.ndarray | None,
    transform: PhotoTransform,
    out: Arrays,
) -> None:
    out["targets"][:] = labels
    uniforms = None if seeds is None else draws.uniforms(seeds, transform.DRAWS).tolist()
    for row, path in enumerate(paths):
        try:
            # EXIF orientation and colour profiles are ignored, as in the benchmark.
            with Image.open(path, formats=_FORMATS) as file:
                image = file if file.mode in ("RGB", "L") else file.convert("RGB")
                if uniforms is None:
                    out["inputs"][row] = transform.for_eval(image)
                else:
                    out["inputs"][row] = transform.for_training(image, uniforms[row])
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise UsageError(
                f"The image {path} cannot be read: {error}. Restore or remove the file."
            ) from None
