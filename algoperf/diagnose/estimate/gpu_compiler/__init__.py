"""Gives access to XLA's compiler for NVIDIA GPUs, which runs without a GPU or a driver.

The compiler is part of JAX's CUDA plugin, and needs only a description of the chip.
"""

import importlib.util

# The keys are the compute capabilities of the V100, the A100 and the H100. Each value has the
# number of multiprocessors, the KiB of shared memory per multiprocessor and per block, the MiB of
# L2 cache, and the memory bandwidth in GB/s.
CHIPS = {7: (80, 96, 96, 6, 898), 8: (108, 164, 163, 40, 1555), 9: (132, 228, 227, 50, 3350)}


def is_installed() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
