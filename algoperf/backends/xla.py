"""Runs torch_xla under SPMD, where each process drives all the devices of its host."""

import os

import numpy as np
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import Tensor, nn

from algoperf import spec
from algoperf.backends.base import STEPS_AHEAD, BackendOptions, require_process_count
from algoperf.backends.monitors.xla import RecompileWatch, XlaMonitor
from algoperf.backends.pytorch import PyTorchBackend, keep_jax_on_the_cpu
from algoperf.backends.transfer.xla import XlaTransfer
from algoperf.data.pipeline import rng
from algoperf.data.pipeline.batches import DevicePreprocess
from algoperf.distributed.group import ControlGroup
from algoperf.errors import UsageError


def mesh_shape(sharding: frozenset[str], devices: int) -> tuple[int, int, int]:
    """Returns into how many parts a batch is split by examples, image rows and image columns."""
    if "spatial" not in sharding or devices == 1:
        return devices, 1, 1
    multiple = 4 if "batch" in sharding else 2
    if devices % multiple:
        raise UsageError(
            f"--spmd_sharding={','.join(sorted(sharding))} needs a multiple of {multiple} devices, "
            f"and there are {devices}. Use --spmd_sharding=batch."
        )
    return (2, 2, devices // 4) if "batch" in sharding else (1, devices // 2, 2)


class XlaBackend(PyTorchBackend):
    """Runs a PyTorch submission on XLA devices, such as TPUs, as if they were one device.

    Operations are recorded lazily, and each step is compiled and run as one program.
    """

    compile_cache_variable = "XLA_PERSISTENT_CACHE_PATH"
    is_spmd = True
    warm_cache_description = "XLA keeps what it compiled"

    def __init__(self, options: BackendOptions, group: ControlGroup) -> None:
        super().__init__(options, group)
        self.compiles, self.uses_ddp = True, False
        self.process_index = xr.process_index()
        self.device_count = count = xr.global_runtime_device_count()
        self.device_kind = f"XLA {xr.device_type()}"
        self.platform = "tpu" if xr.device_type() == "TPU" else "cpu"
        shape = mesh_shape(options.spmd_sharding, count)
        self._image_mesh = xs.Mesh(np.arange(count), shape, ("batch", "rows", "columns"))
        self._row_mesh = xs.Mesh(np.arange(count), (count,), ("batch",))
        self._seed: int | None = None
        self.monitor = XlaMonitor(self.device, group.rank, compiles=True)
        self._recompiles = RecompileWatch()

    @classmethod
    def configure_process(cls, options: BackendOptions, group: ControlGroup) -> None:
        keep_jax_on_the_cpu()
        # Each step is one program, and by default a TPU's runtime lets the host queue 32 of them.
        os.environ.setdefault("XLA_TPU_MAX_INFLIGHT_COMPUTATIONS", str(STEPS_AHEAD))
        xr.use_spmd()
        # This call starts the runtime, which has to happen before any backward pass.
        xr.global_runtime_device_count()
        require_process_count("torch_xla", xr.process_count(), group)
        if group.size > 1 and "spatial" in options.spmd_sharding:
            raise UsageError("Spatial sharding works on one host only. Use --spmd_sharding=batch.")
        # A submission's own calls of torch.compile become part of the step's program.
        torch.compiler.set_stance("force_eager")
        # To a submission, all the hosts are one process.
        os.environ.update(RANK="0", WORLD_SIZE="1")
        os.environ.pop("LOCAL_RANK", None)

    def setup(self) -> tuple[bool, int, torch.device, int]:
        """Reports a single rank without DDP on every host, since all run the same program."""
        return False, 0, self.device, 1

    def close(self) -> None:
        """Does nothing, because XLA's runtime lasts as long as the process."""

    def begin_trial(self, seed: int) -> None:
        torch.manual_seed(seed)
        torch_xla.manual_seed(seed)
        met.clear_all()
        self._seed, self._recompiles = seed, RecompileWatch()

    def device_transfer(
        self, preprocess: DevicePreprocess | None, *, for_training: bool = False
    ) -> XlaTransfer:
        meshes = self._image_mesh, self._row_mesh
        return XlaTransfer(self.device, *meshes, preprocess, is_multi_process=self.group.size > 1)

    def by_rows(self, tensor: Tensor) -> Tensor:
        """Splits a tensor by rows among all devices."""
        xs.mark_sharding(tensor, self._row_mesh, ("batch", *[None] * (tensor.ndim - 1)))
        return tensor

    def move(self, module: nn.Module) -> nn.Module:
        """Moves a model to the device, and ties again the shared weights that this unties."""
        first_names: dict[Tensor, str] = {}
        parameters = module.named_parameters(remove_duplicate=False)
        ties = {name: first_names.setdefault(p, name) for name, p in parameters}
        module = module.to(self.device)
        for name, first_name in ties.items():
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, module.get_parameter(first_name))
        return module

    def prepare_model(self, model: spec.ModelInitState) -> spec.ModelInitState:
        module, state = model
        is_on_device = all(p.device.type == "xla" for p in module.parameters())
        return (module if is_on_device else self.move(module)), state

    def prepare_loss(self, workload: spec.Workload) -> None:
        """Does nothing, because XLA compiles the loss with the rest of the step."""

    def broadcast_buffers(self, params: spec.ParameterContainer) -> None:
        """Does nothing: under SPMD there is one copy of the model, so no buffers to broadcast."""

    def begin_step(self, step: int) -> None:
        # Each step is seeded afresh. The generator advances at every sync, so evals would otherwise
        # change what training draws.
        torch_xla.manual_seed(rng.derive_seed(self._seed or 0, "xla", step) % 2**31)
        self._recompiles.begin_step()

    def flush(self) -> None:
        torch_xla.sync()

    def end_step(self, params: spec.ParameterContainer) -> None:
        torch_xla.sync()
        self._recompiles.end_step()

    def wait(self) -> None:
        torch_xla.sync(wait=True)
        xm.wait_device_ops()

    def _choose_device(self) -> torch.device:
        return torch_xla.device()
