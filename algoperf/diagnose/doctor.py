"""Checks the installation: what works, what is missing, and what would make runs faster."""

import os
import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import psutil
from PIL import features

import algoperf
from algoperf import backends
from algoperf.data.images import kernel
from algoperf.data.pipeline.resources import default_worker_count, usable_cores
from algoperf.diagnose.selftest.devices import DeviceTarget, launch_kernels
from algoperf.diagnose.worker import CallError, Worker
from algoperf.errors import UsageError
from algoperf.records import accelerators, machine
from algoperf.records.accelerators import Accelerators
from algoperf.workloads.common.classification.small import FashionMnistTask

_PROBE_TIMEOUT_SEC = 120


@dataclass(frozen=True)
class Diagnosis:
    """Describes one component of the installation, as a row of `algoperf doctor`.

    The state "note" marks something optional that is missing, and "problem" something broken.
    """

    topic: str
    state: Literal["ok", "note", "problem"]
    detail: str
    advice: str = ""


def examine() -> Iterator[Diagnosis]:
    """Yields a diagnosis of the hardware, of each framework and of each optional package."""
    yield Diagnosis(
        "algoperf", "ok", f"{algoperf.__version__} on Python {platform.python_version()}"
    )
    memory = f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory"
    cores = f"{usable_cores()} usable cores ({default_worker_count()} for input workers)"
    yield Diagnosis("cpu", "ok", f"{machine.cpu_model_name()}, {cores}, {memory}")
    if accelerator := accelerators.find():
        driver = f", driver {accelerator.driver}" if accelerator.driver else ""
        yield Diagnosis("gpu" if driver else "tpu", "ok", f"{accelerator}{driver}")
    else:
        yield Diagnosis(
            "gpu", "note", "nvidia-smi finds no GPU", "You need one to train ImageNet at full size."
        )

    yield from (_framework(name, accelerator) for name in backends.FRAMEWORKS)
    if machine.version_of("torch_xla"):
        yield _framework("xla", accelerator)
    if all(map(backends.missing_packages, backends.FRAMEWORKS)):
        yield Diagnosis(
            "framework",
            "problem",
            "neither PyTorch nor JAX is installed",
            "A run needs one of them.",
        )
    if isinstance(c_kernel := kernel.find(), str):
        advice = (
            "This optional C extension decodes JPEGs over twice as fast as Pillow. "
            f"{kernel.HOW_TO_BUILD}."
        )
        yield Diagnosis("image kernel", "note", f"not in use, because {c_kernel}", advice)
        return
    detail = f"built with libjpeg-turbo {c_kernel.libjpeg_version}, and gives Pillow's pixels"
    if c_kernel.has_own_decoder:
        yield Diagnosis("image kernel", "ok", detail)
    else:
        advice = (
            "The kernel does not know this version, so it leaves the Huffman decoding to it, which "
            "is slower. For full speed, build with a version from 2.0.5 to 3.2; see docs/input.md."
        )
        yield Diagnosis("image kernel", "note", detail, advice)
    yield _optional(
        "jpeg",
        features.check_feature("libjpeg_turbo")
        and f"Pillow {features.version('pil')}, libjpeg-turbo",
        "Install Pillow from its official wheel, which decodes faster with libjpeg-turbo.",
    )
    yield _optional(
        "c++ compiler",
        shutil.which(os.environ.get("CXX", "g++")) or shutil.which("clang++"),
        "--torch_compile needs a C++ compiler, so install g++ if you want it.",
    )
    for topic, package, purpose in (
        ("digits", "scikit-learn", "the digits workload"),
        ("gs://", "gcsfs", "data in Google Cloud Storage"),
        ("s3://", "s3fs", "data in S3"),
        ("wandb", "wandb", "--use_wandb"),
    ):
        version = machine.version_of(package)
        yield _optional(
            topic, version and f"{package} {version}", f"For {purpose}: pip install {package}"
        )
    folder = FashionMnistTask.system_folder
    yield _optional(
        "fashion_mnist",
        folder and folder.is_dir() and str(folder),
        "To train on it, install Debian's package dataset-fashion-mnist, or run `algoperf data "
        "prepare --fashion_mnist`.",
    )


def _optional(topic: str, detail: object, advice: str) -> Diagnosis:
    """Returns the diagnosis of an optional component, which is missing if `detail` is false."""
    if detail:
        return Diagnosis(topic, "ok", str(detail))
    return Diagnosis(topic, "note", "not found", advice)


def _framework(name: str, accelerator: Accelerators | None) -> Diagnosis:
    """Returns whether a framework is installed, can run kernels and sees the accelerator.

    The framework starts in a child process, where a broken install can crash harmlessly.
    """
    target = DeviceTarget(name)
    install = (
        accelerator.install_line(target.framework) if accelerator else f"pip install '.[{name}]'"
    )
    if missing := backends.missing_packages(target.framework):
        return Diagnosis(
            name, "note", f"not installed (no {', '.join(missing)})", f"To use it: {install}"
        )
    try:
        with Worker(target.variables()) as worker:
            devices = worker.call(launch_kernels, target, timeout_sec=_PROBE_TIMEOUT_SEC)
    except TimeoutError:
        detail = f"{target.versions} did not start within {_PROBE_TIMEOUT_SEC} s"
        return Diagnosis(name, "problem", detail, "Check the device's driver.")
    except (CallError, UsageError) as error:
        advice = (
            f"Check that no other job holds the device. If none does, run `{install}` in a new "
            "environment."
        )
        return Diagnosis(name, "problem", f"{target.versions} cannot run a kernel: {error}", advice)
    detail = f"{target.versions} on {devices}"
    if accelerator and devices.platform == "cpu" and target.could_use(accelerator):
        advice = f"It does not see the {accelerator}. {accelerator.how_to_use(target.framework)}"
        return Diagnosis(name, "note", detail, advice)
    return Diagnosis(name, "ok", f"{detail}, tested with a matrix product and a convolution")
