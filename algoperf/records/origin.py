"""Reads what produced a trial: its code, its search, its seed and its settings.

Scoring compares these among the trials of an entry, which must all be of one experiment.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from algoperf.records.json_types import annotations_of, fits

_MAX_RECORDED_POINTS = 100
# These flags change what a trial computes, or how long that takes.
_COMPARED_FLAGS = (
    *("fake_data", "precision", "micro_batches", "eval_every_steps", "validation_only"),
    *("deterministic", "torch_compile"),
)


@dataclass(frozen=True, kw_only=True, slots=True)
class TrialOrigin:
    """Says what produced a trial. Whatever the trial did not record is None or empty."""

    submission_sha256: str | None = None
    helpers_sha256: dict[str, str] = field(default_factory=dict)
    built_in_identities: dict[str, str] = field(default_factory=dict)
    train_step: dict[str, str] = field(default_factory=dict)
    libraries: dict[str, str] = field(default_factory=dict)
    workload_flag: str | None = None  # A built-in workload's name, or the user's file.
    settings: dict[str, str] = field(default_factory=dict)  # Each in JSON, under its description.

    seed: int | None = None  # The trial's own seed.
    launch_seed: int | None = None
    search_space: str | None = None  # Its path, or else in words where the points came from.
    search_size: int | None = None
    skipped_points: int = 0  # Trial 1 has the point after these.
    slice_start: int | None = None
    slice_end: int | None = None
    resumes: bool = False  # Whether the launch kept the trials that it found.
    point: str | None = None  # The digest of the point that the search gave.
    search_points: list[str] = field(default_factory=list)  # Those of the search's first points.
    search_ranges: dict[str, Any] = field(default_factory=dict)  # Empty for a list of points.

    @property
    def is_slice(self) -> bool:
        return (self.slice_start, self.slice_end) != (None, None)

    @property
    def launched_numbers(self) -> range:
        """Returns the numbers of the trials that this trial's launch was to run."""
        return range(1, (self.search_size or 0) + 1)[self.slice_start : self.slice_end]


def point_digests(points: Sequence[Mapping[str, Any] | None]) -> list[str]:
    """Returns a short hash of each of the first points of a search."""
    texts = (json.dumps(point, sort_keys=True) for point in points[:_MAX_RECORDED_POINTS])
    return [hashlib.sha256(text.encode()).hexdigest()[:8] for text in texts]


def origin_of(
    summary: Mapping[str, Any], meta_data: Mapping[str, Any], flags: Mapping[str, Any]
) -> TrialOrigin:
    """Returns the origin in a trial's parsed files. A value of the wrong type counts as unknown."""
    if "version.algoperf" not in meta_data:
        # The reference shuffles its points and records no code, so only its seed tells anything.
        flags = {}
    code_keys = ("submission_sha256", "helpers_sha256", "built_in_identities", "train_step")
    point = meta_data.get("drawn_point", summary.get("hyperparameters"))
    fields = {
        **{key: meta_data.get(key) for key in (*code_keys, "libraries", "search_points")},
        "search_ranges": meta_data.get("search_ranges"),
        "workload_flag": flags.get("workload"),
        "settings": _settings(meta_data, flags),
        "seed": summary.get("seed", meta_data.get("rng_seed")),
        "launch_seed": meta_data.get("rng_seed"),
        "search_space": _search_space(flags),
        "search_size": flags.get("num_tuning_trials"),
        "skipped_points": flags.get("skip_points"),
        "slice_start": flags.get("hparam_start_index"),
        "slice_end": flags.get("hparam_end_index"),
        "resumes": bool(flags.get("resume_last_run") and not flags.get("overwrite")),
        "point": point_digests([point])[0] if point else None,
    }
    annotations = annotations_of(TrialOrigin)
    return TrialOrigin(**{k: value for k, value in fields.items() if fits(value, annotations[k])})


def _search_space(flags: Mapping[str, Any]) -> str | None:
    if flags.get("tuning_ruleset") != "external":
        return None
    if flags.get("hparams"):
        return "--hparams"
    path = flags.get("tuning_search_space")
    return os.path.normpath(str(path)) if path else "the algorithm's own search space"


def _settings(meta_data: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, str]:
    """Returns the settings that all trials of an entry on one workload must share."""
    settings = {f"--{name}": flags[name] for name in _COMPARED_FLAGS if name in flags}
    if "global_batch_size" in meta_data:
        settings["the batch size"] = meta_data["global_batch_size"]
    for key, subject in (("workload_settings", "the workload's {}"), ("data", "the {} split")):
        if isinstance(values := meta_data.get(key), dict):
            settings |= {subject.format(name): value for name, value in values.items()}
    return {subject: json.dumps(value) for subject, value in settings.items()}
