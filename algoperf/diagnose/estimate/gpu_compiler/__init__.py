"""XLA's compiler for NVIDIA GPUs, which JAX's CUDA plugin can run with no GPU and no driver."""

import importlib.util


def is_installed() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
