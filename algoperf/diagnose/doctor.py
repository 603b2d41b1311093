"""What is installed, what is missing, and what would be faster."""

import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import psutil
from PIL import features

import algoperf
from algoperf import backends
from algoperf.data import kernel
from algoperf.data.resources import default_worker_count, usable_cores
from algoperf.records import machine
from algoperf.workloads.classification.small import FashionMnistTask

# Each framework starts in a process of its own, where a broken install can crash harmlessly.
_PROBE = """
import json, sys
from algoperf import backends
backend = backends.current(sys.argv[1])
print(json.dumps([backend.device_count, backend.device_kind]))
"""
_PROBE_TIMEOUT_SEC = 120


@dataclass(frozen=True)
class Finding:
    topic: str
    state: Literal["ok", "note", "problem"]
    detail: str
    advice: str = ""


def examine() -> Iterator[Finding]:
    yield Finding("algoperf", "ok", f"{algoperf.__version__} on Python {platform.python_version()}")
    memory = f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory"
    cores = f"{usable_cores()} usable cores ({default_worker_count()} for input workers)"
    yield Finding("cpu", "ok", f"{machine.cpu_model_name()}, {cores}, {memory}")
    gpus = machine.describe_gpus()
    if count := gpus["gpu_count"]:
        yield Finding(
            "gpu", "ok", f"{count} x {gpus['gpu_model_name']}, driver {gpus['gpu_driver']}"
        )
    else:
        yield Finding("gpu", "note", "nvidia-smi finds none", "ImageNet at full size needs one.")

    yield from (_framework(name, has_gpu=count > 0) for name in backends.FRAMEWORKS)
    if all(map(backends.missing_packages, backends.FRAMEWORKS)):
        yield Finding("framework", "problem", "none is installed", "A run needs one of the two.")
    if isinstance(reason := kernel.find(), str):
        advice = f"It decodes over twice as fast as Pillow. {kernel.HOW_TO_BUILD}."
        yield Finding("image kernel", "note", f"not in use, as {reason}", advice)
    else:
        yield Finding("image kernel", "ok", "built, and agrees with Pillow")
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


def _optional(topic: str, found: object, advice: str) -> Finding:
    return (
        Finding(topic, "ok", str(found)) if found else Finding(topic, "note", "not found", advice)
    )


def _framework(name: str, has_gpu: bool) -> Finding:
    if missing := backends.missing_packages(name):
        return Finding(
            name, "note", f"lacks {', '.join(missing)}", f"pip install {' '.join(missing)}"
        )
    versions = ", ".join(f"{p} {machine.version_of(p)}" for p in backends.FRAMEWORKS[name])
    try:
        probe = subprocess.run(
            [sys.executable, "-P", "-c", _PROBE, name],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            text=True,
            timeout=_PROBE_TIMEOUT_SEC,
        )
    except subprocess.TimeoutExpired:
        return Finding(name, "problem", f"{versions} hangs at start", "Check the device's driver.")
    if probe.returncode:
        reason = (probe.stderr.strip().splitlines() or [f"status {probe.returncode}"])[-1]
        return Finding(name, "problem", f"{versions} does not start: {reason}", "Install it again.")
    count, kind = json.loads(probe.stdout.splitlines()[-1])
    detail = f"{versions} on {count} x {kind}"
    if has_gpu and kind == "cpu":
        return Finding(name, "note", detail, "It does not see the GPU: install its CUDA build.")
    return Finding(name, "ok", detail)
