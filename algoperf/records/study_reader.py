"""Reads how the trials of a study stand, while other launches may be writing to them."""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algoperf.errors import UsageError
from algoperf.records import evals
from algoperf.records.checkpoints import MANIFEST, Checkpoints, DamagedError
from algoperf.records.folders import WorkloadFolder
from algoperf.records.summary import FILE_NAME, Summary, read_summary
from algoperf.storage.paths import Location, names_in

_SMALL_FILES = re.compile(r"(flags|meta_data)_\d+\.json|evals\.jsonl|eval_measurements\.csv")


@dataclass(frozen=True, kw_only=True)
class StoredTrial:
    """Holds what a trial's folder says of its place in its study."""

    summary: Summary
    launch: dict[str, Any]  # Its flags and meta data.
    curve: evals.Curve
    keeps_its_hit: bool  # Whether it has ended, or has its hit in a checkpoint.


def trial_numbers(study: Location) -> list[int]:
    matches = (re.fullmatch(r"trial_([1-9]\d{0,8})", name) for name in names_in(study))
    return sorted(int(match[1]) for match in matches if match)


def read_summaries(study: Location, numbers: Sequence[int]) -> dict[int, Summary]:
    """Returns the summaries of these trials by their numbers, without any that cannot be read."""
    summaries = {}
    with _on_disk(study, [f"trial_{number}/{FILE_NAME}" for number in numbers]) as folder:
        for number in numbers:
            with contextlib.suppress(UsageError, OSError):
                if summary := read_summary(folder.trial(number)):
                    summaries[number] = summary
    return summaries


def read_trial(study: Location, number: int, summary: Summary) -> StoredTrial | None:
    """Returns the trial that has this summary, or None if its evals cannot be read."""
    names = names_in(study / f"trial_{number}")
    checkpoint_names = [name for name in names if re.fullmatch(r"checkpoint_\d+", name)]
    newest = max(checkpoint_names, key=lambda name: (len(name), name), default=None)
    files = [*filter(_SMALL_FILES.fullmatch, names), *([f"{newest}/{MANIFEST}"] if newest else [])]
    with _on_disk(study, [f"trial_{number}/{name}" for name in files]) as folder:
        try:
            curve = evals.read_curve(str(folder.trial(number)), summary.target_metric_name)
        except UsageError:
            return None
        return StoredTrial(
            summary=summary,
            launch=folder.read_first_launch(number),
            curve=curve,
            keeps_its_hit=summary.status.is_result
            or _has_saved_hit(folder.checkpoints(number), summary),
        )


def _has_saved_hit(checkpoints: Checkpoints, summary: Summary) -> bool:
    """Returns whether a resume would go on from after the summary's hit."""
    try:
        progress = checkpoints.open(max(checkpoints.steps(), default=0)).progress
    except (DamagedError, UsageError):
        return False
    saved_sec = progress["state"]["time_to_target_sec"]
    return not progress["lost"] and saved_sec == summary.time_to_target_sec


@contextlib.contextmanager
def _on_disk(study: Location, names: Sequence[str]) -> Iterator[WorkloadFolder]:
    """Yields the study's folder, or a temporary copy of these files if it is in a bucket."""
    if isinstance(study, Path):
        yield WorkloadFolder(study)
        return
    with tempfile.TemporaryDirectory() as root:
        study.copy_to_disk(names, Path(root))
        yield WorkloadFolder(Path(root))
