"""Generates JPEGs in ImageNet's layout, so that the real input pipeline can run with no data set.

Each class is a colour, which a model can learn in a few steps.
"""

import os
from pathlib import Path

import numpy as np
from PIL import Image

_COLOURS = (200, 60, 60), (60, 200, 60), (60, 60, 200), (200, 200, 60)
CLASSES = len(_COLOURS)
_DISTINCT_IMAGES = 8  # Each class has this many. Its other files are links to them.
_COUNTS = {"train": 1024, "val": 16}  # Each class has this many files in each split.
# This is ImageNet's commonest size. With this much noise, a file is near its mean of 110 kB.
_SIZE = 500, 375
_NOISE_STD = 14


def write_dataset(root: Path) -> Path:
    """Writes the images below `root`, unless that folder exists already, and returns `root`."""
    if root.exists():
        return root
    generator = np.random.default_rng(0)
    for split, count in _COUNTS.items():
        for number, colour in enumerate(_COLOURS):
            (folder := root / split / f"n{number:08}").mkdir(parents=True)
            for index in range(_DISTINCT_IMAGES):
                _random_image(generator, colour).save(folder / f"{index}.JPEG", quality=92)
            for index in range(_DISTINCT_IMAGES, count):
                os.symlink(f"{index % _DISTINCT_IMAGES}.JPEG", folder / f"{index}.JPEG")
    return root


def _random_image(generator: np.random.Generator, colour: tuple[int, int, int]) -> Image.Image:
    """Returns an image of smooth patches around the colour, with noise on top."""
    patches = np.clip(generator.normal(colour, 40, (6, 8, 3)), 0, 255).astype(np.uint8)
    smooth = np.asarray(Image.fromarray(patches).resize(_SIZE, Image.Resampling.BICUBIC))
    noise = generator.normal(0, _NOISE_STD, (*smooth.shape[:2], 1))
    return Image.fromarray(np.clip(smooth + noise, 0, 255).astype(np.uint8))
