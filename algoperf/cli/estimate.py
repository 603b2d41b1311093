"""Implements `algoperf estimate`, which predicts a submission's memory use and cost."""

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
from algoperf.fields import as_names, copy_flag, flag
from algoperf.rules import hardware
from algoperf.rules.hardware import Devices
from algoperf.runner import price
from algoperf.runner.loading.submission import find_submission
from algoperf.runner.loading.workload import WorkloadChoice, name_of
from algoperf.runner.settings import Settings as RunSettings
from algoperf.runner.tuning import read_search
from algoperf.storage.files import to_json
from algoperf.workloads import registry

_MAX_DEVICES = 256
# What to tell the user about each value of `Forecast.method`.
_METHOD_NOTES = {
    "fake tensors": (
        "The memory figures add up the tensors of an uncompiled step, as CUDA's kernels would "
        "allocate them. A step under torch.compile usually needs less."
    ),
    "XLA's GPU compiler": "The memory figures come from XLA's compiler for this GPU.",
    "XLA's CPU compiler": (
        "The memory figures come from XLA's CPU compiler. For the NAdamW baseline, they range "
        "from 10% below to 40% above those of its GPU compiler. To use that compiler for a GPU, "
        "install algoperf[cuda12]."
    ),
}
_LIMITS_NOTE = (
    "The figures leave out the workspaces of libraries such as cuDNN, and any work that first "
    "happens after the second step. They have never been compared with a real device. If you "
    "have one, `algoperf selftest` makes that comparison."
)


@dataclass(frozen=True, kw_only=True)
class Settings(SubmissionFlags):
    """Holds the flags of `algoperf estimate`."""

    hardware: str | None = flag(
        None,
        "Estimate for this hardware preset from `algoperf list`, such as 8xV100. If unset, it is "
        "the hardware that the rules specify.",
    )
    device_count: int | None = flag(
        None, "Estimate for this many devices. If unset, --hardware decides.", minimum=1
    )
    device_gib: int | None = flag(
        None,
        "Estimate for devices with this many GiB of memory each. If unset, --hardware decides.",
        minimum=1,
    )
    workloads: str | None = flag(
        None,
        "Estimate these workloads: names or .py files separated by commas, or all. If unset, "
        "they are the benchmark's workloads without their variants.",
    )
    rules: str | None = flag(
        None,
        "Use the workloads and time budgets of this version of the benchmark's rules. If unset, "
        "it is the newest version that specifies your --hardware, or else "
        f"{rules.DEFAULT_VERSION}.",
        choices=rules.VERSIONS,
    )
    workload_config: str | None = copy_flag(RunSettings, "workload_config")
    global_batch_size: int | None = copy_flag(RunSettings, "global_batch_size")
    eval_batch_size: int | None = copy_flag(RunSettings, "eval_batch_size")
    micro_batches: int = copy_flag(RunSettings, "micro_batches")
    precision: str = copy_flag(RunSettings, "precision")
    json: bool = flag(False, "Print the estimates as JSON, in place of tables.")


def main(settings: Settings) -> int:
    console.set_up_logging(logging.ERROR)
    matching_versions = [v for v in rules.VERSIONS if rules.load(v).hardware == settings.hardware]
    version = settings.rules or (
        matching_versions[-1] if matching_versions else rules.DEFAULT_VERSION
    )
    preset = settings.hardware or rules.load(version).hardware
    devices = _devices(preset, settings)
    names = "workload_config", "global_batch_size", "eval_batch_size", "micro_batches", "precision"
    flags = {name: getattr(settings, name) for name in names}
    run = settings.as_run(rules=version, fake_data=True, **flags)
    runs = _checked_runs(run, settings.workloads)

    forecasts = {}
    with Forecaster(devices) as forecaster:
        for name, workload_run in runs.items():
            print(f"Tracing {name} for {devices}.", file=sys.stderr)
            forecasts[name] = forecaster.forecast(workload_run)
    on_rules_hardware = hardware.is_the_rules_own(version, preset, devices.count)
    trials = []
    for name, forecast in forecasts.items():
        if forecast.method:
            trials.append(_planned_trial(runs[name], forecast, devices, on_rules_hardware))
            forecasts[name] = forecast.with_price(trials[-1].price.times(devices.count))
    notes, score_price = _general_notes(forecasts, run, devices), None
    if trials:
        count = trials_in_a_score(run)
        score_price = price.total([trial.price for trial in trials]).times(count * devices.count)
        subject = f"Price of {count} trials of each workload in accelerator hours"
        notes += [*price.remarks_on(trials), score_price.as_sentence(subject)]
    if settings.json:
        facts = {"framework": run.framework, "rules": version, "hardware": preset}
        results = {"workloads": forecasts, "score_price": score_price, "notes": notes}
        print(to_json({**facts, "devices": devices, **results}))
    else:
        _print_tables(f"{run.submission_path} in {run.framework} on {devices}", forecasts, run)
        console.print_text(*_workload_notes(forecasts), *notes)
    return DONE if all(forecast.fits for forecast in forecasts.values()) else FAILED


def _devices(preset: str, settings: Settings) -> Devices:
    """Returns the preset's devices, as changed by --device_count and --device_gib."""
    devices = hardware.devices_of(preset)
    if devices is None and settings.device_gib is None:
        raise UsageError(
            f"--hardware={preset} does not say how much memory a device has. Pass --device_gib "
            "too, or choose a preset such as 4xA100."
        )
    devices = devices or Devices(model="device", count=1, memory_gib=0)
    count = settings.device_count or devices.count
    if count > _MAX_DEVICES:
        raise UsageError(f"--device_count={count} must be at most {_MAX_DEVICES}.")
    return replace(devices, count=count, memory_gib=settings.device_gib or devices.memory_gib)


def _checked_runs(run: RunSettings, workloads: str | None) -> dict[str, RunSettings]:
    """Returns the settings of a run for each workload, by name.

    Everything that can be checked without a framework is checked here, so that a mistake is
    reported before any slow tracing.
    """
    find_submission(run)
    require_packages("The estimate", *backends.FRAMEWORKS[run.framework])
    names = list(registry.TASKS) if workloads == "all" else as_names(workloads)
    runs = [replace(run, workload=name) for name in names or rules.load(run.rules).base_workloads]
    for workload_run in runs:
        WorkloadChoice(workload_run)
        read_search(workload_run)
    return {name_of(workload_run.workload): workload_run for workload_run in runs}


def _planned_trial(
    run: RunSettings, forecast: Forecast, devices: Devices, on_rules_hardware: bool
) -> price.PlannedTrial:
    """Returns the trial on real data that a forecast is for."""
    device_hours = forecast.device_hours_per_trial
    return price.PlannedTrial(
        settings=replace(run, fake_data=False),
        budget_sec=device_hours and 3600 * device_hours / devices.count,
        on_rules_hardware=on_rules_hardware,
    )


def _print_tables(title: str, forecasts: Mapping[str, Forecast], run: RunSettings) -> None:
    def memory_row(name: str, forecast: Forecast) -> list[str]:
        parts = (
            forecast.parameters_gib,
            forecast.optimizer_state_gib,
            forecast.gradients_gib,
            forecast.activations_gib,
        )
        sizes = (
            _number(size, 2)
            for size in (*parts, forecast.step_gib, forecast.eval_gib, forecast.usable_gib)
        )
        return [name, *sizes, {True: "yes", False: "NO", None: "unknown"}[forecast.fits]]

    def cost_row(name: str, forecast: Forecast) -> list[str]:
        teraflops = forecast.flops_per_step and forecast.flops_per_step / 1e12
        disk = _number(forecast.checkpoint_gib, 2), _number(forecast.disk_gib_per_trial, 0)
        return [name, _number(forecast.batch_size, 0), _number(teraflops, 2), *disk]

    def price_row(name: str, forecast: Forecast) -> list[str]:
        hours = (
            forecast.device_hours_per_trial,
            forecast.worst_device_hours_per_trial,
            forecast.expected_device_hours_per_trial,
        )
        return [name, *(_number(figure, 0) for figure in hours)]

    print()
    console.print_wide_table(
        f"Memory for {title}, in GiB on each device",
        [
            "Workload",
            "Params",
            "Optimizer",
            "Grads",
            "Activations",
            "Step peak",
            "Eval peak",
            "Usable",
            "Fits",
        ],
        [memory_row(*item) for item in forecasts.items()],
    )
    console.print_wide_table(
        f"Cost of one trial that uses its whole time budget under rules {run.rules}",
        ["Workload", "Batch size", "TFLOP/step", "Checkpoint GiB", "Disk GiB"],
        [cost_row(*item) for item in forecasts.items()],
    )
    console.print_wide_table(
        "Accelerator hours of one trial",
        ["Workload", "Whole budget", "Worst, with evals", "Expected, with evals"],
        [price_row(*item) for item in forecasts.items()],
    )


def _number(value: float | None, digits: int) -> str:
    """Formats a table cell. With no digits after the point, the value is rounded up."""
    if value is None:
        return "-"
    return f"{value:,.{digits}f}" if digits else f"{math.ceil(value):,}"


def _workload_notes(forecasts: Mapping[str, Forecast]) -> list[str]:
    """Returns the errors, advice and caveats, naming together the workloads that share a caveat."""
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
    """Returns the notes on the disk space of a whole score, and on how far to trust the figures."""
    traced = [forecast for forecast in forecasts.values() if forecast.method]
    if not traced:
        return []
    trials = trials_in_a_score(run)
    disk = trials * sum(forecast.disk_gib_per_trial or 0 for forecast in traced)
    notes = [
        f"An official score needs {trials} trials of each workload. Together they write at most "
        f"{math.ceil(disk):,} GiB of checkpoints. To keep only one checkpoint for each trial, run "
        "with --save_intermediate_checkpoints=false.",
        *dict.fromkeys(_METHOD_NOTES[forecast.method or ""] for forecast in traced),
    ]
    if any(forecast.device_hours_per_trial is None for forecast in traced):
        del notes[0]  # A workload without a time budget sets no bound on the cost.
    if devices.are_tpus:
        notes.append(
            "The figures are only a rough guide for a TPU, whose own compiler pads arrays."
        )
    return [*notes, _LIMITS_NOTE]
