"""Implements `algoperf list`, which shows the built-in names that other commands accept."""

from dataclasses import dataclass

from algoperf import algorithms, rules
from algoperf.cli import console
from algoperf.errors import DONE
from algoperf.fields import flag
from algoperf.rules.hardware import presets as hardware_presets
from algoperf.runner.inputs import PRESETS, read_preset
from algoperf.runner.loading.workload import installed_workloads
from algoperf.storage.files import to_json
from algoperf.suites import built_in
from algoperf.workloads import registry

_WORKLOAD_COLUMNS = (
    "target_metric_name",
    "validation_target_value",
    "test_target_value",
    "max_allowed_runtime_sec",
    "step_hint",
)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Holds the flags of `algoperf list`."""

    rules: str = flag(
        rules.DEFAULT_VERSION,
        "Show the targets and time budgets of this version of the benchmark's rules.",
        choices=rules.VERSIONS,
    )
    json: bool = flag(False, "Print the lists as JSON, in place of tables.")


def main(settings: Settings) -> int:
    tasks = {name: registry.task_for(name, settings.rules) for name in registry.TASKS}
    workloads = {
        name: {column: getattr(task, column) for column in _WORKLOAD_COLUMNS}
        for name, task in tasks.items()
    }
    installed = {name: entry_point.value for name, entry_point in installed_workloads().items()}
    descriptions = {name: algorithm.description for name, algorithm in algorithms.BUILT_IN.items()}
    presets = {name: read_preset(name) for name in PRESETS}
    suites, hardware = (
        {name: table["description"] for name, table in tables.items()}
        for tables in (built_in.suites(), hardware_presets())
    )
    if settings.json:
        lists = {
            "workloads": workloads,
            "installed_workloads": installed,
            "algorithms": descriptions,
        }
        more_lists = {"presets": presets, "suites": suites, "hardware": hardware}
        print(to_json({"rules": settings.rules, **lists, **more_lists}))
        return DONE
    console.print_table(
        f"Workloads, with their targets under rules {settings.rules}",
        ["--workload", "Metric", "Validation", "Test", "Budget (s)", "Step hint"],
        ([name, *map(str, values.values())] for name, values in workloads.items()),
    )
    if installed:
        console.print_table("Installed workloads", ["--workload", "Entry point"], installed.items())
    console.print_table(
        "Algorithms", ["--submission_path", "Description"], descriptions.items(), ["Description"]
    )
    rows = (
        [name, f"{preset['description']}. {preset['source']}."] for name, preset in presets.items()
    )
    console.print_table("Input presets", ["--preset", "Description"], rows, ["Description"])
    console.print_table("Suites", ["SUITE", "Description"], suites.items(), ["Description"])
    console.print_table(
        "Hardware", ["--hardware", "Description"], hardware.items(), ["Description"]
    )
    return DONE
