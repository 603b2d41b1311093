"""Finds the built-in algorithms: in a checkout's algorithms/, or in the wheel's copy of it."""

from dataclasses import dataclass
from pathlib import Path

from algoperf.errors import UsageError

_PACKAGED = Path(__file__).with_name("_algorithms")
ROOT = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[1] / "algorithms"

# Makes this module a package, so that one algorithm can import another wherever it is copied to.
__path__ = [str(ROOT)]


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    description: str
    submission: str  # Under ROOT, with {ruleset} and {framework} to fill in.
    search_space: str

    def submission_path(self, ruleset: str, framework: str) -> Path:
        if ruleset == "self" and "{ruleset}" not in self.submission:
            raise UsageError(
                "This algorithm has no self-tuning form. Drop --tuning_ruleset=self, or use nadamw."
            )
        return ROOT / self.submission.format(ruleset=ruleset, framework=framework)

    @property
    def search_space_path(self) -> Path:
        return ROOT / self.search_space


def _from_the_paper(name: str, description: str) -> Algorithm:
    """One of the baselines of Dahl et al. (2023), with their search space."""
    return Algorithm(
        description=description,
        submission=f"archived_paper_baselines/{name}/{{framework}}/submission.py",
        search_space=f"archived_paper_baselines/{name}/tuning_search_space.json",
    )


BUILT_IN = {
    "nadamw": Algorithm(
        description="The benchmark's baseline: NAdamW with a warm-up and a cosine decay",
        submission="baselines/{ruleset}_tuning/{framework}_nadamw_full_budget.py",
        search_space="baselines/external_tuning/tuning_search_space.json",
    ),
    "adamw": _from_the_paper("adamw", "AdamW with a warm-up and a cosine decay"),
    "nesterov": _from_the_paper("nesterov", "Nesterov momentum with a warm-up and a linear decay"),
}
