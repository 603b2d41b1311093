"""What the trial loop and the input queue need from a framework."""

import abc
import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from algoperf import spec
from algoperf.data.normalise import Finish
from algoperf.data.source import Arrays

# How many steps the host may have queued on the device. The clock lags by no more than these.
STEPS_AHEAD = 3


class Placer(NamedTuple):
    send: Callable[[Arrays], Any]  # Moves a block to the devices as it is. Any thread may call it.
    finish: Callable[[Any], Sequence[spec.Batch]]  # Makes batches of what was sent.


def cut_into_batches(block: spec.Batch) -> list[spec.Batch]:
    return [dict(zip(block, row, strict=True)) for row in zip(*block.values(), strict=True)]


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    device: str = "auto"
    precision: str = "float32"
    deterministic: bool = False
    torch_compile: bool | None = None
    tf32_matmuls: bool = False
    limit_cuda_split_size: bool = False
    jax_memory_fraction: float | None = None


class Backend(abc.ABC):
    """One process's view of its devices. The methods that have a body are those of one process."""

    framework: ClassVar[str]
    compile_cache_variable: ClassVar[str]

    device_kind: str
    device_count = 1  # Over all processes. Global batch sizes are multiples of it.
    process_index = 0
    process_count = 1
    compiles: bool

    def __init__(self, options: BackendOptions) -> None:
        self.options = options

    @classmethod
    @abc.abstractmethod
    def configure_process(cls, options: BackendOptions) -> None:
        """Makes the global settings, before any device is touched."""

    @abc.abstractmethod
    def close(self) -> None:
        """Releases what the back end holds."""

    @abc.abstractmethod
    def begin_trial(self, seed: int) -> None:
        """Seeds any global generator and forgets compiled code, so that all trials start alike."""

    @abc.abstractmethod
    def keys(self, words: np.ndarray) -> Sequence[spec.RandomState]:
        """The framework's random keys for the rows of a uint32 [n, 2] array."""

    @abc.abstractmethod
    def placer(self, finish: Finish | None) -> Placer:
        """What turns a block into finished batches on the devices."""

    @abc.abstractmethod
    def prepare_model(self, model: spec.ModelInitState) -> spec.ModelInitState:
        """Wraps, compiles or replicates a fresh model for training."""

    @abc.abstractmethod
    def end_step(self, params: spec.ParameterContainer) -> None:
        """Keeps the host at most STEPS_AHEAD steps ahead of the devices."""

    @abc.abstractmethod
    def wait(self) -> None:
        """Returns when all queued work is done."""

    @abc.abstractmethod
    def to_host(self, tensor: spec.Tensor) -> np.ndarray:
        """This process's part of an array."""

    @abc.abstractmethod
    def named_arrays(self, params: spec.ParameterContainer) -> Iterator[tuple[str, np.ndarray]]:
        """The parameters under their plain names, whatever wraps them."""

    def prepare_optimizer_state(self, state: spec.OptimizerState) -> spec.OptimizerState:
        """Lays a fresh state on the devices as a step will return it."""
        return state

    def are_params(self, value: object) -> bool:
        """Whether it could be a model's parameters."""
        return value is not None

    def agree(self, seconds: float, interrupted: bool) -> tuple[float, bool]:
        """The submission time and stop request on which all processes act after this step."""
        return seconds, interrupted

    def sum_over_processes(self, totals: dict[str, float]) -> dict[str, float]:
        return totals

    def isolated_randomness(self) -> contextlib.AbstractContextManager[object]:
        """Inside it, draws from a global generator leave no trace on training."""
        return contextlib.nullcontext()

    def advice_on(self, error: Exception, in_eval: bool) -> str | None:
        """The way out of a framework error, where one of our flags is the way."""
        return None

    def trace(self, folder: Path) -> contextlib.AbstractContextManager[object]:
        raise NotImplementedError(f"The {self.framework} back end writes no trace.")

    @classmethod
    def users_compile_cache(cls) -> str | None:
        return os.environ.get(cls.compile_cache_variable) or None

    def has_warm_compile_cache(self) -> bool:
        cache = self.users_compile_cache()
        return bool(self.compiles and cache and os.path.isdir(cache) and os.listdir(cache))

    def fingerprint(self, params: spec.ParameterContainer) -> tuple[str, bool]:
        """The SHA-256 of the parameters, and whether all of them are finite."""
        digest, finite = hashlib.sha256(), True
        for name, array in self.named_arrays(params):
            digest.update(f"{name} {array.dtype} {array.shape}\n".encode())
            digest.update(array.tobytes())
            finite = finite and bool(np.isfinite(array).all())
        return digest.hexdigest(), finite
