"""Defines a finding, which is one error, warning or note that `algoperf check` reports."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """Describes one problem with a submission, and how to fix it.

    `kind` is one of the categories that docs/algorithms.md lists. `workloads` names those on which
    the problem appeared, and is empty if it does not depend on the workload.
    """

    severity: Literal["error", "warning", "note"]
    kind: str
    problem: str
    fix: str = ""
    workloads: tuple[str, ...] = ()


def merge_duplicates(findings: list[Finding]) -> list[Finding]:
    """Merges findings that differ only in their workloads, and sorts the most severe first."""
    workloads: dict[Finding, list[str]] = {}
    for finding in findings:
        workloads.setdefault(replace(finding, workloads=()), []).extend(finding.workloads)
    merged = [
        replace(finding, workloads=tuple(dict.fromkeys(names)))
        for finding, names in workloads.items()
    ]
    return sorted(merged, key=lambda finding: ("error", "warning", "note").index(finding.severity))
