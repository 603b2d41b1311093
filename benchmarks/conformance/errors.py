"""Chooses the bands' width, and measures how often they err, on runs that they have not seen.

Each run is judged by bands that were fitted without its study, and with a width that was chosen
without its workload.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from algoperf.conformance.bands import Published, Reference
from algoperf.conformance.verdicts import Verdict, judge
from algoperf.training.common import BATCH_SIZES
from benchmarks.conformance.runs import (
    KINDS,
    POINTS,
    VERSIONS,
    WORKLOADS,
    Run,
    references_from,
    select,
)

_COVERAGE = 0.98  # The width holds this share of the left-out runs.
_POWER = 0.75  # A workload's detection step catches this share of the mislabelled runs.

Case = tuple[Run, Reference]  # A run, and bands that were fitted without it.


def left_out_cases(runs: Sequence[Run]) -> Iterator[Case]:
    """Yields each run with the bands of each point, fitted to the other two studies."""
    for workload, version, study in dict.fromkeys((r.workload, r.rules, r.study) for r in runs):
        group = select(runs, workload, version)
        for reference in references_from([run for run in group if run.study != study], version):
            yield from ((run, reference) for run in group if run.study == study)


def choose_width(true_cases: Iterable[Case]) -> float:
    """Returns the number of standard deviations within which nearly all of these runs stay."""
    farthest = [
        max(
            windows.lasting_scores().max(initial=0)
            for kind in KINDS
            for windows in reference.compare(run.logged(kind)).values()
        )
        for run, reference in true_cases
    ]
    return float(np.ceil(10 * np.quantile(farthest, _COVERAGE)) / 10)


def caught_at(case: Case, kind: str, width: float, allowance: float = 0) -> float:
    """Returns the first step at which a running trial is outside, or infinity."""
    run, reference = case
    return min(
        windows.ends[1:][windows.lasting_scores(allowance) > width].min(initial=np.inf)
        for windows in reference.compare(run.logged(kind)).values()
    )


def detection_step(caught_steps: Sequence[float]) -> int | None:
    """Returns the step by which three quarters of the runs are caught, if they ever are."""
    step = np.sort(caught_steps)[int(np.ceil(_POWER * len(caught_steps))) - 1]
    return int(step) if np.isfinite(step) else None


@dataclass(frozen=True)
class CrossValidation:
    """Holds the bands of all the runs, with the cases and the widths that test them."""

    published: Published
    true_cases: list[Case]
    false_cases: list[Case]  # Each run is held against a point of another learning rate.
    blind_widths: dict[str, float]  # By workload, the width that the other workloads give.

    def inside(self, cases: Iterable[Case], kind: str) -> list[bool]:
        """Returns whether each run ends inside. If so, it was outside at no earlier step."""
        return [
            judge(
                run.logged(kind),
                reference,
                replace(self.published, width=self.blind_widths[run.workload]),
            ).verdict
            is Verdict.INSIDE
            for run, reference in cases
        ]

    def caught_steps(self, cases: Iterable[Case], kind: str, allowance: float = 0) -> list[float]:
        return [
            caught_at(case, kind, self.blind_widths[case[0].workload], allowance) for case in cases
        ]


def of_workload(cases: Iterable[Case], workload: str) -> list[Case]:
    return [case for case in cases if case[0].workload == workload]


def cross_validate(runs: Sequence[Run]) -> CrossValidation:
    """Returns the bands to ship, and the cases from which their width and their power come."""
    cases = list(left_out_cases(runs))
    true_cases = [(run, reference) for run, reference in cases if run.point == reference.point]
    rates = [None, *(point["learning_rate"] for point in POINTS)]
    false_cases = [(run, ref) for run, ref in cases if rates[run.point] != rates[ref.point]]
    blind_widths = {
        workload: choose_width(case for case in true_cases if case[0].workload != workload)
        for workload in WORKLOADS
    }
    detection_steps = {
        workload: {
            kind: detection_step(
                [caught_at(case, kind, width) for case in of_workload(false_cases, workload)]
            )
            for kind in KINDS
        }
        for workload, width in blind_widths.items()
    }
    references = [
        reference
        for workload in WORKLOADS
        for version in VERSIONS.values()
        for reference in references_from(
            select(runs, workload, version) or select(runs, workload, "0.5"), version
        )
    ]
    published = Published(
        width=choose_width(true_cases),
        points=POINTS,
        batch_sizes={workload: BATCH_SIZES[workload] for workload in WORKLOADS},
        detection_steps=detection_steps,
        references=references,
    )
    return CrossValidation(published, true_cases, false_cases, blind_widths)
