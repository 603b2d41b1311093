"""Turns the reports of a check's runs into findings."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from algoperf.diagnose.check.findings import Finding
from algoperf.diagnose.check.runs import CheckRun
from algoperf.hyperparameters import DROPOUT_ADVICE, DROPOUT_NAMES
from algoperf.runner.fairness.background_work import WORKED_OFF_THE_CLOCK
from algoperf.workloads.wmt_transformer.train_mode import NO_DROPOUT

# Watching starts after step 100, because the reference's baselines read and log their loss in
# every step until then.
WATCHED_STEPS = range(101, 111)
_WARM_UP_STEPS = 3  # Any submission may compile during these.


def succeeded(run: CheckRun) -> bool:
    """Returns whether the run had at least one trial, and none of its trials raised an error."""
    return bool(run.trials) and not any(trial["error"] for trial in run.trials)


def analyse(runs: list[CheckRun], source_names: set[str], tuned_names: set[str]) -> list[Finding]:
    """Returns the findings from all the runs.

    `source_names` has the dotted names and the string literals in the submission's source code.
    `tuned_names` has the hyperparameters whose value is not the same in all points.
    """
    findings = [
        Finding(**fields | {"workloads": tuple(fields["workloads"])})
        for run in runs
        for fields in run.report.get("findings", [])
    ]
    if any(finding.kind == "signature" for finding in findings):
        return findings
    basic_runs = [run for run in runs if run.purpose in ("points", "steps")]
    for run in runs:
        # A failure of a basic run would recur in the other runs, so it is reported only once.
        if run in basic_runs or all(map(succeeded, basic_runs)):
            findings += failures(run)
        findings += _log_findings(run)
        for trial in (trial for trial in run.trials if not trial["error"]):
            findings += _trial_findings(run, trial)
    originals = {run.workload: run for run in runs if run.purpose == "steps"}
    for run in (run for run in runs if run.purpose == "resume" and succeeded(run)):
        if run.trials[0]["params_sha256"] != originals[run.workload].trials[0]["params_sha256"]:
            problem = (
                "A trial that is resumed from a checkpoint ends with other parameters than an "
                "uninterrupted one."
            )
            fix = (
                "Keep every value that changes during training in the optimizer state, not in "
                "global variables. Draw random numbers from `rng` or the global generators, "
                "never from the time or an unseeded generator."
            )
            findings.append(Finding("error", "checkpoint", problem, fix, (run.workload,)))
    return [*findings, *_unread_hyperparameters(runs, source_names, tuned_names)]


def failures(run: CheckRun) -> Iterator[Finding]:
    """Yields an error if the run was refused, crashed or hung, and one for each failed trial."""
    workloads = (run.workload,)
    kind = {"resume": "checkpoint", "ranks": "ranks"}.get(run.purpose, "crash")
    subject = {
        "resume": "After a resume from a checkpoint, the submission",
        "ranks": "When it runs in 2 processes, the submission",
    }.get(run.purpose, "The submission")
    if refusal := run.report.get("refusal"):
        yield Finding("error", "loading" if kind == "crash" else kind, refusal, "", workloads)
    if crash := run.report.get("crash"):
        fix = "To see all its output, use `algoperf run` with --fake_data --workload_config=tiny."
        if run.purpose == "ranks":
            fix = "Make sure that every process makes the same collective calls, in the same order."
        yield Finding("error", kind, f"{subject} {crash}", fix, workloads)
    is_self_tuning = run.flags["tuning_ruleset"] == "self"
    for error in (trial["error"] for trial in run.trials if trial["error"] and not refusal):
        if match := re.search(r"has no hyperparameter ('\w+')\.(.*)", error):
            problem = (
                f"The submission reads the hyperparameter {match[1]}, which the search space "
                f"lacks.{match[2]}"
            )
            fix = "Add it to the search space, or read it with getattr and a default."
            yield Finding("error", "missing_hyperparameter", problem, fix, workloads)
        elif is_self_tuning and "'NoneType' object has no attribute" in error:
            problem = (
                f"{error}{_error_location(run)}. Under self-tuning, `hyperparameters` is None."
            )
            fix = "Write the values into the submission, or pass --tuning_search_space."
            yield Finding("error", "missing_hyperparameter", problem, fix, workloads)
        else:
            problem = f"{subject} raises {error.splitlines()[0]}{_error_location(run)}"
            fix = "To see the whole traceback, use `algoperf run` with --fake_data."
            yield Finding("error", kind, problem, fix, workloads)


def _error_location(run: CheckRun) -> str:
    """Returns ", at FILE, line N" for the last frame of the user's code in the log, or ""."""
    frames = re.findall(r'File "([^"]*)", line (\d+)', "\n".join(run.report["log"]))
    for path, line in reversed(frames):
        if not re.search(r"-packages/|/lib/python|/algoperf/(?!_alg)|<", path):
            return f", at {path.rpartition('/')[2]}, line {line}"
    return ""


def _log_findings(run: CheckRun) -> Iterator[Finding]:
    """Yields findings for the run's warnings about checkpoints, dropout or function names.

    The first two kinds state the problem in their first sentence, and the fix in the rest.
    """
    for text in run.report.get("log", []) if run.purpose == "steps" else []:
        problem, _, fix = text.partition(". ")
        if text.startswith("Checkpoints cannot hold"):
            yield Finding("error", "checkpoint", f"{problem}.", fix, (run.workload,))
        elif text.startswith(("Checkpoints do not hold", "The submission changes")):
            yield Finding("warning", "checkpoint", f"{problem}.", fix, (run.workload,))
        elif text == NO_DROPOUT:
            yield Finding("note", "dropout", f"{problem}.", fix, (run.workload,))
        elif "but the harness looks for" in text:
            yield Finding(
                "error", "signature", text, "Give the function the name that the harness looks for."
            )


def _trial_findings(run: CheckRun, trial: dict[str, Any]) -> Iterator[Finding]:
    """Yields findings on divergence, drifting replicas, free work, recompilation and host syncs."""
    workloads = (run.workload,)
    if trial["diverged_at_step"] is not None and run.purpose in ("points", "steps"):
        problem = "The parameters or the loss become NaN or infinite within a few steps"
        if trial["hyperparameters"] is not None:
            problem += f", with the hyperparameters of trial {trial['trial']}"
        fix = (
            "Look for a division by 0 in step 1, the root of a negative number, or a learning rate "
            "that is too high."
        )
        yield Finding("error", "non_finite", f"{problem}.", fix, workloads)

    ranks_differ = any("ranks' parameters" in reason for reason in trial["unofficial"])
    if trial["replicas_differ"] or ranks_differ:
        problem = "The copies of the parameters on different devices drift apart."
        fix = (
            "Reduce over all devices (with all_reduce, or psum under pmap) every value that the "
            "update computes from the batch. Call the model that you are given, not its .module."
        )
        yield Finding("error", "drift", problem, fix, workloads)

    for reason in (reason for reason in trial["unofficial"] if WORKED_OFF_THE_CLOCK in reason):
        problem = f"A run is unofficial, because {reason}."
        fix = "Wait for that work before `update_params` or `prepare_for_eval` returns."
        yield Finding("error", "background_work", problem, fix, workloads)

    is_watched = run.purpose == "watch"
    steps = set(WATCHED_STEPS if is_watched else range(_WARM_UP_STEPS, trial["global_step"]))
    keeps_compiling = len(steps & set(trial["compiling_steps"])) > max(2, len(steps) / 2)
    if keeps_compiling and run.purpose != "resume":
        fix = (
            "Jit or compile each function once, outside the step, and keep shapes constant. Pass a "
            "number that changes as an array, not as a static argument, an exponent or an index."
        )
        if is_watched and trial["framework"] == "pytorch":
            problem = "On XLA devices such as TPUs, each step would be compiled anew."
            yield Finding("warning", "recompile", problem, fix, workloads)
        else:
            yield Finding("error", "recompile", "Each step is compiled anew.", fix, workloads)

    # One line can cause several syncs. Going backwards keeps the first, which the user wrote.
    sync_by_line = {
        sync.partition(" (")[0]: sync
        for sync, sync_steps in reversed(trial["syncs"].items())
        if len(steps & set(sync_steps)) > len(steps) / 2
    }
    for sync in reversed(sync_by_line.values()):
        problem = f"At {sync}, the host waits for the device in each step, which slows training."
        fix = (
            "Keep the value on the device, for example with `where` in place of `if`, or read it "
            "only now and then."
        )
        yield Finding("warning", "host_sync", problem, fix)


def _unread_hyperparameters(
    runs: list[CheckRun], source_names: set[str], tuned_names: set[str]
) -> Iterator[Finding]:
    """Yields a finding for each hyperparameter that no trial read, unless a trial failed.

    It is an error only if the search spends trials on the hyperparameter, and the source code does
    not name it for a later step to read.
    """
    trials = [trial for run in runs for trial in run.trials]
    if not trials or any(trial["error"] for trial in trials):
        return
    unread = set.intersection(*(set(trial["unread_hyperparameters"]) for trial in trials))
    for name in sorted(unread):
        spellings = {name, *(f"{owner}.{name}" for owner in ("hyperparameters", "hparams", "h"))}
        severity: Literal["error", "warning"] = "warning"
        if source_names & spellings:
            problem = f"is not read in the first {WATCHED_STEPS.stop} steps."
            fix = "Nothing needs to change if a later step reads it."
        elif name in tuned_names:
            severity, problem = "error", "is never read, so tuning it does nothing."
            fix = "Check its spelling in the code and in the search space, or remove it."
        else:
            problem = "is never read, and has the same value in all points."
            fix = "Nothing needs to change if it is only a label. Otherwise check its spelling."
        if name in DROPOUT_NAMES:
            fix = DROPOUT_ADVICE
        problem = f"The hyperparameter {name} {problem}"
        yield Finding(severity, "unread_hyperparameter", problem, fix)
