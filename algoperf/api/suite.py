"""Implements `algoperf.run_suite`, which is `algoperf suite run` for a notebook or a script."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algoperf import scoring
from algoperf.api import keywords
from algoperf.api.isolation import process_restored
from algoperf.api.results import Trial, Trials
from algoperf.cli import console, suite_run
from algoperf.errors import UsageError
from algoperf.rows import Rows
from algoperf.suites.suite import load_suite, make_suite


@dataclass(frozen=True, kw_only=True)
class SuiteResult:
    """Holds what a suite has done.

    Attributes:
        trials: The trial of each job that has one, as `algoperf.run` returns them.
        checks: A row for each check, with its `subject`, `check`, `outcome` and `message`.
        experiment_dir: The folder or URL of the results.
        scoring_options: The suite's `by` and `rules`, as keywords of `algoperf.score`.
    """

    trials: Trials
    checks: Rows[dict[str, Any]]
    experiment_dir: Path | str
    scoring_options: Mapping[str, Any]

    @property
    def passed(self) -> bool:
        """Whether no check has failed."""
        return all(check["outcome"] != "failed" for check in self.checks)

    @functools.cached_property
    def board(self) -> scoring.Board:
        """The leaderboard of all that is in `experiment_dir`, by the suite's measure and rules."""
        return scoring.score(self.experiment_dir, **self.scoring_options)


def run_suite(suite: str | os.PathLike[str] | Mapping[str, Any], **flags: Any) -> SuiteResult:
    """Runs the jobs of a suite, writes its report, and returns its results. See docs/suites.md.

    Args:
        suite: A built-in suite's name, the path of a file, or a dict with the content of such a
            file. Each job is a process of its own, so submissions and workloads must be names or
            paths, and not objects.
        **flags: The flags of `algoperf suite run`, without their dashes. `experiment_dir` is
            required. With `dry_run=True`, the plan is printed and the result has no trials.

    Raises:
        algoperf.errors.UsageError: If an argument is bad.
        algoperf.errors.OutageError: If a bucket stays out of reach. The same call resumes it.
        KeyboardInterrupt: If the suite was stopped before its end. The same call resumes it.
    """
    if not isinstance(suite, str | os.PathLike | Mapping):
        raise UsageError(f"The suite must be a name, a path or a dict, not {suite!r:.80}.")
    with process_restored():
        is_table = isinstance(suite, Mapping)
        settings = keywords.parse(
            suite_run.Settings, flags | {"suite": "suite" if is_table else suite}
        )
        console.set_up_logging(in_python=True)
        overrides = settings.options, settings.flags
        if is_table:
            table = keywords.as_plain("The suite", suite)
            load = functools.partial(make_suite, settings.suite, table, Path(), *overrides)
        else:
            load = functools.partial(load_suite, settings.suite, *overrides)
        run, verdicts = suite_run.carry_out(settings, load)
    if verdicts is None:
        raise KeyboardInterrupt
    root, trials = settings.experiment_dir, Trials()
    for job in () if settings.dry_run else run.jobs:
        if summary := run.results[job.name].summary:
            name, timeout_sec = job.settings.experiment_name, job.settings.bucket_timeout_sec
            trials.append(Trial(summary, root, job.name, name, timeout_sec))
    checks = Rows(map(dataclasses.asdict, verdicts))
    options = {"by": run.suite.options.by, "rules": run.jobs[0].settings.rules}
    return SuiteResult(trials=trials, checks=checks, experiment_dir=root, scoring_options=options)
