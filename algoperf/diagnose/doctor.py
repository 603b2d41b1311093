"""What is installed, what is missing, and what would be faster."""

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
from algoperf.diagnose.selftest import targets
from algoperf.diagnose.worker import CallError, Worker
from algoperf.errors import UsageError
from algoperf.records import accelerators, machine
from algoperf.records.accelerators import Accelerators
from algoperf.workloads.common.classification.small import FashionMnistTask

_PROBE_TIMEOUT_SEC = 120


@dataclass(frozen=True)
class Diagnosis:
    topic: str
    state: Literal["ok", "note", "problem"]
    detail: str
    advice: str = ""


def examine() -> Iterator[Diagnosis]:
    yield Diagnosis(
        "algoperf", "ok", f"{algoperf.__version__} on Python {platform.python_version()}"
    )
    memory = f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory"
    cores = f"{usable_cores()} usable cores ({default_worker_count()} for input workers)"
    yield Diagnosis("cpu", "ok", f"{machine.cpu_model_name()}, {cores}, {memory}")
    if found := accelerators.find():
        driver = f", driver {found.driver}" if found.driver else ""
        yield Diagnosis("gpu" if driver else "tpu", "ok", f"{found}{driver}")
    else:
        yield Diagnosis("gpu", "note", "nvidia-smi finds none", "ImageNet at full size needs one.")

    yield from (_framework(name, found) for name in backends.FRAMEWORKS)
    if machine.version_of("torch_xla"):
        yield _framework("xla", found)
    if all(map(backends.missing_packages, backends.FRAMEWORKS)):
        yield Diagnosis("framework", "problem", "none is installed", "A run needs one of the two.")
    if isinstance(reason := kernel.find(), str):
        advice = f"It decodes over twice as fast as Pillow. {kernel.HOW_TO_BUILD}."
        yield Diagnosis("image kernel", "note", f"not in use, as {reason}", advice)
    else:
        yield Diagnosis("image kernel", "ok", "built, and agrees with Pillow")
    yield _optional(
        "jpeg",
        features.check_feature("libjpeg_turbo")
        and f"Pillow {features.version('pil')}, libjpeg-turbo",
        "Pillow's own wheel has libjpeg-turbo, which decodes faster.",
    )
    yield _optional(
        "c++ compiler",
        shutil.which(os.environ.get("CXX", "g++")) or shutil.which("clang++"),
        "--torch_compile needs one: install g++.",
    )
    for topic, package, use in (
        ("digits", "scikit-learn", "its data"),
        ("gs://", "gcsfs", "data in Google Cloud Storage"),
        ("s3://", "s3fs", "data in S3"),
        ("wandb", "wandb", "--use_wandb"),
    ):
        version = machine.version_of(package)
        yield _optional(
            topic, version and f"{package} {version}", f"For {use}: pip install {package}"
        )
    folder = FashionMnistTask.system_folder
    yield _optional(
        "fashion_mnist",
        folder and folder.is_dir() and str(folder),
        "Install Debian's dataset-fashion-mnist, or pass --data_dir.",
    )


def _optional(topic: str, found: object, advice: str) -> Diagnosis:
    return (
        Diagnosis(topic, "ok", str(found))
        if found
        else Diagnosis(topic, "note", "not found", advice)
    )


def _framework(name: str, present: Accelerators | None) -> Diagnosis:
    """Starts it in a process of its own, where a broken install can crash harmlessly."""
    target = targets.DeviceTarget(name)
    line = present.install_line(target.framework) if present else f"pip install '.[{name}]'"
    if missing := backends.missing_packages(target.framework):
        return Diagnosis(name, "note", f"lacks {', '.join(missing)}", line)
    try:
        with Worker(target.variables()) as worker:
            devices = worker.call(targets.launch_kernels, target, timeout_sec=_PROBE_TIMEOUT_SEC)
    except TimeoutError:
        detail = f"{target.versions} hangs at start"
        return Diagnosis(name, "problem", detail, "Check the device's driver.")
    except (CallError, UsageError) as error:
        advice = f"Unless the device is in use, run `{line}` in a new environment."
        return Diagnosis(name, "problem", f"{target.versions} cannot run a kernel: {error}", advice)
    detail = f"{target.versions} on {devices}"
    if present and devices.platform == "cpu" and target.could_use(present):
        advice = f"It does not see the {present}. {present.how_to_use(target.framework)}"
        return Diagnosis(name, "note", detail, advice)
    return Diagnosis(name, "ok", f"{detail}, which ran a matrix product and a convolution")
