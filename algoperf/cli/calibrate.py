"""`algoperf calibrate` measures targets and time budgets for workloads on this hardware.

It runs two suites, the tuning and the reruns. suites/calibration.py has the method.
"""

import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from algoperf.cli import console
from algoperf.cli.suite_run import print_dry_run, run_jobs
from algoperf.errors import DONE, FAILED, STOPPED, UsageError
from algoperf.fields import copy_flag, flag, forwarded_flags
from algoperf.records.suite_folder import CalibrationOutput
from algoperf.runner.settings import Settings as RunSettings
from algoperf.storage import client
from algoperf.storage.files import to_json
from algoperf.suites import calibration
from algoperf.suites.calibration import Calibration
from algoperf.suites.options import SET_BY_THE_SUITE, SuiteOptions
from algoperf.suites.run import SuiteRun
from algoperf.suites.suite import Suite, load_suite, make_suite

_DEFAULT_OPTIONS = {
    "submissions": calibration.STANDARD_ALGORITHMS,
    "trials": calibration.TRIALS,
    "studies": calibration.SEEDS,
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `algoperf calibrate`."""

    suite: str | None = flag(
        None,
        "SUITE: the suite whose workloads to calibrate, as a file or a built-in name.",
        positional="SUITE",
    )
    workload: str | None = flag(
        None,
        "A workload to calibrate, as a built-in name or a .py file. With it, no SUITE is needed.",
    )
    framework: str | None = flag(
        None, "The framework to calibrate in. It is another name for --frameworks."
    )
    experiment_dir: Path | str = copy_flag(RunSettings, "experiment_dir")
    output_dir: Path | None = flag(
        None,
        "The folder for calibrated.yaml and each workload's JSON file. If unset, "
        "--experiment_dir, or ./suite_results if that is a bucket.",
    )
    dry_run: bool = flag(False, "Print the plan and the commands of the tuning, and start nothing.")
    json: bool = flag(False, "Print JSON in place of tables.")
    options: Mapping[str, Any] = forwarded_flags(SuiteOptions)
    flags: Mapping[str, Any] = forwarded_flags(RunSettings, SET_BY_THE_SUITE)

    def load(self, **options: Any) -> Suite:
        """Returns the named suite, or a suite for --workload, with `options` applied."""
        shorthands = {"workloads": self.workload, "frameworks": self.framework}
        options |= {name: value for name, value in shorthands.items() if value}
        if self.suite:
            return load_suite(self.suite, options, self.flags)
        if "workloads" not in options:
            raise UsageError("Name a suite or a --workload, as in `algoperf calibrate laptop`.")
        table = {"submissions": "nadamw", "trials": 5}
        return make_suite("calibration", table, Path(), options, self.flags)


@console.without_repeats()
def main(settings: Settings) -> int:
    console.set_up_logging()
    suite, root = settings.load(**{**_DEFAULT_OPTIONS, **settings.options}), settings.experiment_dir
    # The suite that is written at the end keeps its own submissions, trials and studies.
    original_suite = settings.load(
        **{k: v for k, v in settings.options.items() if k not in _DEFAULT_OPTIONS}
    )
    output = CalibrationOutput.default_for(root)
    if settings.output_dir:
        output = CalibrationOutput(settings.output_dir)

    def phase_run(phase: str, phase_suite: Suite) -> SuiteRun:
        phase_dir = f"{root}/{phase}" if client.is_url(root) else Path(root, phase)
        phase_suite = replace(phase_suite, name=f"{suite.name}, {phase}")
        return SuiteRun(phase_suite, phase_dir, output.of_phase(phase), dry_run=settings.dry_run)

    tuning = phase_run("tuning", calibration.tuning_suite(suite, root))
    if settings.dry_run:
        print_dry_run(tuning, settings.json)
        return DONE
    if run_jobs(tuning, settings.json) is None:
        return STOPPED
    reruns = phase_run("reruns", calibration.rerun_suite(suite, tuning))
    if run_jobs(reruns, settings.json) is None:
        return STOPPED
    if failed_count := len(reruns.unfinished_jobs):
        message = f"{failed_count} rerun(s) failed, so no target or budget was set."
        print(f"error: {message} Run the same command again to retry them.", file=sys.stderr)
        return FAILED

    calibrations = calibration.conclude(reruns)
    output.write_suite(calibration.calibrated_yaml(original_suite, calibrations))
    for result in calibrations:
        output.write_workload_config(result.workload, result.settings)
    if settings.json:
        print(to_json(calibrations))
    else:
        _print_results(calibrations, output)
    if failed_count := len(tuning.unfinished_jobs):
        print(
            f"error: {failed_count} tuning job(s) failed, so the best hyperparameters were chosen "
            "without them.",
            file=sys.stderr,
        )
    return FAILED if failed_count else DONE


def _print_results(calibrations: Sequence[Calibration], output: CalibrationOutput) -> None:
    def row(result: Calibration) -> list[str]:
        values, settings = result.best_values, result.settings
        return [
            *(result.workload, result.algorithm, f"{result.steps:,}"),
            f"{result.metric} {settings['validation_target_value']:g}",
            f"{min(values):.4g} to {max(values):.4g}",
            f"{settings['step_hint']:,}",
            console.duration(settings["max_allowed_runtime_sec"]),
        ]

    columns = ["Workload", "Best", "Steps", "Target", "Reruns", "Step hint", "Budget"]
    console.print_table("Calibration", columns, map(row, calibrations))
    suite = shlex.quote(str(output.suite_file))
    config = shlex.quote(str(output.workload_config_file(calibrations[0].workload)))
    print(f"To run the suite with these targets and budgets: algoperf suite run {suite}")
    print(f"To use them in one `algoperf run`, pass --workload_config={config}")
