"""Reads from _suite/suite.json which trials a suite means to run, for scoring."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algoperf.errors import UsageError
from algoperf.records import json_types
from algoperf.records.discovery import TrialLocation, printable
from algoperf.records.suite_folder import SuiteFolder

_JOB_NAME = re.compile(r"([^/]+)/(study_\d+)/([^/]+)_(jax|pytorch)/trial_(\d{1,9})")
_FLAG_TYPES = {
    "max_global_steps": int | None,
    "save_checkpoints": bool | None,
    "stop_beaten_trials": bool | None,
    "tuning_ruleset": str | None,
}


@dataclass(frozen=True, kw_only=True)
class SuiteJob:
    """One trial that a suite lists, whether or not it has begun."""

    place: TrialLocation
    step_limit: int | None
    saves_checkpoints: bool
    stops_if_beaten: bool


def read_suite_jobs(experiment_dir: Path | str) -> list[SuiteJob]:
    """Returns the jobs of the suite in a folder or at a URL, or none if it holds no suite."""
    folder = SuiteFolder(experiment_dir)
    try:
        records = json.loads(folder.read_state() or '{"jobs": {}}')["jobs"]
        return [_job(name, record["flags"]) for name, record in records.items()]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OSError) as error:
        message = f"{folder.state_path} cannot be read ({error!r:.100})"
        raise UsageError(printable(message)) from None


def _job(name: str, flags: dict[str, Any]) -> SuiteJob:
    if not (match := _JOB_NAME.fullmatch(printable(name))):
        raise ValueError(f"{name:.60} is not the name of a job")
    values = {flag: flags.get(flag) for flag in _FLAG_TYPES}
    json_types.require_fit(values, _FLAG_TYPES)
    place = TrialLocation(
        submission=match[1],
        study=match[2],
        workload=match[3],
        framework=match[4],
        number=int(match[5]),
        folder=match[0],
        ruleset=values["tuning_ruleset"] or "external",
    )
    return SuiteJob(
        place=place,
        step_limit=values["max_global_steps"],
        saves_checkpoints=values["save_checkpoints"] is not False,
        stops_if_beaten=bool(values["stop_beaten_trials"]),
    )
