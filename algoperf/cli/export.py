"""Implements `algoperf export`, which writes a folder that MLCommons' harness can run."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from absl import logging

from algoperf import algorithms, backends
from algoperf.cli import console
from algoperf.cli.submission_flags import SubmissionFlags
from algoperf.errors import DONE, UsageError, require_packages, require_writable
from algoperf.export import copies, folder
from algoperf.fields import flag


@dataclass(frozen=True, kw_only=True)
class Settings(SubmissionFlags):
    """Holds the flags of `algoperf export`."""

    output_dir: Path = flag(
        Path("exported"),
        "Write the submission into this folder, under external_tuning/ or self_tuning/.",
    )
    name: str | None = flag(
        None,
        "Give the submission's folder this name. If unset, it is named after the built-in "
        "algorithm, the file, or the folder of a submission.py.",
    )
    verify: bool = flag(
        True,
        "Train a tiny model on the CPU with the original and with the export, and compare the "
        "parameters. Turn it off for a submission that runs only on an accelerator.",
    )


def main(settings: Settings) -> int:
    console.set_up_logging(logging.ERROR)
    run = settings.as_run()
    require_packages("The export", *backends.FRAMEWORKS[run.framework])
    export = folder.Export(run)
    name = _name(settings, export.submission)
    destination = settings.output_dir / f"{run.tuning_ruleset}_tuning" / name
    if os.path.lexists(destination) and (not destination.is_dir() or any(destination.iterdir())):
        raise UsageError(
            f"{destination} exists already. Delete it, or choose another --name or --output_dir."
        )
    require_writable(destination, "--output_dir")
    title = f"{run.submission_path} ({run.framework}, {run.tuning_ruleset} tuning)"
    print(f"Exporting {title}.", file=sys.stderr)
    files, is_identical = export.tried_files(verify=settings.verify)
    folder.write(files, destination)
    print(f"Wrote {destination}, with these files:", *sorted(files), sep="\n  ", end="\n\n")
    if is_identical:
        verdict = "In a short run, it gave the same parameters as the original, bit for bit."
    elif settings.verify:
        verdict = (
            "Warning: in a short run, it gave other parameters than the original. That is expected "
            "only if the submission reads the time, or draws unseeded random numbers."
        )
    else:
        verdict = "It has not been tried out."
    console.print_text(f"{verdict} docs/leaderboard.md says how to send it to MLCommons.")
    return DONE


def _name(settings: Settings, submission: Path) -> str:
    """Returns the folder's name, which becomes part of a module's name in MLCommons' harness."""
    if settings.name is None:
        is_built_in = settings.submission_path in algorithms.BUILT_IN
        return settings.submission_path if is_built_in else copies.name_of(submission)
    if settings.name != (valid_name := copies.as_identifier(settings.name)):
        raise UsageError(
            f"--name={settings.name} cannot name a Python package. Use letters, digits and "
            f"underscores, as in {valid_name}."
        )
    return settings.name
