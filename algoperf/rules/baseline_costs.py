"""Reads what the published trials of the NAdamW baseline took, from baseline_costs.toml."""

import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path

from algoperf import rules


@dataclass(frozen=True, kw_only=True)
class BaselineCost:
    """The mean cost of the baseline's published trials of one workload."""

    version: str  # The rules that they ran under, on those rules' hardware.
    trials: int
    budget_share: float  # How much of its time budget a trial used.
    eval_sec: float  # The time of one eval.


@functools.cache
def load(version: str, workload: str) -> BaselineCost | None:
    """Returns a workload's cost under these rules, or else under the nearest earlier ones.

    It is None if the baseline has no published trial of the workload.
    """
    text = Path(__file__).with_name("baseline_costs.toml").read_text(encoding="utf-8")
    tables = tomllib.loads(text)
    for measured_version in rules.VERSIONS[rules.VERSIONS.index(version) :: -1]:
        if figures := tables.get(measured_version, {}).get(workload):
            return BaselineCost(version=measured_version, **figures)
    return None
