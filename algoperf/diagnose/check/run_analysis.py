"""Turns what the runs of a check saw into findings."""

import re
from collections.abc import Iterator
from typing import Any

from algoperf.diagnose.check.findings import Finding
from algoperf.diagnose.check.runs import CheckRun

# Past the first hundred steps, in which the reference's baselines read their loss to log it.
WATCHED_STEPS = range(101, 111)
_WARM_UP_STEPS = 3


def succeeded(run: CheckRun) -> bool:
    return bool(run.trials) and not any(trial["error"] for trial in run.trials)


def analyse(runs: list[CheckRun], mentioned: set[str]) -> list[Finding]:
    """`mentioned` has the dotted names and the texts of the submission's files."""
    findings = [
        Finding(**f | {"workloads": tuple(f["workloads"])})
        for run in runs
        for f in run.report.get("findings", [])
    ]
    if any(finding.kind == "signature" for finding in findings):
        return findings
    plain = [run for run in runs if run.purpose in ("points", "steps")]
    for run in runs:
        # What fails in a plain run fails in the others too, and is told once.
        if run in plain or all(map(succeeded, plain)):
            findings += _failures(run)
        findings += _log_findings(run)
        for trial in (trial for trial in run.trials if not trial["error"]):
            findings += _trial_findings(run, trial)
    unbroken = {run.workload: run for run in runs if run.purpose == "steps"}
    for run in (run for run in runs if run.purpose == "resume" and succeeded(run)):
        if run.trials[0]["params_sha256"] != unbroken[run.workload].trials[0]["params_sha256"]:
            problem = "A trial that is resumed in a new process ends with other parameters."
            fix = (
                "Keep all that changes in the optimizer state, not in globals, and take randomness "
                "from `rng` or the global generators, never from the time or an unseeded one."
            )
            findings.append(Finding("error", "checkpoint", problem, fix, (run.workload,)))
    return [*findings, *_unread_hyperparameters(runs, mentioned)]


def _failures(run: CheckRun) -> Iterator[Finding]:
    where = (run.workload,)
    kind = {"resume": "checkpoint", "ranks": "ranks"}.get(run.purpose, "crash")
    when = {"resume": " after a resume", "ranks": " on 2 ranks"}
    subject = f"The submission{when.get(run.purpose, '')}"
    if refusal := run.report.get("refusal"):
        yield Finding("error", kind.replace("crash", "loading"), refusal, "", where)
    if crash := run.report.get("crash"):
        fix = "Every rank has to make the same collective calls." * (run.purpose == "ranks")
        fix = fix or "`algoperf run` with --fake_data --workload_config=tiny shows all its output."
        yield Finding("error", kind, f"{subject} {crash}", fix, where)
    for error in (trial["error"] for trial in run.trials if trial["error"] and not refusal):
        if match := re.search(r"has no hyperparameter ('\w+')\.(.*)", error):
            problem = f"The submission reads {match[1]}, which the search space lacks.{match[2]}"
            fix = "Add it there, or read it with getattr and a default."
            yield Finding("error", "missing_hyperparameter", problem, fix, where)
        elif (
            "'NoneType' object has no attribute" in error and run.flags["tuning_ruleset"] == "self"
        ):
            problem = (
                f"{error}{_error_location(run)}. Under self-tuning, `hyperparameters` is None."
            )
            fix = "Build the values in, or pass --tuning_search_space."
            yield Finding("error", "missing_hyperparameter", problem, fix, where)
        else:
            fix = "Mend that line; `algoperf run` with --fake_data shows the whole traceback."
            problem = f"{subject} raises {error.splitlines()[0]}{_error_location(run)}"
            yield Finding("error", kind, problem, fix, where)


def _error_location(run: CheckRun) -> str:
    frames = re.findall(r'File "([^"]*)", line (\d+)', "\n".join(run.report["log"]))
    own = [f for f in frames if not re.search(r"-packages/|/lib/python|/algoperf/(?!_alg)|<", f[0])]
    return f", at {own[-1][0].rpartition('/')[2]}, line {own[-1][1]}" if own else ""


def _log_findings(run: CheckRun) -> Iterator[Finding]:
    """The run's own warnings, which end with their fix."""
    for text in run.report.get("log", []) if run.purpose == "steps" else []:
        problem, _, fix = text.partition(". ")
        if text.startswith("Checkpoints cannot hold"):
            yield Finding("error", "checkpoint", f"{problem}.", fix, (run.workload,))
        elif text.startswith(("Checkpoints do not hold", "The submission changes")):
            yield Finding("warning", "checkpoint", f"{problem}.", fix, (run.workload,))
        elif "but the harness looks for" in text:
            yield Finding("error", "signature", text, "Rename it.")


def _trial_findings(run: CheckRun, trial: dict[str, Any]) -> Iterator[Finding]:
    where = (run.workload,)
    if trial["diverged_at_step"] is not None and run.purpose in ("points", "steps"):
        point = f" with point {trial['trial']}" * (trial["hyperparameters"] is not None)
        problem = f"The parameters or the loss are NaN or infinite within a few steps{point}."
        fix = "Look for a division by 0 in step 1, a root of a negative number, or too high a rate."
        yield Finding("error", "non_finite", problem, fix, where)
    if trial["replicas_differ"] or any("ranks' parameters" in r for r in trial["unofficial"]):
        problem = "The parameters drift apart between ranks or devices."
        fix = (
            "Reduce over them (all_reduce, or psum under pmap) whatever an update takes from the "
            "batch, and call the model that you are given, not its .module."
        )
        yield Finding("error", "drift", problem, fix, where)
    steps = WATCHED_STEPS if run.purpose == "watch" else range(_WARM_UP_STEPS, trial["global_step"])
    if run.purpose != "resume" and len(set(steps) & set(trial["compiling_steps"])) > max(
        2, len(steps) / 2
    ):
        is_for_xla = run.purpose == "watch" and trial["framework"] == "pytorch"
        problem = "On XLA, each step would be" if is_for_xla else "Each step is"
        fix = (
            "Jit or compile a function once, outside the step, and fix the shapes. Pass a number "
            "that changes as an array, not as a static argument, an exponent or an index."
        )
        severity = "warning" if is_for_xla else "error"
        yield Finding(severity, "recompile", f"{problem} compiled anew.", fix, where)  # type: ignore[arg-type]
    places = {
        p.partition(" (")[0]: p
        for p, its in reversed(trial["syncs"].items())  # The first at a line is the one it wrote.
        if len(set(its) & set(steps)) > len(steps) / 2
    }
    for place in reversed(places.values()):
        problem = f"At {place}, the host waits for the device in each step."
        fix = (
            "Keep the value on the device (`where` in place of `if`), or read it only now and then."
        )
        yield Finding("warning", "host_sync", problem, fix)


def _unread_hyperparameters(runs: list[CheckRun], mentioned: set[str]) -> Iterator[Finding]:
    trials = [trial for run in runs for trial in run.trials]
    if trials and not any(trial["error"] for trial in trials):
        for name in sorted(set.intersection(*(set(t["unread_hyperparameters"]) for t in trials))):
            if mentioned & {name, *(f"{o}.{name}" for o in ("hyperparameters", "hparams", "h"))}:
                problem = f"The hyperparameter {name} is not read in the first {WATCHED_STEPS.stop} steps."
                fix = "That is fine if a later step reads it."
                yield Finding("warning", "unread_hyperparameter", problem, fix)
                continue
            fix = "Check its spelling on both sides, or remove it from the search space."
            if name == "dropout_rate":
                fix = "Pass it to workload.model_fn as dropout_rate=, or remove it."
            problem = f"The hyperparameter {name} is never read, so tuning it does nothing."
            yield Finding("error", "unread_hyperparameter", problem, fix)
