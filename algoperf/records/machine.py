"""Describes the software and hardware of a run, under the keys of meta_data_0.json."""

import contextlib
import importlib.metadata
import platform
import re
import statistics
import subprocess
from pathlib import Path
from typing import Any

import psutil

import algoperf

LIBRARIES = (
    "torch",
    "torch_xla",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "numpy",
    "pillow",
    "scikit-learn",
)

# For each figure that nvidia-smi reports, this gives our key and the factor to our unit.
_GPU_FIGURES = {
    "utilization.gpu": ("compute.util", 0.01),
    "memory.total": ("mem.total", 1),
    "memory.used": ("mem.used", 1),
    "memory.free": ("mem.free", 1),
    "temperature.gpu": ("temp.current", 1),
}


def describe_machine() -> dict[str, Any]:
    """Returns the versions, the commit, the processors and the present load of this machine."""
    return {
        "os_platform": platform.platform(),
        "python_version": platform.python_version(),
        "python_compiler": platform.python_compiler(),
        "version.algoperf": algoperf.__version__,
        **{f"version.{name}": version for name in LIBRARIES if (version := version_of(name))},
        **_git_revision(Path(algoperf.__file__).parents[1]),
        "cpu_model_name": cpu_model_name(),
        "cpu_count": psutil.cpu_count(),
        **_utilisation(),
        **describe_gpus(),
    }


def version_of(distribution: str) -> str | None:
    """Returns a package's version without importing it, or None if it is not installed."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def cpu_model_name() -> str:
    with contextlib.suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()


def describe_gpus() -> dict[str, Any]:
    """Returns what nvidia-smi says of each GPU, and the averages. Without it, the count is 0."""
    query = ",".join(["name", "driver_version", *_GPU_FIGURES])
    report = _output_of("nvidia-smi", f"--query-gpu={query}", "--format=csv,noheader,nounits")
    gpus = [line.split(", ") for line in (report or "").splitlines()]
    facts: dict[str, Any] = {"gpu_count": len(gpus), "gpu.count": len(gpus)}
    if not gpus:
        return facts
    readings = [_gpu_reading(gpu[2:]) for gpu in gpus]
    for index, reading in enumerate(readings):
        facts |= {f"gpu.{index}.{key}": value for key, value in reading.items()}
    for key in readings[0]:
        facts[f"gpu.avg.{key}"] = statistics.fmean(r[key] for r in readings if key in r)
    return facts | dict(zip(("gpu_model_name", "gpu_driver"), gpus[0], strict=False))


def _gpu_reading(cells: list[str]) -> dict[str, float]:
    """Returns one GPU's figures under our keys, given its cells in nvidia-smi's report."""
    reading = {
        key: factor * float(cell)
        for (key, factor), cell in zip(_GPU_FIGURES.values(), cells, strict=False)
        if cell.isdigit()  # A partitioned GPU says "[N/A]".
    }
    if reading.get("mem.total") and "mem.used" in reading:
        reading["mem.util"] = reading["mem.used"] / reading["mem.total"]
    return reading


def _git_revision(root: Path) -> dict[str, str]:
    """Returns the harness's branch and commit, which are "unknown" if git cannot tell them."""

    def rev_parse(*arguments: str) -> str:
        is_checkout = (root / ".git").exists()
        output = is_checkout and _output_of("git", "-C", str(root), "rev-parse", *arguments)
        return output or "unknown"

    return {"git_branch": rev_parse("--abbrev-ref", "HEAD"), "git_commit_hash": rev_parse("HEAD")}


def _utilisation() -> dict[str, float]:
    """Returns how much of the CPU, the memory, the disks and the network is in use."""
    memory = psutil.virtual_memory()
    facts = {
        "cpu.util.avg_percent_since_last": psutil.cpu_percent(),
        "mem.total": memory.total,
        "mem.available": memory.available,
        "mem.used": memory.used,
        "mem.percent_used": memory.percent,
    }
    for key, function, attribute in (
        ("cpu.freq.current", "cpu_freq", "current"),
        ("mem.read_bytes_since_boot", "disk_io_counters", "read_bytes"),
        ("mem.write_bytes_since_boot", "disk_io_counters", "write_bytes"),
        ("net.bytes_sent_since_boot", "net_io_counters", "bytes_sent"),
        ("net.bytes_recv_since_boot", "net_io_counters", "bytes_recv"),
    ):
        # Containers and some platforms hide these counters.
        with contextlib.suppress(OSError, AttributeError, NotImplementedError, RuntimeError):
            facts[key] = getattr(getattr(psutil, function)(), attribute)
    return facts


def _output_of(*command: str) -> str | None:
    """Returns what a command prints, or None if it is missing, fails or hangs."""
    try:
        process = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return process.stdout.decode(errors="replace").strip()
