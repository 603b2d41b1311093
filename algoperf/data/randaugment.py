"""The benchmark's RandAugment (Cubuk et al., 2020): two of 16 ops, each at a fixed strength."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

DRAWS = 8  # For each of the two ops: which one, a sign, and a place.

_GREY = (128, 128, 128)
_ENHANCE = 1.9
_SHEAR = float(np.float32(0.3))
_SOLARIZE_ADD = [value + 110 if value < 128 else value for value in range(256)] * 3


class Draw(NamedTuple):
    sign: int
    u_left: float
    u_top: float


def _pixels(at_224: int, image: Image.Image) -> int:
    """Distances shrink with the image, or they would blank a small one."""
    return round(at_224 * image.width / 224)


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, fillcolor=_GREY)


def _cutout(image: Image.Image, draw: Draw) -> Image.Image:
    half = _pixels(40, image)
    # Near the top or left edge the square is moved in, not clipped: the benchmark's quirk.
    left, top = (int(max(0, 1 + u * (image.width - 1) - half)) for u in (draw.u_left, draw.u_top))
    image = image.copy()
    image.paste(_GREY, (left, top, left + 2 * half + 1, top + 2 * half + 1))
    return image


OPS: dict[str, Callable[[Image.Image, Draw], Image.Image]] = {
    "shear_x": lambda image, draw: _affine(image, 1, draw.sign * _SHEAR, 0, 0, 1, 0),
    "shear_y": lambda image, draw: _affine(image, 1, 0, 0, draw.sign * _SHEAR, 1, 0),
    "translate_x": lambda image, draw: _affine(
        image, 1, 0, draw.sign * _pixels(100, image), 0, 1, 0
    ),
    "translate_y": lambda image, draw: _affine(
        image, 1, 0, 0, 0, 1, draw.sign * _pixels(100, image)
    ),
    "rotate": lambda image, draw: image.rotate(draw.sign * 30, fillcolor=_GREY),
    "brightness": lambda image, _: ImageEnhance.Brightness(image).enhance(_ENHANCE),
    "color": lambda image, _: ImageEnhance.Color(image).enhance(_ENHANCE),
    "contrast": lambda image, _: ImageEnhance.Contrast(image).enhance(_ENHANCE),
    "sharpness": lambda image, _: ImageEnhance.Sharpness(image).enhance(_ENHANCE),
    "posterize": lambda image, _: ImageOps.posterize(image, 4),
    "invert": lambda image, _: ImageOps.invert(image),
    "solarize": lambda image, _: image,  # The benchmark's threshold is 256, which no pixel reaches.
    "solarize_add": lambda image, _: image.point(_SOLARIZE_ADD),
    "autocontrast": lambda image, _: ImageOps.autocontrast(image),
    "equalize": lambda image, _: ImageOps.equalize(image),
    "cutout": _cutout,
}


def apply(image: Image.Image, uniforms: Sequence[float]) -> Image.Image:
    ops = list(OPS.values())
    for u_op, u_sign, u_left, u_top in (uniforms[:4], uniforms[4:DRAWS]):
        image = ops[int(u_op * len(ops))](image, Draw(1 if u_sign < 0.5 else -1, u_left, u_top))
    return image
