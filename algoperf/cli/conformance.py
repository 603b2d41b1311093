"""Implements `algoperf conformance`, which holds trials against the published baseline's runs."""

import collections
import sys
from dataclasses import dataclass
from pathlib import Path

from algoperf.cli import console
from algoperf.conformance.verdicts import Standing, Verdict, check_trials
from algoperf.errors import DONE, FAILED, UsageError, require_writable
from algoperf.fields import REQUIRED, flag
from algoperf.storage.files import to_json

_DEFAULT_OUTPUT_DIR = Path("conformance_results")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Holds the flags of `algoperf conformance`."""

    experiment_dir: Path | str = flag(
        REQUIRED,
        "DIR: the folder of results to check. It may hold one trial or many, running or "
        "finished, and may be a gs:// or s3:// URL.",
        positional="DIR",
        url=True,
    )
    assume_baseline: bool = flag(
        False,
        "Treat each trial's algorithm as the NAdamW baseline, whatever its file or folder is "
        "called. Use it for a copy of the baseline, or for logs that do not name their algorithm.",
    )
    output_dir: Path | None = flag(
        None,
        f"Draw the figures in this folder. If unset, they go to {_DEFAULT_OUTPUT_DIR}, or are "
        "left out with --json.",
    )
    json: bool = flag(False, "Print JSON in place of text.")


def main(settings: Settings) -> int:
    output_dir = settings.output_dir or (None if settings.json else _DEFAULT_OUTPUT_DIR)
    if output_dir:
        require_writable(output_dir, "--output_dir")
    standings, passed_over = check_trials(settings.experiment_dir, settings.assume_baseline)
    for remark in passed_over:
        print(f"warning: {remark}, and is not checked.", file=sys.stderr)
    if not standings:
        raise UsageError(
            f"{settings.experiment_dir} holds no trials. Name a folder that has "
            "<workload>_<framework>/trial_<number> somewhere below it."
        )
    verdicts = collections.Counter(standing.verdict for standing in standings.values())
    if settings.json:
        trials = [{"path": path} | standing.as_json() for path, standing in standings.items()]
        print(to_json({"trials": trials}))
    else:
        _print_standings(standings)
        print(", ".join(f"{verdicts[verdict]} {verdict}" for verdict in Verdict) + ".", flush=True)
    if output_dir:
        from algoperf.conformance import figures

        if paths := figures.draw(standings.values(), output_dir):
            print(f"Drew {len(paths)} figure(s) in {output_dir}.", file=sys.stderr)
    return FAILED if verdicts[Verdict.OUTSIDE] else DONE


def _print_standings(standings: dict[str, Standing]) -> None:
    """Prints a row for each trial, and then each distinct note once, under its number."""
    numbers: dict[str, int] = {}
    rows = []
    for path, standing in standings.items():
        marks = [f"[{numbers.setdefault(note, len(numbers) + 1)}]" for note in standing.notes]
        point = str(standing.reference.point) if standing.reference else ""
        rows.append([path, point, standing.verdict, " ".join([standing.reason, *marks])])
    console.print_table("", ["Trial", "Point", "Verdict", "Why"], rows, ["Trial", "Why"])
    console.print_text(*(f"[{number}] {note}" for note, number in numbers.items()))
