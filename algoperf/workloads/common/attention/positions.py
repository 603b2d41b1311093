"""Computes the sinusoidal position embeddings of Vaswani et al. (2017)."""

import numpy as np


def sinusoids(length: int, width: int) -> np.ndarray:
    """Returns a row for each position: sines at frequencies from 1 to 1/10,000, then cosines."""
    angles = np.arange(length)[:, None] * 10000 ** -np.linspace(0, 1, width // 2)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1, dtype=np.float32)
