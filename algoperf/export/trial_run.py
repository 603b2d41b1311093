"""Trains a tiny workload for a few steps, once with a submission and once with its export.

Each run has a process of its own, as in `algoperf check`, because a submission may crash or hang.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from algoperf.algorithms import SPACE
from algoperf.diagnose.check import run_analysis
from algoperf.diagnose.check.preflight import SMALLEST_WORKLOAD, RunPlanner
from algoperf.diagnose.check.runs import execute
from algoperf.export.entry_points import Functions
from algoperf.runner.settings import Settings


@dataclass(frozen=True)
class Outcome:
    """Holds what a run has shown. A submission that could not be loaded has no `functions`."""

    functions: Functions | None
    failure: str | None
    params_sha256: str | None


def of_original(settings: Settings, scratch: Path) -> Outcome:
    return _run(settings, scratch, "original", cwd=None)


def of_export(settings: Settings, folder: Path, scratch: Path) -> Outcome:
    """Runs an exported folder from another working folder, so that it finds only its own files."""
    space = None if settings.self_tuning else folder / SPACE
    settings = replace(
        settings, submission_path=str(folder), tuning_search_space=space, hparams=None
    )
    return _run(settings, scratch, "exported", cwd=scratch)


def _run(settings: Settings, scratch: Path, name: str, cwd: Path | None) -> Outcome:
    run = RunPlanner(settings, scratch).run("export", SMALLEST_WORKLOAD, experiment_name=name)
    execute([run], scratch, cwd=cwd)
    functions = run.report.get("functions")
    return Outcome(
        functions=functions and Functions(**functions),
        failure=next((finding.problem for finding in run_analysis.failures(run)), None),
        params_sha256=run.trials[0]["params_sha256"] if run.trials else None,
    )
