"""What can be chosen about a scoring. Each field is a flag, and a keyword of `scoring.score`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from algoperf import rules
from algoperf.errors import UsageError
from algoperf.fields import check_fields, flag


@dataclass(frozen=True, kw_only=True)
class ScoringOptions:
    rules: str | None = flag(
        None,
        "The version of the rules. If unset, the one that the trials record, or else 1.0.",
        choices=rules.VERSIONS,
    )
    procedure: str = flag(
        "published",
        "Score as the leaderboards were scored, or by the written rules.",
        choices=("published", "written"),
    )
    by: str = flag("time", "What a trial is measured in.", choices=("time", "steps"))
    integral: str = flag(
        "trapezoid",
        "Of the performance profile: on 100 points, as published, or exact.",
        choices=("trapezoid", "exact"),
    )
    workloads: str | Sequence[str] | None = flag(None, "Score only these, separated by commas.")
    held_out: bool = flag(True, "Apply the held-out variants of rules 0.5.")
    workload_targets: Path | None = flag(
        None, "A JSON file of workloads and targets, in place of those of the rules."
    )
    include_submissions: str | Sequence[str] | None = flag(
        None, "Score only these, separated by commas."
    )
    exclude_submissions: str | Sequence[str] | None = flag(
        None, "Leave out these, separated by commas."
    )
    self_tuning_ruleset: bool | None = flag(
        None,
        "Score only the self-tuning trials, or only the others. It also sets the ruleset of a "
        "trial that records none.",
    )
    against: str | None = flag(
        None, "Rank among the published v0.5 external-tuning entries.", choices=("published",)
    )
    strict: bool = flag(False, "Refuse logs with missing or extra workloads, studies or trials.")

    def __post_init__(self) -> None:
        check_fields(self)
        if self.against and self.by == "steps":
            raise UsageError("The published entries have times only, so drop --by=steps.")
        if self.against and (self.rules not in (None, "0.5") or self.workload_targets):
            raise UsageError(
                "--against=published scores under rules 0.5, with their targets. Drop --rules and "
                "--workload_targets."
            )
