"""`algoperf selftest`."""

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
from algoperf.diagnose.selftest import schedule, targets
from algoperf.diagnose.selftest.schedule import CheckReport
from algoperf.diagnose.selftest.targets import DeviceTarget
from algoperf.distributed.env import read_launch
from algoperf.errors import DONE, FAILED, UsageError, require_writable
from algoperf.fields import as_names, flag
from algoperf.records import accelerators, machine
from algoperf.storage.files import to_json, write_json

_MAX_MINUTES = 24 * 60


@dataclass(frozen=True, kw_only=True)
class Settings:
    minutes: float = flag(8, "How long it may take. The checks that are left then are skipped.")
    output: Path | None = flag(
        None, "A JSON file that is rewritten after each check. A folder gets selftest.json."
    )
    frameworks: str | None = flag(
        None, "Some of pytorch, jax and xla, separated by commas. If unset, all that are installed."
    )
    only: str | None = flag(
        None, "Run only the checks whose names have one of these words, such as wmt,timm."
    )
    json: bool = flag(False, "Print JSON at the end, and the results on standard error till then.")


def main(settings: Settings) -> int:
    console.set_up_logging(logging.ERROR)
    if not 0 < settings.minutes <= _MAX_MINUTES:
        raise UsageError(f"--minutes={settings.minutes:g} must be above 0, and at most a day.")
    if read_launch().launcher == "TPU":
        raise UsageError(
            "This is one host of a TPU slice that has several, and the self-test uses one machine. "
            "Run it on a slice of one host, such as v4-8."
        )
    chosen, output = _targets(settings), _output_file(settings.output)
    results: list[CheckReport] = []
    report: dict[str, Any] = {"machine": _machine(), "finished": False, "checks": results}
    stream = sys.stderr if settings.json else sys.stdout

    print(*(f"{key}: {value}" for key, value in report["machine"].items()), sep="\n", file=stream)
    print(file=stream, flush=True)
    for result in schedule.run_checks(chosen, 60 * settings.minutes, as_names(settings.only)):
        results.append(result)
        if output:
            write_json(output, report)
        if result.detail != schedule.TIME_WAS_UP:
            status = result.status.upper() if result.status == "failed" else result.status
            print(f"{status:8}{result.name}\n{'':8}{result.detail}", file=stream, flush=True)
    report["finished"] = True
    if output:
        write_json(output, report)

    counts = collections.Counter(result.status for result in results)
    closing = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "skipped"))
    if late := sum(result.detail == schedule.TIME_WAS_UP for result in results):
        closing += f". For {late} of those the time was up: more --minutes would run them"
    if cut := [result.name for result in results if result.detail.startswith(schedule.CUT_OFF)]:
        closing += f". '{cut[0]}' was cut off, so it is not known whether it hangs"
    print(f"\n{closing}.", file=stream)
    if settings.json:
        print(to_json(report))
    return FAILED if counts["failed"] else DONE


def _targets(settings: Settings) -> list[DeviceTarget]:
    installed = {target.name: target for target in targets.installed()}
    if not installed:
        raise UsageError("Neither PyTorch nor JAX is installed. `algoperf doctor` says how.")
    names = as_names(settings.frameworks) or list(installed)
    if absent := [name for name in names if name not in installed]:
        raise UsageError(
            f"--frameworks names {absent[0]}, but there is only {', '.join(installed)}."
        )
    return [installed[name] for name in names]


def _output_file(path: Path | None) -> Path | None:
    if path is None:
        return None
    file = path / "selftest.json" if path.is_dir() else path
    require_writable(file.absolute().parent, "--output")
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def _machine() -> dict[str, str]:
    """Returns what a bug report needs to say of this machine."""
    present, commit = accelerators.find(), machine.describe_machine()["git_commit_hash"]
    driver = f", driver {present.driver}" if present and present.driver else ""
    return {
        "algoperf": f"{algoperf.__version__}, commit {commit[:12]}",
        "python": f"{platform.python_version()} on {platform.platform()}",
        "cpu": f"{machine.cpu_model_name()}, {usable_cores()} usable cores",
        "accelerators": f"{present}{driver}" if present else "none, so the checks are scaled down",
        "decoder": "Pillow" if isinstance(kernel.find(), str) else "the C kernel",
    }
