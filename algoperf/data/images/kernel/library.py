"""Loads the compiled kernel through ctypes, and passes it images and transforms as C structs."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_char_p, c_double, c_int64, c_size_t, c_void_p

import numpy as np
from PIL import Image

from algoperf.data.images import encoded, randaugment, transforms
from algoperf.data.images.encoded import EncodedImage
from algoperf.data.images.transforms import ImageTransform

ABI_VERSION = 2
MAX_SIZE = 8192  # The largest side to resize to. It keeps the kernel's indices within 32 bits.

_LIMITS = (encoded.MAX_PIXELS, transforms.MAX_ASPECT_RATIO, encoded.MAX_BYTES)
_GATHER, _TABLE = 0, 1
_OPS_WRITTEN_IN_C = ("color", "contrast", "sharpness", "autocontrast", "equalize", "cutout")


class _Op(ctypes.Structure):
    """One RandAugment op, laid out as its struct in kernel.h."""

    _fields_ = (("kind", c_int64), ("sources", c_void_p * 2), ("table", c_void_p))


class _Transform(ctypes.Structure):
    """An `ImageTransform` and the limits on images, laid out as their struct in kernel.h."""

    _fields_ = (("integers", c_int64 * 7), ("ranges", c_double * 4), ("ops", c_void_p))


class _Encoded(ctypes.Structure):
    """An `EncodedImage`, laid out as its struct in the C source."""

    _fields_ = (
        *(("path", c_char_p), ("content", c_char_p)),
        *(("offset", c_int64), ("size", c_int64), ("label", c_int64), ("copy_of", c_char_p)),
    )


class Kernel:
    """The compiled library at `path`, loaded through ctypes.

    `libjpeg_version` is that of the libjpeg-turbo for which it was built. If the kernel does not
    know that version, `has_own_decoder` is false, and libjpeg does the Huffman decoding. That is
    slower, and has no use for seek points.
    """

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        if self._library.abi_version() != ABI_VERSION:
            raise OSError("it was built from another version of the source")
        self._library.load.argtypes = (c_void_p, c_int64, *[c_void_p] * 4)
        self._library.load.restype = None
        self._library.seek_points.argtypes = (c_char_p, c_size_t, c_void_p, c_char_p, c_size_t)
        self._library.seek_points.restype = c_size_t
        self._library.has_own_decoder.restype = ctypes.c_bool
        self.has_own_decoder: bool = self._library.has_own_decoder()
        number = self._library.libjpeg_version()
        self.libjpeg_version = f"{number // 10**6}.{number // 1000 % 1000}.{number % 1000}"

    def load(
        self,
        examples: Sequence[EncodedImage],
        transform: ImageTransform,
        uniforms: np.ndarray | None,
        images: np.ndarray,
    ) -> np.ndarray:
        """Decodes and transforms the examples into `images`, and returns their labels.

        An image that the kernel declines gets the label -1, and is left for Pillow. `uniforms` has
        a row of random numbers for each image, or is None for the eval transform.
        """
        count, size = len(examples), transform.crop_size
        if images.shape != (count, size, size, 3) or not images.flags.c_contiguous:
            raise ValueError(f"The kernel cannot fill an array of shape {images.shape}.")
        labels = np.full(count, -1, np.int64)
        if transform.resize_size <= MAX_SIZE:
            # Hold on to the arrays during the call. Two threads can each build the struct at the
            # same time, and the cache then keeps only one thread's arrays alive.
            struct, _pointed_to = _as_struct(transform)
            self._library.load(
                (_Encoded * count)(*examples),  # type: ignore[misc]
                count,
                ctypes.byref(struct),
                None if uniforms is None else uniforms.ctypes.data,
                images.ctypes.data,
                labels.ctypes.data,
            )
        return labels

    def seek_points(self, image: bytes) -> bytes:
        """Returns the places in a JPEG from which decoding can start, for its record to store.

        The result is empty for an image that cannot have any, such as a progressive JPEG, and for
        one that they would make over an eighth larger.
        """
        room = max(0, min(len(image) // 8, (encoded.MAX_BYTES - len(image)) // 2))
        points, limits = ctypes.create_string_buffer(room), _Transform((0, 0, 0, *_LIMITS))
        size = self._library.seek_points(image, len(image), ctypes.byref(limits), points, room)
        return points.raw[:size]


@functools.cache
def _as_struct(transform: ImageTransform) -> tuple[_Transform, object]:
    """Returns a transform as a C struct, with the arrays that it points to and must not outlive."""
    size = transform.crop_size
    ops, arrays = _ops(size) if transform.use_randaugment else (None, None)
    struct = _Transform(
        (size, transform.resize_size, randaugment.cutout_half(size), *_LIMITS, transform.DRAWS),
        (*transform.scale_range, *transform.aspect_range),
        ctypes.addressof(ops) if ops else None,
    )
    return struct, (ops, arrays)


def _ops(size: int) -> tuple[ctypes.Array[_Op], list[np.ndarray]]:
    """Returns RandAugment's ops as C structs, with the arrays that they point to.

    Most ops have a fixed strength, and so are lookup tables of pixel values or of pixel positions.
    Pillow makes each table, by applying the op to an image that counts 0, 1, 2 and so on.
    """
    values = Image.fromarray(np.arange(256, dtype=np.uint8)[None]).convert("RGB")
    places = Image.fromarray(np.arange(size * size, dtype=np.int32).reshape(size, size))
    ops, arrays = [], []
    for name, op in randaugment.OPS.items():
        if move := randaugment.MOVES.get(name):
            arrays += [np.array(move(places, sign, size * size), np.int32) for sign in (1, -1)]
            ops.append(_Op(_GATHER, tuple(array.ctypes.data for array in arrays[-2:])))
        elif name in _OPS_WRITTEN_IN_C:
            ops.append(_Op(2 + _OPS_WRITTEN_IN_C.index(name)))
        else:
            arrays.append(np.array(op(values, randaugment.Draw(1, 0, 0)).getchannel(0)))
            ops.append(_Op(_TABLE, table=arrays[-1].ctypes.data))
    return (_Op * len(ops))(*ops), arrays
