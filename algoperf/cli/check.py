"""Implements `algoperf check`, which looks for mistakes in a submission."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from absl import logging

from algoperf import backends, rules
from algoperf.cli import console
from algoperf.cli.submission_flags import SubmissionFlags
from algoperf.diagnose.check import preflight
from algoperf.errors import DONE, FAILED, UsageError, did_you_mean, require_file, require_packages
from algoperf.export import portability
from algoperf.fields import as_names, copy_flag, flag
from algoperf.runner.loading.submission import find_submission
from algoperf.runner.loading.workload_name import WORKLOAD_FILE
from algoperf.runner.settings import Settings as RunSettings
from algoperf.storage.files import to_json
from algoperf.workloads import registry


@dataclass(frozen=True, kw_only=True)
class Settings(SubmissionFlags):
    """Holds the flags of `algoperf check`."""

    workloads: str | None = flag(
        None,
        "Try the submission on these workloads: names or .py files separated by commas, or all. "
        "If unset, it is tried on mnist and on the benchmark's workloads without their variants.",
    )
    rules: str = copy_flag(RunSettings, "rules")
    json: bool = flag(False, "Print the findings as JSON, in place of text.")


def main(settings: Settings) -> int:
    console.set_up_logging(logging.ERROR)
    run, workloads = settings.as_run(rules=settings.rules), _workloads(settings)
    require_packages("The check", *backends.FRAMEWORKS[run.framework])
    title = f"{run.submission_path} ({run.framework}, {run.tuning_ruleset} tuning)"
    print(f"Checking {title} on {', '.join(workloads)}.", file=sys.stderr)
    findings = preflight.check(run, workloads)
    severities = [finding.severity for finding in findings]
    errors, warnings = severities.count("error"), severities.count("warning")
    obstacles = portability.obstacles_in(find_submission(run))
    if settings.json:
        report = {"passed": not errors, "workloads": workloads, "findings": findings}
        print(to_json(report | {"portable": not obstacles, "obstacles": obstacles}))
    else:
        for finding in findings:
            where = f" [{', '.join(finding.workloads)}]" if finding.workloads else ""
            console.print_text(f"{finding.severity}{where}: {finding.problem}")
            if finding.fix:
                console.print_text(f"  Fix: {finding.fix}")
        _print_portability(obstacles)
        print(f"\n{'Failed' if errors else 'Passed'}: {errors} error(s), {warnings} warning(s).")
    return FAILED if errors else DONE


def _print_portability(obstacles: list[portability.Obstacle]) -> None:
    print()
    if not obstacles:
        print("Portable: its source uses only what MLCommons' harness has too.")
        return
    lasting = [obstacle for obstacle in obstacles if not obstacle.is_mended_by_export]
    advice = "writes a copy that it can run" + (", once these are mended." if lasting else ".")
    console.print_text(
        f"Not portable: MLCommons' harness cannot run it as it is. `algoperf export` {advice}"
    )
    for obstacle in lasting:
        console.print_text(f"  {obstacle}")


def _workloads(settings: Settings) -> list[str]:
    """Returns the names of the workloads to check, and refuses one that does not exist."""
    if settings.workloads == "all":
        return list(registry.TASKS)
    names = as_names(settings.workloads) or ["mnist", *rules.load(settings.rules).base_workloads]
    for name in names:
        if match := WORKLOAD_FILE.fullmatch(name):
            require_file(Path(os.path.expanduser(match[1])), "--workloads")
        elif name not in registry.TASKS:
            raise UsageError(f"There is no workload {name!r}.{did_you_mean(name, registry.TASKS)}")
    return names
