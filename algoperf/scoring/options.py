"""Defines the options that affect scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from algoperf import rules
from algoperf.errors import UsageError
from algoperf.fields import check_fields, flag


@dataclass(frozen=True, kw_only=True)
class ScoringOptions:
    """How to score. Each field is a flag of `algoperf score`, and a keyword of `scoring.score`."""

    rules: str | None = flag(
        None,
        "The version of the benchmark's rules to score by. If unset, the version that most trials "
        "recorded, or else 1.0.",
        choices=rules.VERSIONS,
    )
    procedure: str = flag(
        "published",
        "Whether to score as the published leaderboards were scored, or exactly as the rules are "
        "written. They differ in a study's best trial, late hits and missing studies.",
        choices=("published", "written"),
    )
    by: str = flag(
        "time",
        "Whether to rank by the seconds or by the steps taken to reach the target. Steps are "
        "unofficial, but compare across hardware.",
        choices=("time", "steps"),
    )
    integral: str = flag(
        "trapezoid",
        "How a performance profile is averaged into a score: by the trapezoid rule on 100 points, "
        "as in the published leaderboards, or exactly.",
        choices=("trapezoid", "exact"),
    )
    workloads: str | Sequence[str] | None = flag(
        None,
        "The workloads to score, separated by commas. If unset, all base workloads of the rules.",
    )
    held_out: bool = flag(
        True,
        "Count a base workload only if its held-out variant also reached its target in time, as "
        "rules 0.5 require.",
    )
    workload_targets: Path | None = flag(
        None,
        "A JSON file with the workloads to score and their targets, which replace those of the "
        "rules.",
    )
    include_submissions: str | Sequence[str] | None = flag(
        None, "The submissions to score, separated by commas. If unset, all of them."
    )
    exclude_submissions: str | Sequence[str] | None = flag(
        None, "The submissions to leave out, separated by commas."
    )
    self_tuning_ruleset: bool | None = flag(
        None,
        "If true, score only self-tuning trials, and if false, only externally tuned ones. A "
        "trial that recorded no ruleset is taken to have the chosen one. If unset, score both.",
    )
    against: str | None = flag(
        None,
        "Add the published entries of the v0.5 external-tuning competition to the leaderboard, "
        "and score under rules 0.5.",
        choices=("published",),
    )
    strict: bool = flag(
        False,
        "Refuse logs with missing or extra workloads, studies or trials, with damaged or "
        "unfinished trials, or with an entry whose trials do not belong together.",
    )

    def __post_init__(self) -> None:
        check_fields(self)
        if self.against and self.by == "steps":
            raise UsageError(
                "--against=published has times only, and no step counts. Drop --by=steps."
            )
        if self.against and (self.rules not in (None, "0.5") or self.workload_targets):
            raise UsageError(
                "--against=published scores under rules 0.5, with their targets. Drop --rules and "
                "--workload_targets."
            )
