"""XLA's compiler for NVIDIA GPUs, which JAX's CUDA plugin can run with no GPU and no driver."""

import importlib.util

# By compute capability, for the V100, the A100 and the H100: the multiprocessors, the KiB of shared
# memory of each and of a block, the MiB of L2 cache, and the memory's GB/s.
CHIPS = {7: (80, 96, 96, 6, 898), 8: (108, 164, 163, 40, 1555), 9: (132, 228, 227, 50, 3350)}


def is_installed() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
