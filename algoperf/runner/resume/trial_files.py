"""Describes what `ExperimentDir` hands to a trial: where it writes, and what it resumes from.

The defaults suit the ranks other than 0, which write nothing and read no checkpoint themselves.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from algoperf.records.checkpoints import Checkpoint, Checkpoints
from algoperf.records.summary import Summary
from algoperf.records.trial_writer import Writer


@dataclass(kw_only=True)
class ResumeInfo:
    """Holds what earlier launches have left of a trial. For a new trial, it is empty."""

    progress: Mapping[str, Any] | None = None  # The plain data of the checkpoint to resume from.
    launches: list[dict[str, Any]] = field(default_factory=list)  # As in launches.json.
    search_sec: float = 0.0  # The time that it took to find and verify the checkpoint.
    # Only rank 0 has these two.
    checkpoint: Checkpoint | None = None
    summary: Summary | None = None


@dataclass(kw_only=True)
class TrialFiles:
    """Gives a running trial access to its own part of the experiment folder."""

    folder: Path
    traces: Path  # The folder for --capture_jax_trace.
    step_traces: Path  # The folder for --trace_steps.
    checkpoints: Checkpoints
    writer: Writer = field(default_factory=Writer)
    sync: Callable[[], None] = lambda: None  # Uploads what is new, if the folder is in a bucket.
    sync_in_a_hurry: Callable[[], None] = lambda: None  # Does so before the process must exit.
    late_bytes: Callable[[], int] = lambda: 0  # Counts what was uploaded beside its training.
    resume: ResumeInfo = field(default_factory=ResumeInfo)
