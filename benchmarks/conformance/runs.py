"""Reads the published runs, and turns them into the references of bands.json."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from algoperf import algorithms, rules
from algoperf.conformance import bands
from algoperf.conformance.bands import Published, Reference
from algoperf.conformance.verdicts import Curves, read_curves
from algoperf.records.discovery import find_trials
from algoperf.records.training_curves import TrainingCurve
from benchmarks.conformance import fit

SOURCE = (
    "Derived by benchmarks/conformance from previous_leaderboards/algoperf_v0{5,6}/logs/"
    "external_tuning/baseline in MLCommons' repository submissions_algorithms, commit 12c8e4ea, "
    "which is under the Apache License 2.0. The runs are in JAX, on 8 V100s."
)
POINTS = json.loads(algorithms.BUILT_IN["nadamw"].search_space_path.read_text())
WORKLOADS = rules.load("0.6").base_workloads
VERSIONS = {"v05": "0.5", "v06": "0.6"}
KINDS = ("dense", "sparse", "evals")  # The loss every 100 steps, every 500, or not at all.


@dataclass(frozen=True)
class Run:
    """Holds one published trial."""

    workload: str
    rules: str
    study: str
    point: int
    curves: Curves

    def logged(self, kind: str) -> Curves:
        """Returns the curves that a log of this kind would have."""
        curves = {"validation": self.curves["validation"]}
        for signal in ("loss", "grad_norm") if kind != "evals" else ():
            steps, values = self.curves[signal]
            is_kept = (kind == "dense") | (steps <= 100) | (steps % 500 == 0)
            curves[signal] = TrainingCurve(steps[is_kept], values[is_kept])
        return curves


def read_runs(folder: Path) -> list[Run]:
    """Returns the runs that got beyond their first step, as those of ViT under 0.6 did not."""
    runs = []
    for place, path in find_trials(folder).trials:
        curves = read_curves(path, place.workload)
        if "loss" in curves and len(curves["loss"].steps) > 1:
            version = VERSIONS[place.folder.split("/")[0]]
            runs.append(Run(place.workload, version, place.study, place.number, curves))
    return runs


def references_from(runs: Sequence[Run], version: str) -> list[Reference]:
    """Returns each point's bands for a version, from runs of one workload and any one version."""
    workload, own_version = runs[0].workload, runs[0].rules
    own_hint, hint = (
        rules.load(v).workloads[workload]["step_hint"] for v in (own_version, version)
    )
    by_point: dict[int, list[Curves]] = {}
    for run in runs:
        curves = run.curves
        if own_version != version:
            curves = fit.rescaled(curves, POINTS[run.point - 1], own_hint, hint)
        by_point.setdefault(run.point, []).append(curves)
    shared = {"workload": workload, "rules": version, "is_borrowed": own_version != version}
    return [
        Reference(point=point, bands=point_bands, **shared)  # type: ignore[arg-type]
        for point, point_bands in fit.fit(by_point, hint).items()
    ]


def select(runs: Iterable[Run], workload: str, version: str) -> list[Run]:
    return [run for run in runs if (run.workload, run.rules) == (workload, version)]


def as_text(published: Published) -> str:
    """Returns the content of bands.json, with a line for each reference."""

    def stored(reference: Reference) -> str:
        arrays = {
            signal: np.rint([band.steps, *np.divide(band[1:], bands.STORED_UNIT)])
            .astype(int)
            .tolist()
            for signal, band in reference.bands.items()
        }
        return json.dumps(vars(reference) | {"bands": arrays}, separators=(",", ":"))

    head = json.dumps({"source": SOURCE} | vars(published) | {"references": []}, indent=1)
    return head.replace("[]", "[\n" + ",\n".join(map(stored, published.references)) + "\n]") + "\n"
