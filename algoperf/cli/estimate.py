"""`algoperf estimate`."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace

from absl import logging

from algoperf import backends, rules
from algoperf.cli import console
from algoperf.cli.submission_flags import SubmissionFlags
from algoperf.diagnose.estimate.forecast import Forecast, Forecaster, trials_in_a_score
from algoperf.errors import DONE, FAILED, UsageError, require_packages
from algoperf.fields import as_names, flag, same_flag
from algoperf.rules import hardware
from algoperf.rules.hardware import Devices
from algoperf.runner.loading.submission import find_submission
from algoperf.runner.loading.workload import WorkloadChoice, name_of
from algoperf.runner.settings import Settings as RunSettings
from algoperf.runner.tuning import read_search
from algoperf.storage.files import to_json
from algoperf.workloads import registry

_MAX_DEVICES = 256
_METHOD_NOTES = {
    "fake tensors": (
        "The figures count the tensors of an uncompiled step, as CUDA's kernels would allocate "
        "them. torch.compile usually needs less."
    ),
    "XLA's GPU compiler": "The figures are those of XLA's compiler for this GPU.",
    "XLA's CPU compiler": (
        "The figures are from XLA's CPU compiler. For the baseline they are from 10% below to 40% "
        "above those of its GPU compiler, which is used for a GPU if algoperf[cuda12] is installed."
    ),
}
_LIMITS_NOTE = (
    "The libraries' workspaces are left out, and so is any work that first happens after the "
    "second step. None of this has been compared with a real device: `algoperf selftest` does that."
)


@dataclass(frozen=True, kw_only=True)
class Settings(SubmissionFlags):
    hardware: str | None = flag(
        None, "A preset from `algoperf list`, such as 8xV100. If unset, the rules' hardware."
    )
    device_count: int | None = flag(None, "Overrides the preset's number of devices.", minimum=1)
    device_gib: int | None = flag(None, "Overrides the preset's memory of each device.", minimum=1)
    workloads: str | None = flag(
        None, "Names or files separated by commas, or all. If unset, the benchmark's base ones."
    )
    rules: str | None = flag(
        None,
        "The version of the rules. If unset, the newest that uses this hardware, or else 1.0.",
        choices=rules.VERSIONS,
    )
    workload_config: str | None = same_flag(RunSettings, "workload_config")
    global_batch_size: int | None = same_flag(RunSettings, "global_batch_size")
    eval_batch_size: int | None = same_flag(RunSettings, "eval_batch_size")
    micro_batches: int = same_flag(RunSettings, "micro_batches")
    precision: str = same_flag(RunSettings, "precision")
    json: bool = flag(False, "Print JSON in place of tables.")


def main(settings: Settings) -> int:
    console.set_up_logging(logging.ERROR)
    with_it = [v for v in rules.VERSIONS if rules.load(v).hardware == settings.hardware]
    version = settings.rules or (with_it[-1] if with_it else rules.DEFAULT_VERSION)
    preset = settings.hardware or rules.load(version).hardware
    devices = _devices(preset, settings)
    names = "workload_config", "global_batch_size", "eval_batch_size", "micro_batches", "precision"
    flags = {name: getattr(settings, name) for name in names}
    run = settings.as_run(rules=version, fake_data=True, **flags)
    runs = _checked_runs(run, settings.workloads)

    forecasts = {}
    with Forecaster(devices) as forecaster:
        for name, one_run in runs.items():
            print(f"Tracing {name} for {devices}.", file=sys.stderr)
            forecasts[name] = forecaster.forecast(one_run)
    notes = _general_notes(forecasts, run, devices)
    if settings.json:
        facts = {"framework": run.framework, "rules": version, "hardware": preset}
        print(to_json({**facts, "devices": devices, "workloads": forecasts, "notes": notes}))
    else:
        _print_tables(f"{run.submission_path} in {run.framework} on {devices}", forecasts, run)
        console.print_text(*_workload_notes(forecasts), *notes)
    return DONE if all(forecast.fits for forecast in forecasts.values()) else FAILED


def _devices(preset: str, settings: Settings) -> Devices:
    devices = hardware.devices_of(preset)
    if devices is None and settings.device_gib is None:
        raise UsageError(
            f"--hardware={preset} names no particular device. Pass --device_gib too, or a preset "
            "such as 4xA100."
        )
    devices = devices or Devices(model="device", count=1, memory_gib=0)
    count = settings.device_count or devices.count
    if count > _MAX_DEVICES:
        raise UsageError(f"--device_count={count} must be at most {_MAX_DEVICES}.")
    return replace(devices, count=count, memory_gib=settings.device_gib or devices.memory_gib)


def _checked_runs(run: RunSettings, workloads: str | None) -> dict[str, RunSettings]:
    """Returns a run for each workload, after all the checks that need no framework."""
    find_submission(run)
    require_packages("The estimate", *backends.FRAMEWORKS[run.framework])
    names = list(registry.TASKS) if workloads == "all" else as_names(workloads)
    runs = [replace(run, workload=name) for name in names or rules.load(run.rules).base_workloads]
    for one_run in runs:
        WorkloadChoice(one_run)
        read_search(one_run)
    return {name_of(one_run.workload): one_run for one_run in runs}


def _print_tables(title: str, forecasts: Mapping[str, Forecast], run: RunSettings) -> None:
    def memory_row(name: str, f: Forecast) -> list[str]:
        parts = f.parameters_gib, f.optimizer_state_gib, f.gradients_gib, f.activations_gib
        sizes = (_number(size, 2) for size in (*parts, f.step_gib, f.eval_gib, f.usable_gib))
        return [name, *sizes, {True: "yes", False: "NO", None: "unknown"}[f.fits]]

    def cost_row(name: str, f: Forecast) -> list[str]:
        teraflops = f.flops_per_step and f.flops_per_step / 1e12
        disk = _number(f.checkpoint_gib, 2), _number(f.disk_gib_per_trial, 0)
        hours = _number(f.device_hours_per_trial, 0)
        return [name, _number(f.batch_size, 0), _number(teraflops, 2), *disk, hours]

    print()
    console.print_wide_table(
        f"{title}: GiB on each device",
        ["Workload", "Params", "State", "Grads", "Activations", "Step", "Eval", "Usable", "Fits"],
        [memory_row(*item) for item in forecasts.items()],
    )
    console.print_wide_table(
        f"The cost of a trial that spends its whole budget under rules {run.rules}",
        ["Workload", "Batch", "TFLOP/step", "Checkpoint GiB", "Disk GiB", "Device hours"],
        [cost_row(*item) for item in forecasts.items()],
    )


def _number(value: float | None, digits: int) -> str:
    if value is None:
        return "-"
    return f"{value:,.{digits}f}" if digits else f"{math.ceil(value):,}"


def _workload_notes(forecasts: Mapping[str, Forecast]) -> list[str]:
    lines, workloads_by_caveat = [], dict[str, list[str]]()
    for name, forecast in forecasts.items():
        if forecast.error:
            lines.append(f"{name} could not be traced: {forecast.error}")
        if forecast.advice:
            lines.append(f"{name} does not fit. {forecast.advice}")
        for caveat in forecast.caveats:
            workloads_by_caveat.setdefault(caveat, []).append(name)
    return lines + [f"{', '.join(names)}: {text}" for text, names in workloads_by_caveat.items()]


def _general_notes(
    forecasts: Mapping[str, Forecast], run: RunSettings, devices: Devices
) -> list[str]:
    traced = [forecast for forecast in forecasts.values() if forecast.method]
    if not traced:
        return []
    trials = trials_in_a_score(run)
    hours = trials * sum(forecast.device_hours_per_trial or 0 for forecast in traced)
    disk = trials * sum(forecast.disk_gib_per_trial or 0 for forecast in traced)
    notes = [
        f"A score takes {trials} trials of each: at most {math.ceil(hours):,} device hours, not "
        f"counting evals, and {math.ceil(disk):,} GiB of checkpoints. "
        "--save_intermediate_checkpoints=false keeps only one for each trial.",
        *dict.fromkeys(_METHOD_NOTES[forecast.method or ""] for forecast in traced),
    ]
    if devices.are_tpus:
        notes.append("A TPU has a compiler of its own, which pads arrays, so these are rough.")
    return [*notes, _LIMITS_NOTE]
