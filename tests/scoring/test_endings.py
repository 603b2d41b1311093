"""Diverged trials, training curves, and the reasons for misses."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from algoperf import scoring
from algoperf.records.training_curves import read_training_curves
from tests.scoring.logs import MISS, field, notes, read_csv, timed, trial
from tests.support import command, write

OUT = Path("scoring_results")
HEADER = "global_step,score,train/loss,validation/mean_average_precision\n"


@pytest.mark.parametrize(
    ("rows", "step"),
    [
        ("1,1,2,0.1\n50,2,1,0.2\n", None),
        ("1,1,2,0.1\n50,2,1,nan\n90,3,1,nan\n", 50),
        ("1,1,2,0.1\n50,2,,\n90,3,,\n", 50),  # The reference writes NaN as an empty cell.
        ("1,1,2,0.1\n50,2,inf,0.01\n90,3,NaN,0.01\n", 50),  # The metric hides it.
        ("1,1,2,0.1\n50,2,,\n90,3,1,0.2\n", None),  # It trained on.
    ],
)
def test_a_log_with_no_summary_shows_when_it_diverged(tmp_path, rows, step):
    write(tmp_path / "a/study_0/ogbg_jax/trial_1/eval_measurements.csv", HEADER + rows)
    assert scoring.score(tmp_path).trials[0].diverged_at_step == step


@pytest.mark.parametrize("last_eval", [0.1, math.nan])
def test_the_references_training_loss_dates_a_divergence(tmp_path, last_eval):
    folder = trial(tmp_path / "a/study_0/ogbg_jax/trial_1", [(1, 0.1), (2, last_eval)])
    rows = [f"{step},1.5,0.5,\n" if step < 40 else f"{step},,,\n" for step in range(1000)]
    write(folder / "measurements.csv", "global_step,grad_norm,loss,score\n" + "".join(rows))
    assert scoring.score(tmp_path).trials[0].diverged_at_step == 40


def test_a_divergence_is_in_every_output_and_in_saved_results(tmp_path, capsys):
    study = tmp_path / "a/study_0"
    timed(study, "ogbg", 5)
    trial(study / "ogbg_jax/trial_2", [(1, 0.1), (2, 0.1)], summary={"diverged_at_step": 73})
    printed = command(capsys, "score", tmp_path, "--nofigures", "--save_results_to_filename=r")
    assert "1 of 2 trials diverged" in printed.err
    assert "trial_2 diverged at step 73" in printed.err
    assert "diverged at step 73" in printed.out
    rows = read_csv(OUT / "a_summary.csv")
    assert [(r["ending"], r["diverged at step"]) for r in rows] == [
        ("reached", ""),
        ("diverged", "73"),
    ]
    assert read_csv(OUT / "leaderboard.csv")[0]["diverged_trials"] == "1"
    again = json.loads(command(capsys, "score", OUT / "r", "--nofigures", "--json").out)
    assert [(trial["trial"], trial["step"]) for trial in again["diverged"]] == [(2, 73)]


def test_training_curves_skip_evals_and_keep_nan(tmp_path):
    write(
        tmp_path / "measurements.csv",
        """\
        global_step,loss,score,param_norm/head,learning_rate,norm_kind
        0,2.5,,,0.1,layer
        1,,0.3,,,
        20,nan,,7,0.3,
        10,1.5,,,0.2,
        30,0.""",
    )
    curves = read_training_curves(str(tmp_path))
    assert list(curves) == ["loss", "learning_rate", "param_norm/head"]
    np.testing.assert_equal(tuple(curves["loss"]), ([0, 10, 20], [2.5, 1.5, math.nan]))
    np.testing.assert_equal(tuple(curves["param_norm/head"]), ([20], [7]))
    assert read_training_curves(str(tmp_path / "absent")) == {}


def test_each_miss_has_its_reason(tmp_path):
    field(tmp_path, {"lucky": {"ogbg": [5, MISS, MISS]}, "absent": {"wmt": 5}})
    for name, value in {"slow": 0.25, "unstable": math.nan}.items():
        trial(tmp_path / name / "study_0/ogbg_jax/trial_1", [(1, 0.1), (12_000, value)])
    trial(tmp_path / "cut/study_0/ogbg_jax/trial_1", [(1, 0.1)])
    write(tmp_path / "broken/study_0/ogbg_jax/trial_1/summary.json", '{"status": "failed"}')
    board = scoring.score(tmp_path, workloads="ogbg,wmt")
    misses = {e: miss for (e, w), miss in scoring.Analysis(board).misses.items() if w == "ogbg"}
    assert {entry: miss.reason for entry, miss in misses.items()} == {
        "lucky": "budget spent",
        "absent": "not run",
        "slow": "budget spent",
        "unstable": "diverged",
        "cut": "ended early",
        "broken": "failed",
    }
    assert (misses["slow"].best, misses["slow"].distance) == (0.25, pytest.approx(0.03098))
    assert "Only 1 of 3 studies" in misses["lucky"].text
    assert "at step 100" in misses["unstable"].text


def test_a_summary_has_each_trials_own_step_time_and_hyperparameters(tmp_path, capsys):
    points = [{"lr": 0.0012345678901234567, "trial": "=x"}, {"lr": -1, "betas": [0.9, 0.99]}]
    for number, point in enumerate(points, 1):
        rows = [(0, 0.1), (99 * number, 0.1), (199 * number, 0.1)]
        trial(tmp_path / f"a/study_0/ogbg_jax/trial_{number}", rows, hparams=point)
    command(capsys, "score", tmp_path, "--nofigures")
    columns = ("step_time (s)", "lr", "hyperparameters.trial", "betas")
    assert [[row[name] for name in columns] for row in read_csv(OUT / "a_summary.csv")] == [
        ["1.0", repr(points[0]["lr"]), "'=x", ""],
        ["2.0", "-1", "", "[0.9, 0.99]"],
    ]


@pytest.mark.parametrize(("step_hint", "is_doubted"), [(100, False), (101, True)])
def test_a_limit_at_the_step_hint_is_a_whole_budget_in_steps(tmp_path, step_hint, is_doubted):
    facts = {"target_metric_name": "accuracy", "validation_target_value": 0.9}
    summary = facts | {"status": "step_limit", "step_hint": step_hint}
    trial(tmp_path / "a/study_0/toy_jax/trial_1", [(1, 0), (2, 0.5)], "accuracy", summary=summary)
    assert ("ended them early" in notes(scoring.score(tmp_path, by="steps"))) is is_doubted
