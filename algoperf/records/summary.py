"""Reads and writes summary.json, which says how a trial stands or why it ended."""

import dataclasses
import enum
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from algoperf.errors import UsageError, require_format
from algoperf.records import json_types
from algoperf.storage.files import write_json
from algoperf.user_files import as_number

FORMAT_VERSION = 1
FILE_NAME = "summary.json"


class Status(enum.StrEnum):
    """Says whether a trial is still running, or why it has ended."""

    RUNNING = "running"
    TARGET_REACHED = "target_reached"
    BUDGET_SPENT = "budget_spent"
    STEP_LIMIT = "step_limit"
    SUBMISSION_STOPPED = "submission_stopped"
    DIVERGED = "diverged"
    BEATEN = "beaten"
    PRUNED = "pruned"
    INTERRUPTED = "interrupted"
    FAILED = "failed"

    @property
    def is_result(self) -> bool:
        """Tells whether the trial ran as far as a score needs, with or without a hit."""
        return self not in (Status.RUNNING, Status.PRUNED, Status.INTERRUPTED, Status.FAILED)


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Holds the content of summary.json. docs/results.md describes each field."""

    format_version: int = FORMAT_VERSION
    workload: str
    framework: str
    rules: str
    tuning_ruleset: str
    trial: int
    seed: int
    hyperparameters: dict[str, Any] | None
    status: Status
    global_step: int
    target_metric_name: str
    validation_target_value: float | None
    higher_is_better: bool | None
    best_validation_value: float | None
    time_to_target_sec: float | None
    steps_to_target: int | None
    budget_sec: float | None
    submission_sec: float
    seconds: dict[str, float]
    wall_sec: float
    params_sha256: str | None
    diverged_at_step: int | None
    unread_hyperparameters: list[str]
    error: str | None
    unofficial: list[str]
    # A stored summary may lack any of these.
    process_count: int = 1
    compiles: int | None = None
    host_fallbacks: dict[str, int] | None = None
    goodput: dict[str, Any] | None = None
    peak_device_memory_gib: float | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Summary":
        """Returns the summary that a parsed file holds. Unknown keys are ignored."""
        arguments = {
            field.name: fields[field.name]
            for field in dataclasses.fields(cls)
            if field.name in fields
        }
        arguments["status"] = Status(fields["status"])
        return cls(**arguments)

    def is_complete(self, step_limit: int | None) -> bool:
        """Returns whether the trial ran its course, and this step limit lets it go no further."""
        at_a_limit = self.status is Status.STEP_LIMIT
        return self.global_step >= (step_limit or math.inf) if at_a_limit else self.status.is_result

    def write(self, trial_folder: Path) -> None:
        write_json(trial_folder / FILE_NAME, self)


class _Accounts(TypedDict):
    update: float
    input_wait: float


class _GoodputSeconds(TypedDict):
    infrastructure_recovery: float


class _Goodput(TypedDict):
    """Lists the keys of a summary's `goodput` that its readers rely on."""

    fraction: float
    restarts: int
    wall_sec: float
    seconds: _GoodputSeconds


# A user's workload supplies these. An infinity is stored as null, and a NumPy number as text.
_FROM_THE_WORKLOAD = ("validation_target_value", "budget_sec")
_STORED_TYPES = json_types.annotations_of(Summary) | dict.fromkeys(_FROM_THE_WORKLOAD, float | None)
REQUIRED_KEYS = [f.name for f in dataclasses.fields(Summary) if f.default is dataclasses.MISSING]


def valid_fields(stored: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns the fields of a parsed summary that have the right type, and the others' names."""
    numbers = {name: as_number(stored.get(name)) for name in _FROM_THE_WORKLOAD}
    fields = stored | {name: number for name, number in numbers.items() if number is not None}
    bad_names = json_types.misfits(fields, _STORED_TYPES)
    return {name: value for name, value in fields.items() if name not in bad_names}, bad_names


def read_summary(trial_folder: Path) -> Summary | None:
    """Returns a trial's summary, or None if it has none, as the reference's trials do not."""
    path = trial_folder / FILE_NAME
    try:
        stored = json.loads(path.read_bytes())
        json_types.require_fit(stored, {"format_version": int})
        require_format(path, stored["format_version"], FORMAT_VERSION)
        fields, bad_names = valid_fields(stored)
        json_types.require_fit(stored, {name: _STORED_TYPES[name] for name in bad_names})
        if missing := [name for name in REQUIRED_KEYS if name not in fields]:
            raise ValueError(f"it lacks {missing[0]}")
        json_types.require_fit(fields, {"seconds": _Accounts, "goodput": _Goodput | None})
        return Summary.from_json(fields)
    except FileNotFoundError:
        return None
    except (KeyError, TypeError, RecursionError):
        problem = "it is not an object with a format_version"
    except (ValueError, IsADirectoryError) as error:
        problem = str(error)
    raise UsageError(f"{path} is damaged ({problem}); restore or delete it.")
