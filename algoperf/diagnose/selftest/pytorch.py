"""Provides the self-test's direct operations on PyTorch's devices, outside of any trial."""

import copy
import importlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from algoperf import spec
from algoperf.backends.pytorch import PyTorchBackend, unwrap_module

# timm's ViT is set to the same layers as ours: no class token, mean pooling and the tanh GELU.
TIMM_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "imagenet_resnet": ("resnet50", {}),
    "imagenet_vit": (
        "vit_small_patch16_224",
        {"class_token": False, "global_pool": "avg", "fc_norm": False, "act_layer": "gelu_tanh"},
    ),
}


def product_and_convolution(backend: PyTorchBackend, *arrays: np.ndarray) -> list[Sequence[Any]]:
    """Returns each device's results for a matrix times itself and for a convolution."""
    devices = [backend.device]
    if backend.platform == "gpu":
        devices = [torch.device("cuda", number) for number in range(torch.cuda.device_count())]
    results: list[Sequence[Any]] = []
    for device in devices:
        matrix, images, kernel = (torch.from_numpy(array).to(device) for array in arrays)
        results.append([backend.to_host(x) for x in (matrix @ matrix, F.conv2d(images, kernel))])
    return results


def device_memory_gib(backend: PyTorchBackend) -> float | None:
    """Returns the memory of one device, or None if it is not known."""
    if backend.platform != "gpu":
        return None
    return torch.cuda.get_device_properties(backend.device).total_memory / 2**30


def compute_capability(backend: PyTorchBackend) -> int | None:
    """Returns the major compute capability of an NVIDIA GPU, or None for any other device."""
    return torch.cuda.get_device_capability()[0] if backend.platform == "gpu" else None


class DeviceTimer:
    """Times the device's work without the harness's clock, with CUDA events where they exist."""

    def __init__(self, backend: PyTorchBackend) -> None:
        self._backend, self._marks = backend, list[Any]()

    def mark(self, params: spec.ParameterContainer) -> None:
        """Records the time at which the device finishes the work that has been queued so far."""
        if self._backend.platform == "gpu":
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._backend.wait()
            self._marks.append(time.monotonic())

    def seconds(self) -> list[float]:
        """Waits for the device, and returns the seconds from the first mark to each mark."""
        self._backend.wait()
        if self._backend.platform == "gpu":
            return [self._marks[0].elapsed_time(mark) / 1000 for mark in self._marks]
        return [mark - self._marks[0] for mark in self._marks]


def on_the_cpu(workload: Any, params: Any, model_state: Any, batch: spec.Batch) -> tuple[Any, ...]:
    """Returns the model, its state and the batch on the CPU. `workload` must use a CPU back end."""
    module, _ = workload.init_model_fn(np.zeros(2, np.int32))
    module.load_state_dict({k: v.cpu() for k, v in unwrap_module(params).state_dict().items()})
    return module, model_state, tree_map_only(torch.Tensor, torch.Tensor.cpu, copy.copy(batch))


def eval_outputs(workload: Any, params: Any, model_state: Any, batch: spec.Batch) -> np.ndarray:
    """Returns the model's outputs for the batch in eval mode, as a NumPy array."""
    outputs = workload._eval_logits(params, model_state, batch, None)
    return workload._backend.to_host(outputs[0] if isinstance(outputs, tuple) else outputs)


def first_rows(batch: spec.Batch, count: int) -> spec.Batch:
    return tree_map_only(torch.Tensor, lambda rows: rows[:count], batch)


def timm_step(workload: Any, name: str, batch_size: int) -> Callable[[], None]:
    """Returns a function that takes one training step of timm's version of the workload's model.

    The step is set up as a tuned script would be: channels-last, with fused AdamW. It has the
    workload's precision, and is compiled if the workload is.
    """
    backend, size = workload._backend, workload.task.center_crop_size
    timm_name, options = TIMM_MODELS[name]
    options = options | {"img_size": size} if options else options
    model = importlib.import_module("timm").create_model(timm_name, **options)
    model = model.to(backend.device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    forward = torch.compile(model) if backend.compiles else model
    images = torch.randn(batch_size, 3, size, size, device=backend.device)
    images = images.contiguous(memory_format=torch.channels_last)
    labels = torch.randint(1000, (batch_size,), device=backend.device)
    uses_bfloat16 = backend.options.precision == "bfloat16"

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(backend.device.type, torch.bfloat16, uses_bfloat16):
            loss = F.cross_entropy(forward(images), labels)
        loss.backward()
        optimizer.step()

    return step
