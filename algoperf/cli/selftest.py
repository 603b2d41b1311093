"""Implements `algoperf selftest`, which tests this machine's devices with short trials."""

import collections
import platform
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from absl import logging

import algoperf
from algoperf.cli import console
from algoperf.data.images import kernel
from algoperf.data.pipeline.resources import usable_cores
from algoperf.diagnose.selftest import devices, schedule
from algoperf.diagnose.selftest.devices import DeviceTarget
from algoperf.diagnose.selftest.schedule import CheckReport
from algoperf.distributed.env import read_launch
from algoperf.errors import DONE, FAILED, UsageError, require_writable
from algoperf.fields import as_names, flag
from algoperf.records import accelerators, machine
from algoperf.storage.files import to_json, write_json

_MAX_MINUTES = 24 * 60


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Holds the flags of `algoperf selftest`."""

    minutes: float = flag(
        8,
        "Stop after this many minutes, and report the remaining checks as skipped. The most "
        "informative checks run first.",
    )
    output: Path | None = flag(
        None,
        "Also write the results to this JSON file, which is updated after each check. If it is a "
        "folder, the file is selftest.json in it.",
    )
    frameworks: str | None = flag(
        None,
        "Test only these of pytorch, jax and xla (PyTorch through torch_xla), separated by "
        "commas. If unset, all that are installed are tested.",
    )
    only: str | None = flag(
        None,
        "Run only the checks whose names contain one of these words, such as wmt,timm, and the "
        "checks that those depend on. If unset, all checks run.",
    )
    json: bool = flag(
        False,
        "Print the results as JSON at the end. The lines of progress then go to standard error.",
    )


def main(settings: Settings) -> int:
    console.set_up_logging(logging.ERROR)
    if not 0 < settings.minutes <= _MAX_MINUTES:
        raise UsageError(
            f"--minutes={settings.minutes:g} must be above 0, and at most {_MAX_MINUTES} (one day)."
        )
    if read_launch().launcher == "TPU":
        raise UsageError(
            "This machine is part of a TPU slice with several hosts, but the self-test can use "
            "only one. Run it on a slice with a single host, such as v4-8."
        )
    device_targets, output = _targets(settings), _output_file(settings.output)
    results: list[CheckReport] = []
    report: dict[str, Any] = {"machine": _machine(), "finished": False, "checks": results}
    stream = sys.stderr if settings.json else sys.stdout

    print(*(f"{key}: {value}" for key, value in report["machine"].items()), sep="\n", file=stream)
    print(file=stream, flush=True)
    for result in schedule.run_checks(
        device_targets, 60 * settings.minutes, as_names(settings.only)
    ):
        results.append(result)
        if output:
            write_json(output, report)
        if result.detail != schedule.TIME_WAS_UP:
            status = result.status.upper() if result.status == "failed" else result.status
            print(f"{status:8}{result.name}\n{'':8}{result.detail}", file=stream, flush=True)
    report["finished"] = True
    if output:
        write_json(output, report)

    print(f"\n{_closing_line(results)}", file=stream)
    if settings.json:
        print(to_json(report))
    return FAILED if any(result.status == "failed" for result in results) else DONE


def _closing_line(results: list[CheckReport]) -> str:
    """Returns the number of checks with each status, and what the time limit left undone."""
    counts = collections.Counter(result.status for result in results)
    line = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    line += "."
    if not_started := sum(result.detail == schedule.TIME_WAS_UP for result in results):
        line += f" The time ran out before {not_started} of the skipped checks could start."
        line += " Raise --minutes to run them."
    if cut_off := [result.name for result in results if result.detail.startswith(schedule.CUT_OFF)]:
        line += f" The time ran out during '{cut_off[0]}', which may be slow or may hang."
    return line


def _targets(settings: Settings) -> list[DeviceTarget]:
    """Returns the frameworks that --frameworks names, or else all that are installed."""
    installed = {target.name: target for target in devices.installed()}
    if not installed:
        raise UsageError(
            "Neither PyTorch nor JAX is installed. `algoperf doctor` gives the commands to "
            "install them."
        )
    names = as_names(settings.frameworks) or list(installed)
    if missing := [name for name in names if name not in installed]:
        raise UsageError(
            f"--frameworks names {missing[0]}, but on this machine there is only "
            f"{', '.join(installed)}."
        )
    return [installed[name] for name in names]


def _output_file(path: Path | None) -> Path | None:
    """Returns the file that --output names, after making sure that it can be written."""
    if path is None:
        return None
    file = path / "selftest.json" if path.is_dir() else path
    require_writable(file.absolute().parent, "--output")
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def _machine() -> dict[str, str]:
    """Returns the facts about this machine that a bug report needs."""
    accelerator, commit = accelerators.find(), machine.describe_machine()["git_commit_hash"]
    driver = f", driver {accelerator.driver}" if accelerator and accelerator.driver else ""
    return {
        "algoperf": f"{algoperf.__version__}, commit {commit[:12]}",
        "python": f"{platform.python_version()} on {platform.platform()}",
        "cpu": f"{machine.cpu_model_name()}, {usable_cores()} usable cores",
        "accelerators": f"{accelerator}{driver}"
        if accelerator
        else "none, so small models run on the CPU",
        "decoder": "Pillow" if isinstance(kernel.find(), str) else "the C kernel",
    }
