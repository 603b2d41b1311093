"""Writes small logs in the reference's layout."""

import csv
import json
import math

from algoperf import rules

MISS = math.inf
BASE = list(rules.load("0.6").base_workloads)


def trial(folder, rows, metric="mean_average_precision", **files):
    """Writes a trial whose `rows` are (seconds, validation value), at steps 1, 100, 200 and on."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = [f"global_step,score,validation/{metric},validation/num_examples"]
    lines += [f"{100 * i or 1},{sec!r},{value!r},10" for i, (sec, value) in enumerate(rows)]
    (folder / "eval_measurements.csv").write_text("\n".join(lines) + "\n")
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def timed(experiment, workload, seconds, number=1, framework="_jax", **files):
    """Writes a trial that meets the workload's target exactly, at its second eval."""
    figures = rules.load().workloads[workload]
    metric, target = figures["target_metric_name"], figures["validation_target_value"]
    short = target * (0.5 if rules.load().higher_is_better[metric] else 2)
    rows = [(0.5, short), (9e5, short) if seconds == MISS else (seconds, target)]
    return trial(experiment / f"{workload}{framework}" / f"trial_{number}", rows, metric, **files)


def field(root, times):
    """Writes many submissions' trials, one to a study.

    `times[submission][workload]` is a time for each study, or one time for all three.
    """
    for submission, workloads in times.items():
        for workload, studies in workloads.items():
            for at, seconds in enumerate(studies if isinstance(studies, list) else [studies] * 3):
                timed(root / submission / f"study_{at}", workload, seconds)
    return root


def notes(board):
    return board.notes.as_text()


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def search(study, results, ranges=None, workload="ogbg"):
    """Writes a study from pairs of (hyperparameters, value), with each value reached after 10 s."""
    meta_data = {"meta_data_0": {"search_ranges": ranges}} if ranges else {}
    for number, (point, value) in enumerate(results, 1):
        folder = study / f"{workload}_jax" / f"trial_{number}"
        trial(folder, [(1, 0.01), (10, value)], hparams=point, **meta_data)
