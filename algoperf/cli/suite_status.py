"""`algoperf suite status` shows the state of each job of a suite."""

import collections
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algoperf.cli import console
from algoperf.errors import DONE, UsageError
from algoperf.fields import flag
from algoperf.storage.files import to_json
from algoperf.suites.executors.base import JobState
from algoperf.suites.results import JobResult, read_results
from algoperf.suites.state import JobRecord, SuiteState

# For each key of a job's row, this gives the column's title and the function that formats a value.
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "state": ("State", str),
    "launches": ("Launches", str),
    "global_step": ("Step", "{:,}".format),
    "progress": ("Progress", "{:.0%}".format),
    "seconds_left": ("Time left", console.duration),
    "loss": ("Loss", "{:.4g}".format),
    "best_validation_value": ("Best", "{:.4f}".format),
    "remark": ("Remark", str),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `algoperf suite status` and `algoperf suite cancel`."""

    place: Path | str | None = flag(
        None,
        "DIR: the folder or URL that the suite was run with as its --experiment_dir.",
        positional="DIR",
        url=True,
    )
    experiment_dir: Path | str | None = flag(
        None, "Another way to give DIR, the suite's folder or URL.", url=True
    )
    json: bool = flag(False, "Print JSON in place of text.")

    def read_state(self) -> SuiteState:
        if not (place := self.experiment_dir or self.place):
            raise UsageError("Name the suite's folder, as in --experiment_dir=experiments.")
        return SuiteState.read(place, must_exist=True)


def main(settings: Settings) -> int:
    suite_state = settings.read_state()
    states, results = (
        suite_state.states(),
        read_results(suite_state.experiment_dir, suite_state.jobs),
    )
    jobs = {
        name: _job_status(record, states.get(name), results[name])
        for name, record in suite_state.jobs.items()
    }
    counts = collections.Counter(job["state"] for job in jobs.values())
    if settings.json:
        print(to_json({"suite": suite_state.suite, "counts": counts, "jobs": jobs}))
        return DONE
    console.print_table(
        f"{suite_state.suite} ({suite_state.options.executor})",
        ["Job", *(title for title, _ in _COLUMNS.values())],
        (
            [
                name,
                *(
                    "-" if job[key] is None else show(job[key])
                    for key, (_, show) in _COLUMNS.items()
                ),
            ]
            for name, job in jobs.items()
        ),
        ["Remark"],
    )
    print(", ".join(f"{count} {state}" for state, count in counts.items()))
    if 0 < counts["done"] < len(jobs):
        folder = shlex.quote(str(suite_state.experiment_dir))
        print(f"To see the range that each score can still take: algoperf score {folder}")
    return DONE


def _job_status(record: JobRecord, state: JobState | None, result: JobResult) -> dict[str, Any]:
    """Returns a job's row, from its record, its executor's answer and its trial's files."""
    summary, remark = result.summary, record.failure
    step_limit = record.flags.get("max_global_steps")
    if state in (JobState.QUEUED, JobState.RUNNING):
        name = str(state)
    elif record.failure:
        name = "failed"
    elif summary and result.is_complete(record.flags):
        name, remark = "done", summary.status
    elif result.was_beaten:
        name, remark = "stopped", "beaten, but due to be resumed"
    else:
        name = "stopped" if record.launches else "waiting"
    if summary and summary.diverged_at_step is not None:
        remark = "; ".join(filter(None, [remark, f"diverged by step {summary.diverged_at_step:,}"]))
    return {
        "state": name,
        "launches": record.launches,
        "global_step": summary and summary.global_step,
        "progress": 1.0 if name == "done" else result.progress(step_limit),
        "seconds_left": None if name in ("done", "failed") else result.seconds_left(step_limit),
        "loss": result.latest_loss,
        "best_validation_value": summary and summary.best_validation_value,
        "remark": remark,
    }
