"""Turns an MRI slice's k-space into the undersampled image that fastMRI's model is given.

K-space is the image's 2D Fourier transform. A mask drops whole columns of it, so the inverse
transform along each column can be done once, when the data is prepared.
"""

import functools

import numpy as np

from algoperf.data.source import Arrays

CENTER_FRACTION, ACCELERATION = 0.08, 4

_CLIP = 6
_WORD = np.uint64(0xFFFFFFFF)


@functools.cache
def eval_draws(count: int) -> np.ndarray:
    """Returns the random numbers behind every validation and test mask.

    The targets were set with exactly these masks. The numbers come from Philox-4x32-10 (Salmon et
    al., 2011), at the benchmark's key and counter.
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
    """Returns the indices of the columns that a mask keeps: the central ones, and some others.

    `uniforms` has a random number in [0, 1) for each column, which decides about the others.
    """
    width = len(uniforms)
    central_count = int(CENTER_FRACTION * width)
    is_kept = uniforms < np.float32(
        (width / ACCELERATION - central_count) / (width - central_count)
    )
    is_kept[(width - central_count + 1) // 2 :][:central_count] = True
    return np.flatnonzero(is_kept)


def central(length: int, count: int) -> slice:
    """Returns the slice of the `count` central positions out of `length`."""
    return slice((length - count) // 2, (length - count) // 2 + count)


def transformed_columns(kspace_HW: np.ndarray, height: int) -> np.ndarray:
    """Returns k-space with each column inverse-transformed and cropped to `height`.

    The result is transposed, so that the columns that a mask drops need not be read from disk.
    """
    return _inverse_fft(kspace_HW.T.astype(np.complex128), height).astype(np.complex64)


def example(columns_WH: np.ndarray, target_HW: np.ndarray, uniforms: np.ndarray) -> Arrays:
    """Masks a slice and returns it as an example.

    The input and the target are both normalised by the mean and deviation of the input.
    """
    kept = kept_columns(uniforms)
    masked_HW = np.zeros(columns_WH.shape[::-1], np.complex64)
    masked_HW[:, kept] = columns_WH[kept].T
    image_HW = np.abs(_inverse_fft(masked_HW, target_HW.shape[1]))
    mean, std = image_HW.mean(), image_HW.std()
    inputs, targets = (np.clip((x - mean) / std, -_CLIP, _CLIP) for x in (image_HW, target_HW))
    return {"inputs": inputs, "targets": targets, "mean": mean, "std": std}


def _inverse_fft(frequencies: np.ndarray, length: int) -> np.ndarray:
    """Returns the central `length` values of the inverse FFT along the last axis.

    The usual shift of the input is left out, because it changes only the phase of the result.
    """
    centred = np.fft.fftshift(np.fft.ifft(frequencies, norm="ortho"), axes=-1)
    return centred[..., central(centred.shape[-1], length)]
