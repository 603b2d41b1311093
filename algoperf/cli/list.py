"""`algoperf list`."""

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
    rules: str = flag(rules.DEFAULT_VERSION, "The version of the rules.", choices=rules.VERSIONS)
    json: bool = flag(False, "Print JSON in place of tables.")


def main(settings: Settings) -> int:
    tasks = {name: registry.task_for(name, settings.rules) for name in registry.TASKS}
    workloads = {
        name: {fact: getattr(task, fact) for fact in _WORKLOAD_COLUMNS}
        for name, task in tasks.items()
    }
    installed = {name: point.value for name, point in installed_workloads().items()}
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
        more = {"presets": presets, "suites": suites, "hardware": hardware}
        print(to_json({"rules": settings.rules, **lists, **more}))
        return DONE
    console.print_table(
        f"Workloads, with their targets under rules {settings.rules}",
        ["--workload", "Metric", "Validation", "Test", "Budget (s)", "Step hint"],
        ([name, *map(str, facts.values())] for name, facts in workloads.items()),
    )
    if installed:
        console.print_table("Installed workloads", ["--workload", "From"], installed.items())
    console.print_table("Algorithms", ["--submission_path", "What"], descriptions.items(), ["What"])
    rows = ([name, f"{p['description']}. {p['source']}."] for name, p in presets.items())
    console.print_table("Input presets", ["--preset", "What"], rows, ["What"])
    console.print_table("Suites", ["SUITE", "What"], suites.items(), ["What"])
    console.print_table("Hardware", ["--hardware", "What"], hardware.items(), ["What"])
    return DONE
