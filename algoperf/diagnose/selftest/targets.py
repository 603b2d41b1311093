"""The frameworks that can be tested here, and the devices that each of them finds."""

import importlib.util
import os
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from algoperf import backends
from algoperf.backends.base import BackendOptions
from algoperf.diagnose.worker import CallError
from algoperf.distributed.group import ControlGroup
from algoperf.records import accelerators, machine
from algoperf.records.accelerators import Accelerators

_KERNEL_TOLERANCE = 0.02  # A TPU multiplies in bfloat16.


@dataclass(frozen=True)
class DeviceTarget:
    name: str  # pytorch, jax, or xla for PyTorch through torch_xla.

    @property
    def framework(self) -> str:
        return "jax" if self.name == "jax" else "pytorch"

    @property
    def device(self) -> str:
        """The value of --device."""
        return "xla" if self.name == "xla" else "auto"

    @property
    def versions(self) -> str:
        packages = [*backends.FRAMEWORKS[self.framework], *["torch_xla"] * (self.name == "xla")]
        return ", ".join(f"{package} {machine.version_of(package)}" for package in packages)

    def could_use(self, present: Accelerators) -> bool:
        is_tpu = present.driver is None
        return self.name == "jax" or is_tpu == (self.name == "xla")

    def variables(self) -> dict[str, str]:
        """Returns what a process that runs it needs in its environment."""
        variables = {"TF_CPP_MIN_LOG_LEVEL": "2"}
        if self.name == "jax" and (chosen := os.environ.get("JAX_PLATFORMS", "")):
            # The CPU gives the outputs that the device's are compared with.
            variables["JAX_PLATFORMS"] = chosen if "cpu" in chosen else f"{chosen},cpu"
        if self.name == "xla" and "PJRT_DEVICE" not in os.environ:
            present = accelerators.find()
            variables["PJRT_DEVICE"] = "TPU" if present and self.could_use(present) else "CPU"
        return variables

    def instruments(self) -> ModuleType:
        if self.framework == "jax":
            from algoperf.diagnose.selftest import jax

            return jax
        from algoperf.diagnose.selftest import pytorch

        return pytorch


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    platform: str
    kind: str
    count: int
    per_process: int  # By one process.
    memory_gib: float | None  # Of each, if it is not the host's.
    compute_capability: int | None  # The major version, for an NVIDIA GPU.

    def __str__(self) -> str:
        return f"{self.count} x {self.kind}"


def installed() -> list[DeviceTarget]:
    names = [name for name in backends.FRAMEWORKS if not backends.missing_packages(name)]
    return [
        DeviceTarget(name) for name in names + ["xla"] * bool(importlib.util.find_spec("torch_xla"))
    ]


def launch_kernels(target: DeviceTarget) -> DeviceInfo:
    """Runs a matrix product and a convolution on each device, and compares them with NumPy's.

    A build for another generation of GPU starts, and lists its devices, and fails only here.
    """
    backend = backends.start(target.framework, BackendOptions(device=target.device), ControlGroup())
    generator = np.random.default_rng(0)
    matrix = generator.standard_normal((64, 64), np.float32)
    images_BCHW = generator.standard_normal((2, 8, 12, 12), np.float32)
    kernel_OCHW = generator.standard_normal((8, 8, 3, 3), np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(images_BCHW, (3, 3), (2, 3))
    expected = matrix @ matrix, np.einsum("bcyxhw,ochw->boyx", windows, kernel_OCHW)

    instruments = target.instruments()
    results = instruments.product_and_convolution(backend, matrix, images_BCHW, kernel_OCHW)
    for number, pair in enumerate(results):
        if not (error := max(map(relative_error, pair, expected))) <= _KERNEL_TOLERANCE:
            raise CallError(f"On device {number}, a result is off by {error:.0%}.")
    return DeviceInfo(
        platform=backend.platform,
        kind=backend.device_kind,
        count=max(len(results), backend.device_count),
        per_process=backend.device_count,
        memory_gib=instruments.device_memory_gib(backend),
        compute_capability=instruments.compute_capability(backend),
    )


def relative_error(measured: np.ndarray, expected: np.ndarray) -> float:
    """Returns the norm of the difference over that of `expected`, or infinity if either has NaN."""
    difference = np.linalg.norm(measured.astype(np.float64) - expected) / np.linalg.norm(expected)
    return float(difference) if np.isfinite(difference) else np.inf
