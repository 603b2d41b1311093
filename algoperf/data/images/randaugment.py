"""The benchmark's RandAugment (Cubuk et al., 2020): two of 16 ops, each at a fixed strength."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

DRAWS = 8  # Each of the two ops takes four random numbers: which op, a sign, an x and a y.

_GREY = (128, 128, 128)
_ENHANCE = 1.9
_SHEAR = float(np.float32(0.3))
_SOLARIZE_ADD = [value + 110 if value < 128 else value for value in range(256)] * 3


class Draw(NamedTuple):
    """The random choices for one op: its direction, and a position as two numbers in [0, 1)."""

    sign: int
    u_left: float
    u_top: float


Op: TypeAlias = Callable[[Image.Image, Draw], Image.Image]
# A move is a geometric op. It takes an image, a sign, and the value for pixels that it uncovers.
Move: TypeAlias = Callable[[Image.Image, int, Any], Image.Image]


def _pixels(at_224: int, size: int) -> int:
    """Scales a distance meant for images of 224 pixels to `size`, so that none is blanked out."""
    return round(at_224 * size / 224)


def cutout_half(size: int) -> int:
    """Returns how far the cutout square reaches from its centre, in an image of this size."""
    return _pixels(40, size)


def _cutout(image: Image.Image, draw: Draw) -> Image.Image:
    """Paints a grey square at a random position."""
    half = cutout_half(image.width)
    # Near the top or left edge the square is moved in, not clipped: the benchmark's quirk.
    left, top = (int(max(0, 1 + u * (image.width - 1) - half)) for u in (draw.u_left, draw.u_top))
    image = image.copy()
    image.paste(_GREY, (left, top, left + 2 * half + 1, top + 2 * half + 1))
    return image


@dataclass(frozen=True)
class _Affine:
    """A move that shears or shifts an image, along x and y."""

    shear: tuple[float, float] = (0, 0)
    shift: tuple[int, int] = (0, 0)  # In pixels of an image that is 224 wide.

    def __call__(self, image: Image.Image, sign: int, fill: Any) -> Image.Image:
        dx, dy = (sign * _pixels(distance, image.width) for distance in self.shift)
        matrix = (1, sign * self.shear[0], dx, sign * self.shear[1], 1, dy)
        return image.transform(image.size, Image.Transform.AFFINE, matrix, fillcolor=fill)


@dataclass(frozen=True)
class _OnGrey:
    """An op that applies a move, and fills the uncovered pixels with grey."""

    move: Move

    def __call__(self, image: Image.Image, draw: Draw) -> Image.Image:
        return self.move(image, draw.sign, _GREY)


MOVES: dict[str, Move] = {
    "shear_x": _Affine(shear=(_SHEAR, 0)),
    "shear_y": _Affine(shear=(0, _SHEAR)),
    "translate_x": _Affine(shift=(100, 0)),
    "translate_y": _Affine(shift=(0, 100)),
    "rotate": lambda image, sign, fill: image.rotate(sign * 30, fillcolor=fill),
}
OPS: dict[str, Op] = {
    **{name: _OnGrey(move) for name, move in MOVES.items()},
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
    """Applies two random ops to an image. `uniforms` has the `DRAWS` numbers that choose them."""
    ops = list(OPS.values())
    for u_op, u_sign, u_left, u_top in (uniforms[:4], uniforms[4:DRAWS]):
        image = ops[int(u_op * len(ops))](image, Draw(1 if u_sign < 0.5 else -1, u_left, u_top))
    return image
