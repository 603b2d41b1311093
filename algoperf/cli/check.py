"""`algoperf check`."""

import sys
from dataclasses import dataclass
from pathlib import Path

from absl import logging

from algoperf import algorithms, backends, rules
from algoperf.cli import console
from algoperf.diagnose.check import preflight, reading
from algoperf.errors import DONE, FAILED, UsageError, did_you_mean, require_packages
from algoperf.fields import REQUIRED, as_names, flag, same_flag
from algoperf.records.files import to_json
from algoperf.runner.settings import Settings as Run
from algoperf.runner.submission import in_folder, or_built_in
from algoperf.workloads import registry


@dataclass(frozen=True, kw_only=True)
class Settings:
    submission_path: str = flag(
        REQUIRED,
        "SUBMISSION: a .py file, a folder with a submission.py, or a built-in algorithm.",
        positional="SUBMISSION",
    )
    framework: str | None = flag(
        None, "If unset, the one that it imports.", choices=tuple(backends.FRAMEWORKS)
    )
    tuning_ruleset: str | None = flag(
        None, "If unset, external if there is a search space.", choices=("external", "self")
    )
    tuning_search_space: Path | None = flag(
        None, f"If unset, the {algorithms.SPACE} beside the submission or in the folder above."
    )
    hparams: str | None = same_flag(Run, "hparams")
    workloads: str | None = flag(
        None, "Names separated by commas, or all. If unset, mnist and the benchmark's base ones."
    )
    rules: str = same_flag(Run, "rules")
    jax_convention: str = same_flag(Run, "jax_convention")
    json: bool = flag(False, "Print the findings as JSON.")


def main(settings: Settings) -> int:
    console.set_up_logging(logging.ERROR)
    run, workloads = _as_run(settings), _workloads(settings)
    require_packages("The check", *backends.FRAMEWORKS[run.framework])
    title = f"{run.submission_path} ({run.framework}, {run.tuning_ruleset} tuning)"
    print(f"Checking {title} on {', '.join(workloads)}.", file=sys.stderr)
    findings = preflight.check(run, workloads)
    errors, warnings = (sum(f.severity == kind for f in findings) for kind in ("error", "warning"))
    if settings.json:
        print(to_json({"passed": not errors, "workloads": workloads, "findings": findings}))
    else:
        for f in findings:
            where = f" [{', '.join(f.workloads)}]" * bool(f.workloads)
            console.print_text(
                f"{f.severity}{where}: {f.problem}", *[f"  Fix: {f.fix}"] * bool(f.fix)
            )
        print(f"\n{'Failed' if errors else 'Passed'}: {errors} error(s), {warnings} warning(s).")
    return FAILED if errors else DONE


def _as_run(settings: Settings) -> Run:
    given, space = settings.submission_path, settings.tuning_search_space
    framework = settings.framework
    has_points = given in algorithms.BUILT_IN or space or settings.hparams
    if given not in algorithms.BUILT_IN:
        path = in_folder(or_built_in(Path(given).expanduser()))
        given, framework = str(path), framework or reading.framework_of(path)
        if not has_points and settings.tuning_ruleset != "self":
            has_points = space = reading.search_space_of(path)
    return Run(
        framework=framework or ("jax" if backends.missing_packages("pytorch") else "pytorch"),
        submission_path=given,
        tuning_ruleset=settings.tuning_ruleset or ("external" if has_points else "self"),
        tuning_search_space=space,
        **{name: getattr(settings, name) for name in ("hparams", "rules", "jax_convention")},
        workload="mnist",
        experiment_dir=Path(),
        experiment_name="unused",
    )


def _workloads(settings: Settings) -> list[str]:
    if settings.workloads == "all":
        return list(registry.TASKS)
    names = as_names(settings.workloads) or ["mnist", *rules.load(settings.rules).base_workloads]
    for name in (name for name in names if name not in registry.TASKS):
        raise UsageError(f"There is no workload {name!r}.{did_you_mean(name, registry.TASKS)}")
    return names
