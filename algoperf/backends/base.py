"""What the trial loop and the input queue need from a framework."""

import abc
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from algoperf import spec
from algoperf.backends.monitors.base import DeviceMonitor
from algoperf.backends.transfer.base import DeviceTransfer
from algoperf.data.pipeline.batches import DevicePreprocess
from algoperf.distributed.group import ControlGroup
from algoperf.errors import UsageError

# How many steps the host may have queued on the device. The clock lags by no more than these.
STEPS_AHEAD = 3


class StepEnd(Protocol):
    """The point in a device's queue at which a step is done. Any thread may wait for it."""

    def is_ready(self) -> bool: ...

    def block_until_ready(self) -> object: ...


def require_process_count(runtime: str, count: int, group: ControlGroup) -> None:
    """Refuses a launch in which the framework's runtime counts other processes than we do.

    Otherwise each process would train alone, or wait for others that were never started.
    """
    if count != group.size:
        raise UsageError(
            f"The launch has {group.size} process(es), but {runtime} finds {count}. Start one "
            "on each host, and no more: for several hosts, by torchrun with --nnodes and "
            "--nproc_per_node=1, or by srun. One process drives all the devices of its host."
        )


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

    monitor: DeviceMonitor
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
        self, preprocess: DevicePreprocess | None, *, for_training: bool = False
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

    def match_cpu_threads(self, count: int | None) -> int | None:
        """Tries to use so many, as their number decides how sums round. Says how many it uses."""
        return None

    def prepare_optimizer_state(self, state: spec.OptimizerState) -> spec.OptimizerState:
        """Lays a fresh state on the devices as a step will return it."""
        return state

    def are_params(self, value: object) -> bool:
        """Whether it could be a model's parameters."""
        return value is not None

    def isolated_randomness(self) -> contextlib.AbstractContextManager[object]:
        """Inside it, draws from a global generator leave no trace on training."""
        return contextlib.nullcontext()
