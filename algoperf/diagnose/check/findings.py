"""What a check can find."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    severity: Literal["error", "warning", "note"]
    kind: str
    problem: str
    fix: str = ""
    workloads: tuple[str, ...] = ()


def merge_duplicates(findings: list[Finding]) -> list[Finding]:
    """The gravest first, and one that several workloads gave only once."""
    workloads: dict[tuple[str, ...], list[str]] = {}
    for f in findings:
        workloads.setdefault((f.severity, f.kind, f.problem, f.fix), []).extend(f.workloads)
    found = [Finding(*key, tuple(dict.fromkeys(its))) for key, its in workloads.items()]  # type: ignore[arg-type,call-arg]
    return sorted(found, key=lambda finding: ("error", "warning", "note").index(finding.severity))
