"""Makes the bands of `algoperf conformance`, and prints how often they err.

Run it as `python -m benchmarks.conformance`. With --write, it replaces the package's bands.json.
"""

import argparse
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from algoperf.cli.console import print_table
from algoperf.conformance import bands
from algoperf.conformance.verdicts import ALLOWANCE, Verdict, check_trial
from algoperf.records.discovery import find_trials
from benchmarks import common
from benchmarks.conformance.errors import (
    CrossValidation,
    cross_validate,
    detection_step,
    of_workload,
)
from benchmarks.conformance.runs import (
    KINDS,
    WORKLOADS,
    Run,
    as_text,
    read_runs,
    references_from,
    select,
)


def _share(outcomes: Sequence[bool] | np.ndarray) -> str:
    return f"{sum(outcomes)} of {len(outcomes)}"


def print_errors(validation: CrossValidation, runs: Sequence[Run]) -> None:
    """Prints the coverage and the power for each kind of log, and a test of borrowed bands."""
    print(
        f"Width: {validation.published.width}. Without each workload: {validation.blind_widths}\n"
    )
    for kind in KINDS:
        rows = []
        for workload in (*WORKLOADS, "all"):
            true_cases, false_cases = (
                of_workload(cases, workload) or cases
                for cases in (validation.true_cases, validation.false_cases)
            )
            caught_steps = validation.caught_steps(false_cases, kind)
            is_caught = np.isfinite(caught_steps)
            is_unsmoothed = [min(run.point, ref.point) >= 3 for run, ref in false_cases]
            inside = np.array(validation.inside(true_cases, kind))
            outside = np.isfinite(validation.caught_steps(true_cases, kind))
            shares = outside, inside, is_caught, is_caught[is_unsmoothed]
            allowed_steps = validation.caught_steps(false_cases, kind, ALLOWANCE)
            steps = (f"{detection_step(s) or 'never'}" for s in (caught_steps, allowed_steps))
            rows.append([workload, *map(_share, shares), *steps])
        columns = ["True runs outside", "Inside", "Mislabelled, caught", "Of points 3 to 5"]
        print_table(
            f"Logs: {kind}",
            ["Workload", *columns, "Steps to catch 3/4", "With the allowance"],
            rows,
        )
    for workload in ("imagenet_resnet", "librispeech_conformer", "wmt"):
        borrowed = references_from(select(runs, workload, "0.5"), "0.6")
        cases = [(run, borrowed[run.point - 1]) for run in select(runs, workload, "0.6")]
        print(
            f"{workload} of 0.6, inside bands from 0.5: {_share(validation.inside(cases, 'dense'))}"
        )


def print_unseen_studies(folder: Path) -> None:
    """Prints the shipped bands' verdicts on two more studies, of which only the evals are here."""
    verdicts = [
        check_trial(place, path).verdict
        for place, path in find_trials(folder / "external_tuning" / "baseline").trials
        if place.study in ("study_3", "study_4") and place.workload in WORKLOADS
    ]
    print("Studies 3 and 4 of 0.5:", {str(verdict): verdicts.count(verdict) for verdict in Verdict})


def _unpack(archive: Path, folder: Path) -> Path:
    if not archive.is_file():
        common.exit_without_data(archive)
    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="Replace the package's bands.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        curves = common.REAL_DATA / "baseline-curves" / "nadamw-baseline.tar.xz"
        runs = read_runs(_unpack(curves, Path(scratch, "curves")))
        validation = cross_validate(runs)
        if arguments.write:
            bands.FILE.write_text(as_text(validation.published))
        print_errors(validation, runs)
        evals = common.REAL_DATA / "leaderboard-logs" / "v05-external.tar.xz"
        print_unseen_studies(_unpack(evals, Path(scratch, "evals")))


if __name__ == "__main__":
    main()
