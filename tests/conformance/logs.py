"""Writes trials that follow the shipped bands, or that depart from them in a chosen way."""

import json

import numpy as np

from algoperf import rules
from algoperf.conformance import bands

POINTS = bands.load().points
BASELINE_FILE = "prize_qualification_baselines/external_tuning/jax_nadamw_full_budget.py"


def on_centre(workload, point, version, signal, steps):
    (band,) = (
        reference.bands[signal]
        for reference in bands.load().references
        if (reference.workload, reference.point, reference.rules) == (workload, point, version)
    )
    return np.exp(band.at(band.centre, np.maximum(steps, 1)))


def write_curves(
    folder,
    workload="wmt",
    point=1,
    version="0.6",
    steps=range(0, 20_001, 100),
    evals=range(2500, 20_001, 2500),
    **factors,
):
    """Writes both CSV files. `factors` has, by signal, a function from steps to a multiplier."""

    def table(signals, steps):
        steps = np.array(steps)
        columns = [
            on_centre(workload, point, version, signal, steps)
            * factors.get(signal, np.ones_like)(steps)
            for signal in signals
        ]
        return "".join(",".join(map(str, row)) + "\n" for row in zip(steps, *columns, strict=True))

    folder.mkdir(parents=True, exist_ok=True)
    metric = rules.load().workloads[workload]["target_metric_name"]
    if steps:
        rows = table(["loss", "grad_norm"], steps)
        (folder / "measurements.csv").write_text(f"global_step,loss,grad_norm\n{rows}")
    if evals:
        rows = table(["validation"], evals).replace("\n", ",1\n")
        (folder / "eval_measurements.csv").write_text(
            f"global_step,validation/{metric},score\n{rows}"
        )
    return folder


def write_json(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def reference_trial(root, workload="wmt", point=1, version="0.6", **curves):
    """Writes a trial with the files that the reference writes."""
    folder = write_curves(
        root / "study_0" / f"{workload}_jax" / "trial_1", workload, point, version, **curves
    )
    step_hint = rules.load(version).workloads[workload]["step_hint"]
    write_json(
        folder,
        hparams=POINTS[point - 1],
        flags_0={"submission_path": BASELINE_FILE},
        meta_data_0={"workload.step_hint": step_hint},
    )
    return folder
