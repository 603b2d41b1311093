"""Defines the options that affect scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from algoperf import rules
from algoperf.errors import UsageError
from algoperf.fields import check_fields, flag
from algoperf.user_files import as_number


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
        "Whether to rank by the seconds or the steps taken to reach the target, or by the best "
        "validation value within the budget. Only seconds are official.",
        choices=("time", "steps", "best"),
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
    target_relaxations: str | Mapping[str, float] | None = flag(
        None,
        "Also score with targets that are eased by these fractions of themselves, as in "
        "all=0.05,wmt=0.1. A base workload brings its variants. The results go beside the others, "
        "in scores_relaxed.csv and time_to_targets_relaxed.csv.",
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
        if self.against and self.by != "time":
            raise UsageError(
                f"--against=published has times only, and no steps or evals. Drop --by={self.by}."
            )
        if self.relaxations and self.against:
            raise UsageError(
                "--against=published has times only to the official targets. Drop it or "
                "--target_relaxations."
            )
        if self.relaxations and self.by == "best":
            raise UsageError("--by=best uses no target. Drop it or --target_relaxations.")
        if self.against and (self.rules not in (None, "0.5") or self.workload_targets):
            raise UsageError(
                "--against=published scores under rules 0.5, with their targets. Drop --rules and "
                "--workload_targets."
            )

    @property
    def measure(self) -> str:
        """Returns what times to target are counted in: "steps", or else "time" for seconds."""
        return "steps" if self.by == "steps" else "time"

    @property
    def relaxations(self) -> dict[str, float]:
        """Returns the fractions in --target_relaxations by name, and refuses a malformed one."""
        requested, fractions = self.target_relaxations or "", {}
        if isinstance(requested, Mapping):
            requested = ",".join(f"{name}={fraction}" for name, fraction in requested.items())
        for item in filter(str.strip, str(requested).split(",")):
            name, _, text = map(str.strip, item.partition("="))
            if not name or (fraction := as_number(text)) is None:
                raise UsageError(
                    f"--target_relaxations has {item!r:.60}, which is not WORKLOAD=FRACTION. Write "
                    "it as in all=0.05,wmt=0.1."
                )
            if not 0 <= fraction < 1:
                raise UsageError(
                    f"--target_relaxations has {item!r:.60}, but a fraction must be at least 0 and "
                    "below 1. For 5%, write 0.05."
                )
            if name in fractions:
                raise UsageError(f"--target_relaxations names {name!r:.60} twice. Keep one.")
            fractions[name] = float(fraction)
        return fractions
