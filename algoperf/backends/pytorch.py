"""Runs PyTorch on CPUs or CUDA devices, with one device for each process and DDP between them."""

import collections
import contextlib
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from absl import logging
from torch import Tensor, nn

from algoperf import spec
from algoperf.backends import active, compile_cache
from algoperf.backends.base import STEPS_AHEAD, Backend, BackendOptions, StepEnd
from algoperf.backends.monitors.pytorch import PyTorchMonitor
from algoperf.backends.transfer.base import DeviceTransfer
from algoperf.backends.transfer.pytorch import PyTorchTransfer, to_batch_dtype
from algoperf.data.pipeline.batches import DevicePreprocess
from algoperf.distributed.env import Launch, read_launch
from algoperf.distributed.group import ControlGroup
from algoperf.errors import UsageError
from algoperf.mixins import add_mixin


def choose_device(requested: str, launch: Launch) -> torch.device:
    """Returns this process's device, given the value of --device."""
    if requested != "cpu" and torch.cuda.is_available():
        count = torch.cuda.device_count()
        if count == 1 and launch.launcher == "srun":  # srun can hide the other tasks' GPUs.
            return torch.device("cuda", 0)
        if launch.local_rank >= count:
            raise UsageError(
                f"This host has {count} GPU(s), too few for {launch.local_size} ranks. Pass "
                f"--nproc_per_node={count} to torchrun, or --device=cpu to the run."
            )
        return torch.device("cuda", launch.local_rank)
    if requested == "cuda":
        raise UsageError(
            f"--device=cuda was given, but torch {torch.__version__} finds no CUDA device. "
            "Run `algoperf doctor`, or pass --device=cpu."
        )
    return torch.device("cpu")


def join_process_group(device: torch.device, group: ControlGroup | None = None) -> None:
    """Initialises torch.distributed, unless that has been done already.

    It is needed under any launcher, even with one process, because submissions then use
    collectives.
    """
    collectives = "nccl" if device.type == "cuda" else "gloo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dist.is_initialized():
        return
    if group is None:
        dist.init_process_group(collectives)
        return
    # We open a new store, because torchrun's still holds the addresses from before a restart.
    server, port = group.open_server_socket()
    listen_fd = server.detach() if server else None
    store = dist.TCPStore(
        group.launch.host, port, group.size, group.is_rank_zero, master_listen_fd=listen_fd
    )
    dist.init_process_group(collectives, store=store, rank=group.rank, world_size=group.size)


def torchrun_command(gpus: int) -> str:
    """Returns the torchrun command that would repeat this run on the given number of GPUs."""
    script, *arguments = sys.argv
    program = [script] if script.endswith("submission_runner.py") else ["-m", "algoperf"]
    return shlex.join(
        ["torchrun", "--standalone", f"--nproc_per_node={gpus}", *program, *arguments]
    )


def unwrap_module(model: nn.Module) -> nn.Module:
    """Returns the model inside any wrappers of torch.compile, DDP or DataParallel."""
    model = getattr(model, "_orig_mod", model)
    wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    return unwrap_module(model.module) if isinstance(model, wrappers) else model


def keep_jax_on_the_cpu() -> None:
    """Keeps JAX off the accelerator in a PyTorch run.

    Some PyTorch submissions take a schedule from optax, and JAX would then claim most of the
    device's memory.
    """
    os.environ.setdefault("JAX_PLATFORMS", "cpu")


class _CudaStepEnd:
    """Marks the end of a step with a CUDA event."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # With `blocking`, a waiting thread sleeps instead of spinning.
        self._event = torch.cuda.Event(blocking=True)
        self._event.record(torch.cuda.current_stream(device))

    def is_ready(self) -> bool:
        return self._event.query()

    def block_until_ready(self) -> None:
        with torch.cuda.device(self._device):  # Otherwise a new thread would initialise GPU 0.
            self._event.synchronize()


class CompiledLoss:
    """Sends a workload's `loss_fn` through torch.compile, as the reference does. It is a mixin."""

    _compiled_loss_fn: Callable[..., dict[str, Tensor]]

    def loss_fn(self, *arguments: Any, **keywords: Any) -> dict[str, Tensor]:
        return self._compiled_loss_fn(*arguments, **keywords)

    def _uncompiled_loss_fn(self, *arguments: Any) -> dict[str, Tensor]:
        return super().loss_fn(*arguments)  # type: ignore[misc]


class PyTorchBackend(Backend):
    """Runs PyTorch on this process's CPU or CUDA device."""

    framework = "pytorch"
    compile_cache_variable = "TORCHINDUCTOR_CACHE_DIR"

    def __init__(self, options: BackendOptions, group: ControlGroup) -> None:
        super().__init__(options, group)
        self.device = self._choose_device()
        self.device_count = group.size
        self.uses_ddp = group.launch.launcher is not None
        self._cuda = self.device.type == "cuda"
        self.device_kind = torch.cuda.get_device_name(self.device) if self._cuda else "cpu"
        self.compiles = self._choose_to_compile()
        self.monitor = PyTorchMonitor(self.device, group.rank, compiles=self.compiles)
        if self._cuda:
            self.platform = "gpu"
            if not options.deterministic:
                self.warm_cache_description = "cuDNN keeps the kernels that it chose"
        # The rate of attention dropout that this trial has compiled in as a constant, if any.
        self.constant_attention_rate: float | None = None
        # A workload sets this if a step may leave some parameters without a gradient.
        self.may_have_unused_parameters = False
        self._compiler_started = False
        self._own_threads = torch.get_num_threads()
        self._step_ends: collections.deque[StepEnd] = collections.deque()

    @classmethod
    def configure_process(cls, options: BackendOptions, group: ControlGroup) -> None:
        keep_jax_on_the_cpu()
        if options.limit_cuda_split_size:
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:256")
        if options.expand_cuda_segments:
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        if options.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        if compile_cache.users_cache_folder(cls.compile_cache_variable) is None:
            # Inductor's default cache would bill compilation to a machine's first trial only.
            torch.compiler.config.force_disable_caches = True
            warnings.filterwarnings("ignore", message=".*dynamo_pgo force disabled")
        torch.backends.cudnn.benchmark = not options.deterministic
        torch.set_float32_matmul_precision("high" if options.tf32_matmuls else "highest")
        device = choose_device(options.device, group.launch)
        if group.launch.launcher:
            join_process_group(device, group)
        gpus_used = group.launch.local_size
        if device.type == "cuda" and (count := torch.cuda.device_count()) > gpus_used:
            message = "This machine has %d GPUs, and the run uses %d. To use them all:\n  %s"
            logging.warning(message, count, gpus_used, torchrun_command(count))

    def setup(self) -> tuple[bool, int, torch.device, int]:
        """Returns the result of `pytorch_setup()`: (use_ddp, local rank, device, GPU count)."""
        launch = read_launch()
        gpus = torch.cuda.device_count() if self._cuda else launch.local_size
        if launch.launcher == "srun":
            gpus = max(gpus, launch.local_size)
        return launch.launcher is not None, launch.local_rank, self.device, gpus

    def close(self) -> None:
        self.match_cpu_threads(self._own_threads)  # A resume may have changed the number.
        if self.group.launch.launcher and dist.is_initialized():
            dist.destroy_process_group()

    def begin_trial(self, seed: int) -> None:
        self.match_cpu_threads(self._own_threads)
        if self.compiles and not self._compiler_started:
            # The first use of torch.compile spends seconds probing the machine, which no trial
            # should pay.
            ones = torch.ones(8, device=self.device, requires_grad=True)
            torch.compile(lambda x: x.sin().sum())(ones).backward()
            self._compiler_started = True
        if "torch._dynamo" in sys.modules:  # A submission may compile functions of its own.
            torch.compiler.reset()
        self.monitor.reset_peak_memory()
        self.constant_attention_rate = None
        torch.manual_seed(seed)

    def keys(self, words: np.ndarray) -> Sequence[spec.RandomState]:
        return list((words % 2**31).astype(np.int32))

    def device_transfer(
        self, preprocess: DevicePreprocess | None, *, for_training: bool = False
    ) -> DeviceTransfer:
        return PyTorchTransfer(self.device, preprocess)

    def move(self, module: nn.Module) -> nn.Module:
        """Moves a fresh model to the device, and wraps it in DDP if the run uses that.

        `init_model_fn` calls this, because a submission may build a second model and train that.
        """
        return self.replicated(module.to(self.device))

    def replicated(self, module: nn.Module) -> nn.Module:
        """Wraps a model in DDP, if the run uses DDP and the model has no wrapper yet."""
        if not self.uses_ddp or module is not unwrap_module(module):
            return module
        return nn.parallel.DistributedDataParallel(
            module,
            [self.device] if self._cuda else None,
            find_unused_parameters=self.may_have_unused_parameters,
        )

    def prepare_model(self, model: spec.ModelInitState) -> spec.ModelInitState:
        module, state = self.replicated(model[0]), model[1]
        return (torch.compile(module) if self.compiles else module), state

    def prepare_loss(self, workload: spec.Workload) -> None:
        if self.compiles and callable(workload.loss_fn):
            cast(CompiledLoss, workload)._compiled_loss_fn = torch.compile(workload.loss_fn)
            add_mixin(workload, CompiledLoss)

    def broadcast_buffers(self, params: spec.ParameterContainer) -> None:
        if self.group.size > 1:
            for buffer in unwrap_module(params).buffers():
                dist.broadcast(buffer, 0)

    def match_cpu_threads(self, count: int | None) -> int | None:
        if count and count != torch.get_num_threads():
            torch.set_num_threads(count)
        return torch.get_num_threads() if self.device.type == "cpu" else None

    def are_params(self, value: object) -> bool:
        return isinstance(value, nn.Module)

    def end_step(self, params: spec.ParameterContainer) -> StepEnd | None:
        if not self._cuda:
            return None
        self._step_ends.append(_CudaStepEnd(self.device))
        if len(self._step_ends) > STEPS_AHEAD:
            self._step_ends.popleft().block_until_ready()
        return self._step_ends[-1]

    def wait(self) -> None:
        if self._cuda:
            torch.cuda.synchronize(self.device)

    def to_host(self, tensor: spec.Tensor) -> np.ndarray:
        tensor = torch.as_tensor(tensor).detach().cpu()
        return np.asarray(tensor.float() if tensor.dtype == torch.bfloat16 else tensor)

    def from_host(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        return self.by_rows(to_batch_dtype(tensor).to(self.device))

    def by_rows(self, tensor: Tensor) -> Tensor:
        """Splits a tensor by rows among this process's devices. Here there is only one device."""
        return tensor

    def named_arrays(self, params: spec.ParameterContainer) -> Iterator[tuple[str, np.ndarray]]:
        return ((name, self.to_host(p)) for name, p in unwrap_module(params).named_parameters())

    def isolated_randomness(self) -> contextlib.AbstractContextManager[object]:
        return torch.random.fork_rng(devices=[self.device] if self._cuda else [])

    def _choose_device(self) -> torch.device:
        return choose_device(self.options.device, read_launch())

    def _choose_to_compile(self) -> bool:
        """Returns whether to use torch.compile, which is the default on CUDA only."""
        requested = self.options.torch_compile
        is_too_old = torch.__version__.startswith("2.9.")
        if self._cuda and self.options.deterministic and is_too_old and requested is not False:
            logging.warning(
                "Before torch 2.10, --deterministic does not reach torch.compile, which picks "
                "kernels by timing them. So this run %s.",
                "may not repeat bit for bit" if requested else "is not compiled",
            )
            return bool(requested)
        return self._cuda if requested is None else requested


def current() -> PyTorchBackend:
    """Returns the run's back end, or outside a PyTorch run one with the default options."""
    backend = active.get_backend()
    if isinstance(backend, PyTorchBackend):
        return backend
    return PyTorchBackend(BackendOptions(), ControlGroup())
