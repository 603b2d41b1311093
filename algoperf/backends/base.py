"""Defines `Backend`: what the trial loop and the input queue need from a framework."""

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

# The host queues at most this many steps on the device, which bounds how far the clock can lag.
STEPS_AHEAD = 3


class StepEnd(Protocol):
    """Marks the point in a device's queue at which a step is done. Any thread may wait for it."""

    def is_ready(self) -> bool: ...

    def block_until_ready(self) -> object: ...


def require_process_count(runtime: str, count: int, group: ControlGroup) -> None:
    """Refuses a launch in which the framework's runtime counts other processes than we do.

    Otherwise each process would train alone, or wait for others that were never started.
    """
    if count != group.size:
        raise UsageError(
            f"The launch has {group.size} process(es), but {runtime} finds {count}. Start "
            "exactly one process on each host, since it drives all the devices there. For several "
            "hosts, use torchrun with --nnodes and --nproc_per_node=1, or srun."
        )


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    """Holds the settings of a run that a back end needs. Most are flags of `algoperf run`."""

    device: str = "auto"
    precision: str = "float32"
    deterministic: bool = False
    torch_compile: bool | None = None
    tf32_matmuls: bool = False
    limit_cuda_split_size: bool = False
    expand_cuda_segments: bool = False
    jax_memory_fraction: float | None = None
    spmd_sharding: frozenset[str] = frozenset({"batch"})
    # Only the train step of `algoperf.training` reads these three.
    micro_batches: int = 1
    log_norms: bool = False
    log_every_steps: int | None = None


class Backend(abc.ABC):
    """Gives one process access to the run's devices, through one framework."""

    framework: ClassVar[str]
    compile_cache_variable: ClassVar[str]

    monitor: DeviceMonitor
    device_kind: str
    device_count = 1  # It counts the devices of all processes. It divides the global batch size.
    platform = "cpu"  # The other platforms are "gpu" and "tpu".
    compiles: bool
    # This says, in words, what the first trial of a process leaves behind that saves later trials
    # time.
    warm_cache_description: str | None = None
    has_begun_a_trial: ClassVar[bool] = False  # It is true for the rest of the process.
    # Under SPMD (single program, multiple data), all processes run one program on global arrays.
    # Otherwise each process trains a replica of its own.
    is_spmd: ClassVar[bool] = False

    def __init__(self, options: BackendOptions, group: ControlGroup) -> None:
        self.options = options
        self.group = group
        # This decides which share of each batch the process loads. On a TPU it can differ from the
        # rank.
        self.process_index = group.rank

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
        """Returns one of the framework's random keys for each row of a uint32 [n, 2] array."""

    @abc.abstractmethod
    def device_transfer(
        self, preprocess: DevicePreprocess | None, *, for_training: bool = False
    ) -> DeviceTransfer:
        """Returns the object that turns blocks of host arrays into batches on the devices."""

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
        """Blocks until the devices have done all queued work."""

    @abc.abstractmethod
    def to_host(self, tensor: spec.Tensor) -> np.ndarray:
        """Copies a tensor from the device to a NumPy array, with bfloat16 widened to float32.

        Under SPMD the result is the whole global array, so every process must make the call.
        """

    @abc.abstractmethod
    def from_host(self, array: np.ndarray) -> spec.Tensor:
        """Copies a NumPy array from the host to the device.

        Under SPMD every process passes the whole array, which is split among the devices by rows.
        """

    @abc.abstractmethod
    def named_arrays(self, params: spec.ParameterContainer) -> Iterator[tuple[str, np.ndarray]]:
        """Yields each parameter's name and values, without the prefixes that wrappers add."""

    def unreplicate(self, model: spec.ModelInitState) -> spec.ModelInitState:
        """Returns the parameters and model state without pmap's device axis, if they have one."""
        return model

    def prepare_loss(self, workload: spec.Workload) -> None:
        """Compiles the workload's `loss_fn`, where a submission does not do that itself."""
        return

    def begin_step(self, step: int) -> None:
        """Prepares for the step with this number. Only torch_xla has anything to do."""
        return

    def flush(self) -> None:
        """Starts the operations that a lazy framework has only recorded so far."""
        return

    def broadcast_buffers(self, params: spec.ParameterContainer) -> None:
        """Copies rank 0's batch statistics to every replica, so that all evaluate one model."""
        return

    def match_cpu_threads(self, count: int | None) -> int | None:
        """Tries to compute on `count` CPU threads, and returns how many are in use.

        The number of threads decides how sums round, so an exact resume needs the same number. The
        result is None where it is unknown or does not matter, as on a GPU.
        """
        return None

    def prepare_optimizer_state(self, state: spec.OptimizerState) -> spec.OptimizerState:
        """Places a fresh optimizer state on the devices in the layout that a step will return."""
        return state

    def are_params(self, value: object) -> bool:
        """Returns whether the value could be a model's parameters in this framework."""
        return value is not None

    def isolated_randomness(self) -> contextlib.AbstractContextManager[object]:
        """Returns a context that restores the framework's global random generators at its end."""
        return contextlib.nullcontext()
