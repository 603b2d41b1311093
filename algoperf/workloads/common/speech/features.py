"""Computes log-mel features from audio, and applies SpecAugment (Park et al., 2019) to them.

The code serves both frameworks: `xp` is `torch` or `jax.numpy`.

In the names of arrays, B is the batch, N the audio samples, T the frames, W the samples of one
frame, K the frequencies, F the mel bands and M the masks.
"""

from collections.abc import Callable, Mapping
from types import ModuleType

import numpy as np

from algoperf.data.datasets.librispeech import SAMPLE_RATE
from algoperf.spec import Tensor
from algoperf.workloads.common.speech import mel_statistics

BANDS = 80
HOP, WINDOW, FFT_SIZE = 160, 400, 512  # All are in samples.

_PRE_EMPHASIS, _FLOOR = 0.97, 1e-5
_LOWEST_HZ, _HIGHEST_HZ = 125, 7600
_TIME_MASK_SHARE, _FREQUENCY_MASK_BANDS = 0.05, 27


def frame_count(samples: int) -> int:
    """Returns the number of frames in so many samples.

    As in the benchmark, a frame needs one sample more than the window.
    """
    return (samples - WINDOW - 1) // HOP + 1


def constants() -> dict[str, np.ndarray]:
    """Returns the arrays that `log_mel` needs: the window, the filters and the statistics."""

    def mel(hertz: float | np.ndarray) -> np.ndarray:
        return 1127 * np.log1p(hertz / 700)

    edges = np.linspace(mel(_LOWEST_HZ), mel(_HIGHEST_HZ), BANDS + 2)
    bins_K = mel(np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE))
    distances_KF = np.abs(bins_K[:, None] - edges[1:-1]) / (edges[1] - edges[0])
    arrays = {
        "hann_W": 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(WINDOW) / WINDOW),
        "filters_KF": np.maximum(1 - distances_KF, 0),
        "mean_F": mel_statistics.MEAN,
        "stddev_F": mel_statistics.STDDEV,
    }
    return {name: np.array(values, np.float32) for name, values in arrays.items()}


def power_spectrum(xp: ModuleType, x_BTW: Tensor) -> Tensor:
    return abs(xp.fft.rfft(x_BTW, FFT_SIZE)) ** 2


def log_mel(
    xp: ModuleType,
    tables: Mapping[str, Tensor],
    audio_BN: Tensor,
    paddings_BN: Tensor,
    power: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the normalised log-mel features, and the padding of each frame.

    `tables` holds the `constants` as the framework's arrays. `power` can replace `power_spectrum`.
    A padded frame is not 0, but has the features of silence.
    """
    (B, N), half_hop = audio_BN.shape, HOP // 2
    T, x_BN = frame_count(N), audio_BN * (1 - paddings_BN) / 32768
    # A frame is five half hops long, so five strided slices make all frames, without a gather.
    halves = x_BN[:, : (T - 1) * HOP + WINDOW].reshape(B, -1, half_hop)
    slices = [halves[:, n : n + 2 * T : 2] for n in range(WINDOW // half_hop)]
    x_BTW = xp.concatenate(slices, axis=-1)
    x_BTW = x_BTW - _PRE_EMPHASIS * xp.concatenate([x_BTW[..., :1], x_BTW[..., :-1]], axis=-1)
    x_BTW = x_BTW * tables["hann_W"]
    power_BTK = power(x_BTW) if power else power_spectrum(xp, x_BTW)
    x_BTF = xp.log(xp.clip(power_BTK @ tables["filters_KF"], _FLOOR))
    return (x_BTF - tables["mean_F"]) / tables["stddev_F"], paddings_BN[:, : T * HOP : HOP]


def spec_augment(
    xp: ModuleType, x_BTF: Tensor, paddings_BT: Tensor, time_draws: Tensor, frequency_draws: Tensor
) -> Tensor:
    """Zeroes random runs of frames, and random runs of mel bands.

    Both sets of draws are uniform in [0, 1) and have the shape [2, B, M]. The first half decides
    the masks' widths, and the second their starts.
    """
    valid_B1 = (1 - paddings_BT).sum(1)[:, None]
    frames_BT = _is_masked(xp, paddings_BT[0], valid_B1, _TIME_MASK_SHARE * valid_B1, *time_draws)
    bands_BF = _is_masked(xp, x_BTF[0, 0], BANDS, _FREQUENCY_MASK_BANDS, *frequency_draws)
    return xp.where(frames_BT[:, :, None] | bands_BF[:, None, :], 0, x_BTF)


def _is_masked(
    xp: ModuleType,
    axis: Tensor,
    size: Tensor,
    widest: Tensor,
    width_draws_BM: Tensor,
    start_draws_BM: Tensor,
) -> Tensor:
    """Returns, for each example, which positions along an axis lie under one of its masks.

    `axis` is any vector as long as that axis. The masks lie within its first `size` positions.
    """
    widths_BM = xp.floor(widest * width_draws_BM)
    starts_BM = xp.floor((size - widths_BM + 1) * start_draws_BM)
    offsets = xp.ones_like(axis).cumsum(0) - 1 - starts_BM[..., None]
    return ((offsets >= 0) & (offsets < widths_BM[..., None])).any(1)
