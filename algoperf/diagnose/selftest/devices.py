"""Finds the frameworks that can be tested here, and tests that each can run a kernel."""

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

_KERNEL_TOLERANCE = 0.02  # This is loose, because a TPU multiplies in bfloat16.


@dataclass(frozen=True)
class DeviceTarget:
    """Names one way to reach the devices: pytorch, jax, or xla for PyTorch through torch_xla."""

    name: str

    @property
    def framework(self) -> str:
        return "jax" if self.name == "jax" else "pytorch"

    @property
    def device(self) -> str:
        """Returns the value for --device."""
        return "xla" if self.name == "xla" else "auto"

    @property
    def versions(self) -> str:
        """Returns the names and versions of the framework's packages, as text."""
        packages = list(backends.FRAMEWORKS[self.framework])
        if self.name == "xla":
            packages.append("torch_xla")
        return ", ".join(f"{package} {machine.version_of(package)}" for package in packages)

    def could_use(self, accelerator: Accelerators) -> bool:
        """Returns whether this target is meant for the accelerator. JAX can use both kinds."""
        is_tpu = accelerator.driver is None
        return self.name == "jax" or is_tpu == (self.name == "xla")

    def variables(self) -> dict[str, str]:
        """Returns the environment variables that a process needs to run this target."""
        variables = {"TF_CPP_MIN_LOG_LEVEL": "2"}
        if self.name == "jax" and (platforms := os.environ.get("JAX_PLATFORMS", "")):
            # The checks also need the CPU, to compare the device's outputs with its own.
            variables["JAX_PLATFORMS"] = platforms if "cpu" in platforms else f"{platforms},cpu"
        if self.name == "xla" and "PJRT_DEVICE" not in os.environ:
            accelerator = accelerators.find()
            variables["PJRT_DEVICE"] = (
                "TPU" if accelerator and self.could_use(accelerator) else "CPU"
            )
        return variables

    def device_ops(self) -> ModuleType:
        """Returns this package's `jax.py` or `pytorch.py`, which offer the same operations."""
        if self.framework == "jax":
            from algoperf.diagnose.selftest import jax

            return jax
        from algoperf.diagnose.selftest import pytorch

        return pytorch


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """Describes the devices that a framework has found on this machine."""

    platform: str
    kind: str
    count: int
    per_process: int  # One process drives this many of them.
    memory_gib: float | None  # This is for each device, and None for a CPU.
    compute_capability: int | None  # This is the major version, for an NVIDIA GPU.

    def __str__(self) -> str:
        return f"{self.count} x {self.kind}"


def installed() -> list[DeviceTarget]:
    """Returns the targets whose packages are installed."""
    names = [name for name in backends.FRAMEWORKS if not backends.missing_packages(name)]
    if importlib.util.find_spec("torch_xla"):
        names.append("xla")
    return [DeviceTarget(name) for name in names]


def launch_kernels(target: DeviceTarget) -> DeviceInfo:
    """Runs a matrix product and a convolution on each device, and describes the devices.

    Raises a CallError if a result differs from NumPy's. Listing the devices would not be enough: a
    framework that was built for another generation of GPU fails only when it runs a kernel.
    """
    backend = backends.start(target.framework, BackendOptions(device=target.device), ControlGroup())
    generator = np.random.default_rng(0)
    matrix = generator.standard_normal((64, 64), np.float32)
    images_BCHW = generator.standard_normal((2, 8, 12, 12), np.float32)
    kernel_OCHW = generator.standard_normal((8, 8, 3, 3), np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(images_BCHW, (3, 3), (2, 3))
    expected = matrix @ matrix, np.einsum("bcyxhw,ochw->boyx", windows, kernel_OCHW)

    device_ops = target.device_ops()
    results = device_ops.product_and_convolution(backend, matrix, images_BCHW, kernel_OCHW)
    for number, pair in enumerate(results):
        if not (error := max(map(relative_error, pair, expected))) <= _KERNEL_TOLERANCE:
            raise CallError(
                f"On device {number}, a matrix product or a convolution differs from NumPy's by "
                f"{error:.0%}."
            )
    return DeviceInfo(
        platform=backend.platform,
        kind=backend.device_kind,
        count=max(len(results), backend.device_count),
        per_process=backend.device_count,
        memory_gib=device_ops.device_memory_gib(backend),
        compute_capability=device_ops.compute_capability(backend),
    )


def relative_error(measured: np.ndarray, expected: np.ndarray) -> float:
    """Returns `|measured - expected| / |expected|` in the L2 norm, or infinity if that is NaN."""
    difference = np.linalg.norm(measured.astype(np.float64) - expected) / np.linalg.norm(expected)
    return float(difference) if np.isfinite(difference) else np.inf
