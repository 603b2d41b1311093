"""`algoperf suite status`."""

import collections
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


@dataclass(frozen=True, kw_only=True)
class Settings:
    place: Path | str | None = flag(
        None, "DIR: the suite's experiment_dir, unless that is given.", positional="DIR", url=True
    )
    experiment_dir: Path | str | None = flag(None, "The same.", url=True)
    json: bool = flag(False, "Print JSON.")

    def journal(self) -> SuiteState:
        if not (place := self.experiment_dir or self.place):
            raise UsageError("Name the suite's folder, as in --experiment_dir=experiments.")
        return SuiteState.read(place, must_exist=True)


def main(settings: Settings) -> int:
    journal = settings.journal()
    states, results = journal.states(), read_results(journal.experiment_dir, journal.notes)
    jobs = {
        name: _standing(note, states.get(name), results[name])
        for name, note in journal.notes.items()
    }
    counts = collections.Counter(job["state"] for job in jobs.values())
    if settings.json:
        print(to_json({"suite": journal.suite, "counts": counts, "jobs": jobs}))
        return DONE
    console.print_table(
        f"{journal.suite} ({journal.options.executor})",
        ["Job", "State", "Launches", "Step", "Best", "Remark"],
        ([name, *map(_cell, job.values())] for name, job in jobs.items()),
        ["Remark"],
    )
    print(", ".join(f"{count} {state}" for state, count in counts.items()))
    return DONE


def _standing(note: JobRecord, state: JobState | None, result: JobResult) -> dict[str, Any]:
    summary, remark = result.summary, note.failure
    if state in (JobState.QUEUED, JobState.RUNNING):
        name = str(state)
    elif note.failure:
        name = "failed"
    elif summary and result.is_complete(note.flags.get("max_global_steps")):
        name, remark = "done", summary.status
    else:
        name = "stopped" if note.launches else "waiting"
    return {
        "state": name,
        "launches": note.launches,
        "global_step": summary and summary.global_step,
        "best_validation_value": summary and summary.best_validation_value,
        "remark": remark,
    }


def _cell(value: Any) -> str:
    return "-" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)
