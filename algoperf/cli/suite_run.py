"""`algoperf suite run` runs a suite's jobs, checks its expectations and writes a report."""

import collections
import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from absl import logging

from algoperf import rules
from algoperf.cli import console, score
from algoperf.errors import DONE, FAILED, STOPPED, UsageError, require_writable
from algoperf.fields import REQUIRED, copy_flag, flag, forwarded_flags
from algoperf.records.suite_folder import SuiteFolder, SuiteOutput, linked_trials
from algoperf.runner.settings import Settings as RunSettings
from algoperf.runner.signals import StopRequest
from algoperf.scoring.standings import Standings
from algoperf.storage.files import to_json
from algoperf.suites import expectations
from algoperf.suites.expectations import Verdict
from algoperf.suites.junit import junit_xml
from algoperf.suites.options import SET_BY_THE_SUITE, SuiteOptions
from algoperf.suites.run import SuiteRun
from algoperf.suites.state import SuiteState
from algoperf.suites.suite import Suite, load_suite


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `algoperf suite run`."""

    suite: str = flag(
        REQUIRED,
        "SUITE: the suite to run, as a TOML or YAML file, or a built-in name from `algoperf list`.",
        positional="SUITE",
    )
    experiment_dir: Path | str = copy_flag(RunSettings, "experiment_dir")
    output_dir: Path | None = flag(
        None,
        "The folder for the jobs' logs, the report and junit.xml. If unset, _suite in "
        "--experiment_dir, or ./suite_results if that is a bucket.",
    )
    dry_run: bool = flag(False, "Print the plan and each command, and start nothing.")
    save_baseline: Path | None = flag(
        None,
        "A file to write each job's throughput to, for a later --baseline. It is written only if "
        "no check fails.",
    )
    json: bool = flag(False, "Print JSON in place of tables.")
    options: Mapping[str, Any] = forwarded_flags(SuiteOptions)
    flags: Mapping[str, Any] = forwarded_flags(RunSettings, SET_BY_THE_SUITE)


def main(settings: Settings) -> int:
    console.set_up_logging()
    _, verdicts = carry_out(
        settings, lambda: load_suite(settings.suite, settings.options, settings.flags)
    )
    if verdicts is None:
        return STOPPED
    return FAILED if any(verdict.outcome == "failed" for verdict in verdicts) else DONE


def carry_out(
    settings: Settings, load: Callable[[], Suite]
) -> tuple[SuiteRun, list[Verdict] | None]:
    """Runs the suite that `load` returns, and prints and writes its results.

    The verdicts that it returns are None if it was stopped, and empty after a dry run.
    """
    if path := settings.save_baseline:
        require_writable(path.parent, "--save_baseline")
        if path.is_dir():
            raise UsageError(f"--save_baseline {path} is a folder; give the path of a file.")
    output = SuiteOutput(
        settings.output_dir or SuiteFolder(settings.experiment_dir).default_output_dir
    )
    if not settings.dry_run:
        output.remove_junit()  # An old one would make a refused run seem to have passed.
    suite = load()
    with console.without_repeats():
        suite_run = SuiteRun(suite, settings.experiment_dir, output, dry_run=settings.dry_run)
    if settings.dry_run:
        print_dry_run(suite_run, settings.json)
        return suite_run, []
    output.remove_report_page()
    if (verdicts := run_jobs(suite_run, settings.json)) is None:
        return suite_run, None
    output.write_junit(junit_xml(suite.name, verdicts))
    has_failed = any(verdict.outcome == "failed" for verdict in verdicts)
    if settings.save_baseline and has_failed:
        logging.warning(
            "A check has failed, so the baseline %s is not written.", settings.save_baseline
        )
    elif settings.save_baseline:
        expectations.write_baseline(settings.save_baseline, suite_run.results)
    standings = _score_and_report(suite_run, settings.json)
    if settings.json:
        print(to_json({"checks": verdicts, "scores": standings and standings.as_json()}))
    else:
        print_verdicts(suite_run, verdicts)
        print(f"The checks are also in {output.junit}")
    return suite_run, verdicts


def run_jobs(suite_run: SuiteRun, as_json: bool) -> list[Verdict] | None:
    """Prints the plan, runs the jobs, and returns the verdicts, or None if it was stopped."""
    with contextlib.redirect_stdout(sys.stderr if as_json else sys.stdout):
        _print_plan(suite_run)
        _print_price(suite_run)
        print(flush=True)
    stop = StopRequest()
    stop.defers_signals = True
    with stop.listening():
        verdicts = suite_run.run(lambda: stop.is_requested)
    if verdicts is None:
        logging.warning(
            "The suite was stopped before its end. Run the same command again to resume it."
        )
    return verdicts


def print_dry_run(suite_run: SuiteRun, as_json: bool) -> None:
    """Prints the plan, the command of each job that has not finished, and last the price."""
    commands = {job.name: suite_run.executor.command(job) for job in suite_run.unfinished_jobs}
    if as_json:
        hours = suite_run.quote().as_json()
        print(to_json({"jobs": len(suite_run.jobs), **hours, "commands": commands}))
    else:
        _print_plan(suite_run)
        print("", *commands.values(), "", sep="\n")
        _print_price(suite_run)


def _print_price(suite_run: SuiteRun) -> None:
    if suite_run.unfinished_jobs:
        console.print_text(*suite_run.quote().lines())


def _print_plan(suite_run: SuiteRun) -> None:
    """Prints a row for each workload, in the order of their first jobs, and where the jobs run."""
    suite, unfinished = suite_run.suite, suite_run.unfinished_jobs
    unfinished_counts = collections.Counter(job.workload for job in unfinished)
    rows = []
    for name in dict.fromkeys(job.workload for job in suite_run.jobs):
        jobs = [job for job in suite_run.jobs if job.workload == name]
        columns = (
            [job.framework for job in jobs],
            [f"{n:,}" if (n := job.flags.get("max_global_steps")) else "-" for job in jobs],
            [console.duration(s) if (s := job.budget_sec) else "?" for job in jobs],
        )
        cells = (", ".join(dict.fromkeys(column)) for column in columns)
        rows.append([name, *cells, str(len(jobs)), str(unfinished_counts[name])])
    names = ", ".join(entry.name for entry in suite.submissions)
    studies = "1 study" if suite.options.studies == 1 else f"{suite.options.studies} studies"
    console.print_table(
        f"{suite.name}: {studies} of {names}",
        ["Workload", "Frameworks", "Step limit", "Budget", "Jobs", "To run"],
        rows,
        ["Frameworks"],
    )
    console.print_text(
        f"{len(unfinished)} of {len(suite_run.jobs)} jobs are to run, {suite_run.placement}.",
        *_describe_points(suite_run),
    )


def _describe_points(suite_run: SuiteRun) -> list[str]:
    """Returns sentences that say whether the studies try the same hyperparameters."""
    options, lines = suite_run.suite.options, []
    if options.studies == 1:
        return []
    searching_jobs = [job for job in suite_run.jobs if "num_tuning_trials" in job.flags]
    with_ranges, with_lists = (
        ", ".join(dict.fromkeys(j.submission for j in searching_jobs if j.has_ranges is has_ranges))
        for has_ranges in (True, False)
    )
    point_count = options.studies * options.trials
    if with_ranges and options.points == "dealt":
        lines.append(
            f"The search of {with_ranges} draws {point_count} points from its ranges, and deals "
            f"{options.trials} to each study."
        )
    elif with_ranges:
        lines.append(
            f"Each study of {with_ranges} tries the same {options.trials} point(s), so the error "
            f"bars leave out the luck of tuning. --points=dealt deals {point_count} points to the "
            "studies, as the rules are written."
        )
    if with_lists:
        lines.append(f"Each study of {with_lists} tries the same points, as they come from a list.")
    return lines


def _score_and_report(suite_run: SuiteRun, quietly: bool) -> Standings | None:
    """Scores this suite's trials and writes their report, or returns None if it cannot."""
    from algoperf.scoring import report

    jobs, folder = suite_run.jobs, suite_run.output.report
    evaluated = [
        job for job in jobs if (curve := suite_run.results[job.name].curve) and len(curve.steps)
    ]
    if not evaluated:
        return None
    suite_rules = rules.load(jobs[0].settings.rules)
    workloads = list(dict.fromkeys(job.workload for job in jobs))
    if set(workloads) == {*suite_rules.base_workloads, *suite_rules.held_out_workloads}:
        workloads = []  # Naming them would add a note that these are not benchmark scores.
    known_workloads = {*suite_rules.workloads, *(job.workload for job in evaluated)}
    with linked_trials(suite_run.experiment_dir, (job.name for job in jobs)) as trials:
        settings = score.Settings(
            submission_directory=trials,
            output_dir=folder,
            rules=suite_rules.version,
            workloads=[name for name in workloads if name in known_workloads],
            by=suite_run.suite.options.by,
            trials=False,
        )
        try:
            standings = score.score_and_save(settings)
        except UsageError as error:
            logging.warning("There is no leaderboard: %s", error)
            return None
        page = report.write(standings, folder, figures=settings.figures)
    if not quietly:
        score.show(standings, settings, f"The report is {page}\n")
    return standings


def print_verdicts(suite_run: SuiteRun, verdicts: Sequence[Verdict]) -> None:
    """Prints each failed check, the reasons for skipped ones, and the totals."""
    records = SuiteState.read(suite_run.experiment_dir).jobs
    for verdict in verdicts:
        if verdict.outcome != "failed":
            continue
        print(f"FAILED {verdict.subject}: {verdict.check}: {verdict.message}.")
        if verdict.check in ("finishes", "time_limit") and (log := records[verdict.subject].log):
            print(f"  Its log is {log}")
    skipped = collections.Counter((v.check, v.message) for v in verdicts if v.outcome == "skipped")
    for (check, message), count in skipped.items():
        print(f"Skipped the {check} check for {count} job(s): {message}.")
    counts = collections.Counter(verdict.outcome for verdict in verdicts)
    print(f"{counts['passed']} checks passed, and {counts['failed']} failed.")
