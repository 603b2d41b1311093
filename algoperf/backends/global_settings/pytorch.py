"""Saves and restores PyTorch's global settings and random generators."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Puts back the generators, and the settings of precision, determinism and caching."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=gpus))
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        for owner, name in (
            (torch.backends.cudnn, "benchmark"),
            (torch.compiler.config, "force_disable_caches"),
        ):
            undo.callback(setattr, owner, name, getattr(owner, name))
        yield
