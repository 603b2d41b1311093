"""Finds this machine's accelerators without a framework, and says what to install for them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from absl import logging

from algoperf.records import machine

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"  # Google's PCI vendor id. The keys below are its device ids.
_TPUS = {
    "0x0027": "v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
}
_BEFORE_TURING = re.compile(r"\b(G?V100S?|G?P100|P40?|TITAN V)\b")  # CUDA 13 cannot run these.
_FIRST_CUDA_13_DRIVER = 580


@dataclass(frozen=True)
class Accelerators:
    """Describes the GPUs or the TPU chips of this machine."""

    count: int
    name: str
    driver: str | None = None  # A TPU has none.

    def __str__(self) -> str:
        return f"{self.count} x {self.name}"

    def install_line(self, framework: str) -> str:
        """Returns the command that installs a build of the framework which can use them."""
        if self.driver is None:
            is_jax = framework == "jax"
            return "pip install '.[tpu]'" if is_jax else "pip install '.[xla]' 'torch_xla[tpu]'"
        major = self.driver.partition(".")[0]
        has_old_driver = major.isdigit() and int(major) < _FIRST_CUDA_13_DRIVER
        is_old = has_old_driver or _BEFORE_TURING.search(self.name)
        return f"pip install '.[cuda{12 if is_old else 13}]'"

    def how_to_use(self, framework: str) -> str:
        """Returns what to do about a framework that does not see them."""
        variable = "JAX_PLATFORMS" if framework == "jax" else "PJRT_DEVICE"
        hiding_values = {"CUDA_VISIBLE_DEVICES": ("", "-1"), variable: ("cpu", "CPU")}
        names = [name for name, values in hiding_values.items() if os.environ.get(name) in values]
        first_step = f"Unset {' and '.join(names)}, which can hide them. " if names else ""
        flag = ", and pass --device=xla" if self.driver is None and framework != "jax" else ""
        return f"{first_step}In a new environment, run `{self.install_line(framework)}`{flag}."


def find() -> Accelerators | None:
    """Returns the NVIDIA GPUs or else the TPU chips of this machine, if it has any."""
    gpus = machine.describe_gpus()
    if gpus["gpu_count"]:
        return Accelerators(gpus["gpu_count"], gpus["gpu_model_name"], gpus.get("gpu_driver", ""))
    google_vendor_files = (
        file for file in _PCI_DEVICES.glob("*/vendor") if file.read_text().strip() == _GOOGLE
    )
    models = (vendor.with_name("device").read_text().strip() for vendor in google_vendor_files)
    chips = [_TPUS[model] for model in models if model in _TPUS]
    return Accelerators(len(chips), f"TPU {chips[0]}") if chips else None


def warn_if_unused(framework: str) -> None:
    """Logs a warning if a run that has ended up on the CPU could have had an accelerator."""
    if accelerators := find():
        logging.warning(
            "THIS RUN IS ON THE CPU, although the machine has %s. %s To stay on the CPU without "
            "this warning, pass --device=cpu.",
            *(accelerators, accelerators.how_to_use(framework)),
        )
