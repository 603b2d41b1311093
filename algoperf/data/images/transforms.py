"""Crops, resizes and flips images with Pillow and NumPy. docs/data.md defines the pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from PIL import Image

from algoperf.data.images import randaugment
from algoperf.data.pipeline import rng

Box: TypeAlias = tuple[int, int, int, int]  # Left, top, right, bottom.

_CROP_TRIES = 10
_CROP_DRAWS = 2 * _CROP_TRIES + 2
MAX_ASPECT_RATIO = 256


@dataclass(frozen=True, kw_only=True)
class ImageTransform:
    """ImageNet's transforms, from an RGB or greyscale image of any size to a square RGB one."""

    crop_size: int
    resize_size: int
    scale_range: tuple[float, float]
    aspect_range: tuple[float, float]
    use_randaugment: bool

    # Training takes this many random numbers for an image: for the crop, the flip and RandAugment.
    DRAWS = _CROP_DRAWS + 1 + randaugment.DRAWS

    def for_training(self, image: Image.Image, uniforms: Sequence[float]) -> Image.Image:
        """Crops at random, resizes, flips half of the time, and applies RandAugment if it is on."""
        image = image.crop(self.random_box(*image.size, uniforms))
        image = _resize(image, self.crop_size, self.crop_size).convert("RGB")
        if uniforms[_CROP_DRAWS] < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if self.use_randaugment:
            image = randaugment.apply(image, uniforms[_CROP_DRAWS + 1 :])
        return image

    def for_eval(self, image: Image.Image) -> Image.Image:
        """Resizes the shorter side to `resize_size`, and crops the centre."""
        short = min(image.size)
        if max(image.size) > MAX_ASPECT_RATIO * short:
            raise ValueError(f"its sides, {image.size}, differ more than {MAX_ASPECT_RATIO}-fold")
        width, height = (self.resize_size * side // short for side in image.size)
        left, top = (round((side - self.crop_size) / 2) for side in (width, height))
        box = (left, top, left + self.crop_size, top + self.crop_size)
        return _resize(image, width, height).crop(box).convert("RGB")

    def random_box(self, width: int, height: int, uniforms: Sequence[float]) -> Box:
        """Returns a crop of random area and aspect ratio, or a central one if ten tries fail."""
        (min_scale, max_scale), (min_aspect, max_aspect) = self.scale_range, self.aspect_range
        u_left, u_top, *tries = uniforms[:_CROP_DRAWS]
        for u_area, u_aspect in zip(tries[::2], tries[1::2], strict=True):
            area = width * height * (min_scale + u_area * (max_scale - min_scale))
            aspect = min_aspect * (max_aspect / min_aspect) ** u_aspect
            w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
            if 0 < w <= width and 0 < h <= height:
                left, top = int(u_left * (width - w + 1)), int(u_top * (height - h + 1))
                return left, top, left + w, top + h
        w, h = min(width, round(height * max_aspect)), min(height, round(width / min_aspect))
        left, top = (width - w) // 2, (height - h) // 2
        return left, top, left + w, top + h


def _resize(image: Image.Image, width: int, height: int) -> Image.Image:
    # We always resize the width first. In a single call, Pillow 13 would choose the order of its
    # two passes from the image's shape, which changes some pixel values by 1.
    image = image.resize((width, image.height), Image.Resampling.BILINEAR)
    return image.resize((width, height), Image.Resampling.BILINEAR)


def shift_and_flip(images_BHWC: np.ndarray, seeds: np.ndarray, *, padding: int) -> np.ndarray:
    """Augments as for CIFAR: pads with zeros, crops back at random, and flips half the images."""
    u_top, u_left, u_flip = rng.uniforms(seeds, 3).T
    tops, lefts = ((u * (2 * padding + 1)).astype(int) for u in (u_top, u_left))
    padded = np.pad(images_BHWC, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, images_BHWC.shape[1:], (1, 2, 3))
    crops = windows[np.arange(len(seeds)), tops, lefts, 0]
    flip = u_flip < 0.5
    crops[flip] = crops[flip, :, ::-1]
    return crops
