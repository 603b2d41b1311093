"""From an MRI slice's k-space to the undersampled image that fastMRI's model is given.

A mask drops whole columns, so the transform along each column can be done once, beforehand.
"""

import functools

import numpy as np

from algoperf.data.source import Arrays

CENTER_FRACTION, ACCELERATION = 0.08, 4

_CLIP = 6
_WORD = np.uint64(0xFFFFFFFF)


@functools.cache
def eval_draws(count: int) -> np.ndarray:
    """The numbers behind every validation and test mask, with which the targets were set.

    They are from Philox-4x32-10 (Salmon et al., 2011), at the benchmark's key and counter.
    """
    a = np.arange(-(-count // 4), dtype=np.uint64)
    b, c, d = (np.full_like(a, word) for word in (0, 0x33DA8054, 0xFF2F51A8))
    key = np.array([0xDD5B9083, 0xDF7A3EF6], np.uint64)
    for _ in range(10):
        p, q = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = q >> 32 ^ b ^ key[0], q & _WORD, p >> 32 ^ d ^ key[1], p & _WORD
        key = key + np.array([0x9E3779B9, 0xBB67AE85], np.uint64) & _WORD
    return (np.stack([a, b, c, d], axis=1).ravel()[:count] % 2**23 / 2**23).astype(np.float32)


def kept_columns(uniforms: np.ndarray) -> np.ndarray:
    """The central ones, and others at random. There is a number in [0, 1) for each column."""
    width = len(uniforms)
    central_count = int(CENTER_FRACTION * width)
    is_kept = uniforms < np.float32(
        (width / ACCELERATION - central_count) / (width - central_count)
    )
    is_kept[(width - central_count + 1) // 2 :][:central_count] = True
    return np.flatnonzero(is_kept)


def central(length: int, count: int) -> slice:
    return slice((length - count) // 2, (length - count) // 2 + count)


def transformed_columns(kspace_HW: np.ndarray, height: int) -> np.ndarray:
    """Cropped, and transposed so that the columns which a mask drops need not be read."""
    return _inverse_fft(kspace_HW.T.astype(np.complex128), height).astype(np.complex64)


def example(columns_WH: np.ndarray, target_HW: np.ndarray, uniforms: np.ndarray) -> Arrays:
    """Both images are normalised by the statistics of the undersampled one."""
    kept = kept_columns(uniforms)
    masked_HW = np.zeros(columns_WH.shape[::-1], np.complex64)
    masked_HW[:, kept] = columns_WH[kept].T
    image_HW = np.abs(_inverse_fft(masked_HW, target_HW.shape[1]))
    mean, std = image_HW.mean(), image_HW.std()
    inputs, targets = (np.clip((x - mean) / std, -_CLIP, _CLIP) for x in (image_HW, target_HW))
    return {"inputs": inputs, "targets": targets, "mean": mean, "std": std}


def _inverse_fft(frequencies: np.ndarray, length: int) -> np.ndarray:
    """Along the last axis. The usual shift of the input is left out: it only turns the phase."""
    centred = np.fft.fftshift(np.fft.ifft(frequencies, norm="ortho"), axes=-1)
    return centred[..., central(centred.shape[-1], length)]
