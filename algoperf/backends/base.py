"""What the trial loop and the input queue need from a framework."""

import abc
import contextlib
import hashlib
import io
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np

from algoperf import spec
from algoperf.backends.serialization.model import ModelSaver
from algoperf.data.pipeline.batches import DevicePreprocess
from algoperf.data.source import Arrays
from algoperf.distributed.group import ControlGroup
from algoperf.errors import UsageError

T = TypeVar("T")

# How many steps the host may have queued on the device. The clock lags by no more than these.
STEPS_AHEAD = 3


class DeviceTransfer(NamedTuple):
    send: Callable[[Arrays], Any]  # Moves a block to the devices as it is. Any thread may call it.
    finish: Callable[[Any], Sequence[spec.Batch]]  # Makes batches of what was sent.
    # Whether finishing is part of the program of the step that draws a batch. Then none may be
    # finished earlier, or that step would have another program, which may round otherwise.
    is_lazy: bool = False


class StepEnd(Protocol):
    """The point in a device's queue at which a step is done. Any thread may wait for it."""

    def is_ready(self) -> bool: ...

    def block_until_ready(self) -> object: ...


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
    expand_cuda_segments: bool = False
    jax_memory_fraction: float | None = None
    spmd_sharding: frozenset[str] = frozenset({"batch"})
    # These two are for the train step of `algoperf.training`.
    micro_batches: int = 1
    log_norms: bool = False


class Backend(abc.ABC):
    """One process's view of the run's devices."""

    framework: ClassVar[str]
    compile_cache_variable: ClassVar[str]

    device_kind: str
    device_count = 1  # Over all processes. Global batch sizes are multiples of it.
    platform = "cpu"  # Or "gpu" or "tpu".
    compiles: bool
    # What the first trial of a process leaves behind that would spare later trials some time.
    kept_between_trials: str | None = None
    # Whether all processes run one program on global arrays, and not each a replica on its own.
    is_spmd: ClassVar[bool] = False

    def __init__(self, options: BackendOptions, group: ControlGroup) -> None:
        self.options = options
        self.group = group
        self.process_index = group.rank  # Which share of a batch it loads. A TPU has its own idea.
        self.has_begun_a_trial = False

    @classmethod
    @abc.abstractmethod
    def configure_process(cls, options: BackendOptions, group: ControlGroup) -> None:
        """Makes the global settings and joins the other processes, before any device is used."""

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
    def device_transfer(
        self, finish: DevicePreprocess | None, *, for_training: bool = False
    ) -> DeviceTransfer:
        """What turns a block into finished batches on the devices."""

    @abc.abstractmethod
    def prepare_model(self, model: spec.ModelInitState) -> spec.ModelInitState:
        """Wraps, compiles or replicates a fresh model for training."""

    @abc.abstractmethod
    def end_step(self, params: spec.ParameterContainer) -> StepEnd | None:
        """Keeps the host at most STEPS_AHEAD steps ahead of the devices.

        Returns the end of this step, where the device runs behind the host and can be asked.
        """

    @abc.abstractmethod
    def wait(self) -> None:
        """Returns when all queued work is done."""

    @abc.abstractmethod
    def to_host(self, tensor: spec.Tensor) -> np.ndarray:
        """Under SPMD all of it, so that every process has to ask. It has NumPy's own types."""

    @abc.abstractmethod
    def from_host(self, array: np.ndarray) -> spec.Tensor:
        """The way back. Under SPMD every process gives all of it, and it is split by rows."""

    @abc.abstractmethod
    def named_arrays(self, params: spec.ParameterContainer) -> Iterator[tuple[str, np.ndarray]]:
        """The parameters under their plain names, whatever wraps them."""

    @abc.abstractmethod
    def saver(self, params: spec.ParameterContainer) -> ModelSaver:
        """For a model that `prepare_model` has just made."""

    @abc.abstractmethod
    def trace(self, folder: Path) -> contextlib.AbstractContextManager[object]:
        """Has the framework's profiler write to this folder."""

    def unreplicate(self, model: spec.ModelInitState) -> spec.ModelInitState:
        """The parameters and the model state as evals, hashes and other programs take them."""
        return model

    def prepare_loss(self, workload: spec.Workload) -> None:
        """Compiles the workload's `loss_fn`, where a submission does not do that itself."""
        return

    def begin_step(self, step: int) -> None:
        return

    def flush(self) -> None:
        """Starts the work that has only been noted so far."""
        return

    def broadcast_buffers(self, params: spec.ParameterContainer) -> None:
        """Gives every replica rank 0's batch statistics, so that there is one model to judge."""
        return

    def warm_up_ddp_buckets(
        self, loss: Callable[[], spec.Tensor], params: spec.ParameterContainer
    ) -> None:
        """Before a restore, brings the framework to where a first step would have left it."""
        return

    def match_cpu_threads(self, count: int | None) -> int | None:
        """Tries to use so many, as their number decides how sums round. Says how many it uses."""
        return None

    def counts(self) -> dict[str, Any]:
        """The trial's `compiles` and `host_fallbacks`, where the framework counts them."""
        return {}

    def reset_peak_memory(self) -> None:
        """Starts the count of `peak_memory_bytes` afresh, where the framework can."""
        return

    def peak_memory_bytes(self) -> int | None:
        """Returns the most that arrays have taken of a device, or None where it is not counted."""
        return None

    def metrics_report(self) -> str | None:
        return None

    def prepare_optimizer_state(self, state: spec.OptimizerState) -> spec.OptimizerState:
        """Lays a fresh state on the devices as a step will return it."""
        return state

    def are_params(self, value: object) -> bool:
        """Whether it could be a model's parameters."""
        return value is not None

    def sum_over_processes(self, totals: dict[str, float]) -> dict[str, float]:
        """For sums over what `to_host` gave."""
        shares = [totals] if self.is_spmd else self.group.gather("the sums of an eval", totals)
        return {name: sum(share[name] for share in shares) for name in totals}

    def over_all_rows(self, rows: Arrays, measure: Callable[[Arrays], T]) -> T:
        """A JSON value from the rows that `to_host` gave to all processes, in no set order."""
        if self.is_spmd or self.group.size == 1:
            return measure(rows)
        np.savez(ours := io.BytesIO(), allow_pickle=False, **rows)
        arrived = self.group.send_to_rank_zero(range(self.group.size), ours.getvalue())
        shares = [np.load(io.BytesIO(content)) for _, content in arrived]
        return self.group.run_on_rank_zero(
            "the metrics of a whole split",
            lambda: measure({name: np.concatenate([s[name] for s in shares]) for name in rows}),
        )

    def isolated_randomness(self) -> contextlib.AbstractContextManager[object]:
        """Inside it, draws from a global generator leave no trace on training."""
        return contextlib.nullcontext()

    def is_out_of_memory(self, error: Exception) -> bool:
        """Returns whether the error says that the device's memory has run out."""
        return isinstance(error, RuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error)

    def advice_on(self, error: Exception, in_eval: bool) -> str | None:
        """The way out of a framework error, where one of our flags is the way."""
        if not self.is_out_of_memory(error):
            return None
        advice = "`algoperf estimate` shows what takes the memory, and what would fit."
        if in_eval:  # It has tried smaller batches already.
            return advice
        return f"More --micro_batches, or a smaller --global_batch_size, need less memory. {advice}"

    @classmethod
    def users_compile_cache(cls) -> str | None:
        return os.environ.get(cls.compile_cache_variable) or None

    def warm_cache_reason(self) -> str | None:
        """Why a trial that starts now would not pay for its compilation in full."""
        cache = self.users_compile_cache()
        if self.compiles and cache and os.path.isdir(cache) and os.listdir(cache):
            return f"{self.compile_cache_variable} is a warm compile cache"
        if self.has_begun_a_trial and self.kept_between_trials:
            return f"{self.kept_between_trials} for an earlier trial of the launch"
        return None

    @staticmethod
    def require_process_count(runtime: str, found: int, group: ControlGroup) -> None:
        """Or each process would train alone, or wait for others that were never started."""
        if found != group.size:
            raise UsageError(
                f"The launch has {group.size} process(es), but {runtime} finds {found}. Start one "
                "on each host, and no more: for several hosts, by torchrun with --nnodes and "
                "--nproc_per_node=1, or by srun. One process drives all the devices of its host."
            )

    def fingerprint(self, params: spec.ParameterContainer) -> tuple[str, bool]:
        """The SHA-256 of the parameters, and whether all of them are finite."""
        digest, finite = hashlib.sha256(), True
        for name, array in self.named_arrays(params):
            digest.update(f"{name} {array.dtype} {array.shape}\n".encode())
            digest.update(array.tobytes())
            finite = finite and bool(np.isfinite(array).all())
        return digest.hexdigest(), finite
