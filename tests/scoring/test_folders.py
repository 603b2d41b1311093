"""The folders that people really have."""

import itertools
import json
import math
import os

import pytest

from algoperf import scoring
from algoperf.errors import UsageError
from tests.scoring.logs import MISS, field, notes, timed, trial
from tests.support import write

STAMPS = ("-2025-01-02-03-04-05", "-2025-01-02-03-04-06")


def studies(root, **options):
    board = scoring.score(root, **options)
    return {entry: times.get("ogbg") for entry, times in board.study_times.items()}


@pytest.mark.parametrize("levels_up", range(7))
def test_any_level_can_be_named_from_the_file_up_to_the_teams(tmp_path, levels_up):
    file = timed(tmp_path / "logs/team/a/study_0", "ogbg", 7) / "eval_measurements.csv"
    assert studies([file, *file.parents][levels_up]) == {"a": {"study_0": 7}}


def test_the_working_folder_can_be_named(tmp_path, monkeypatch):
    monkeypatch.chdir(timed(tmp_path / "a/study_0", "ogbg", 7).parent)
    assert studies(".") == {"a": {"study_0": 7}}


def test_experiments_with_and_without_a_study_level_or_a_framework_suffix(tmp_path):
    timed(tmp_path / "a", "ogbg", 7, number=0, framework="")
    timed(tmp_path / "b/any name", "ogbg", 8)
    assert studies(tmp_path) == {"a": {"a": 7}, "b": {"any name": 8}}
    assert studies(tmp_path / "a") == {"a": {"a": 7}}


def test_two_teams_with_one_submission_name_stay_apart(tmp_path):
    for at, name in enumerate(["x/adam", "y/adam", "y/sgd"], 1):
        timed(tmp_path / name / "study_0", "ogbg", at)
    assert list(studies(tmp_path)) == ["x/adam", "y/adam", "sgd"]


def test_a_stamped_submission_is_merged_and_a_stamped_study_is_its_own(tmp_path):
    for at, stamp in enumerate(("", *STAMPS)):
        timed(tmp_path / f"a{stamp}/study_{at}", "ogbg", 1 + at)
        timed(tmp_path / f"b/study_0{stamp}", "ogbg", 1 + at)
        timed(tmp_path / f"c{stamp}", "ogbg", 1 + at)
    assert {entry: list(times.values()) for entry, times in studies(tmp_path).items()} == {
        name: [1, 2, 3] for name in "abc"
    }


def test_a_stamp_on_each_launch_leaves_the_studies_whole(tmp_path):
    for study, (workload, stamp) in itertools.product(
        "012", zip(("ogbg", "wmt"), STAMPS, strict=True)
    ):
        timed(tmp_path / f"a/study_{study}{stamp}", workload, 5)
    options = {"procedure": "written", "self_tuning_ruleset": True, "strict": True}
    assert scoring.score(tmp_path, workloads="ogbg,wmt", **options).scores == {"a": 1}


def test_levels_that_could_be_read_two_ways_are_pointed_out(tmp_path):
    for name in ("sweep/run_1", "sweep/run_2"):
        timed(tmp_path / name, "ogbg", 5)
    assert "run_1, run_2 in sweep" in notes(scoring.score(tmp_path))
    assert "read as separate submissions" in notes(scoring.score(tmp_path / "sweep"))


def test_one_stray_trial_does_not_change_the_rules(tmp_path):
    for study, budget in enumerate([12011, 12011, 18477]):
        timed(tmp_path / f"a/study_{study}", "ogbg", 7, meta_data_0=meta(budget))
    timed(tmp_path / "b/study_0", "ogbg", 7)
    board = scoring.score(tmp_path)
    assert board.title.startswith("Rules 0.6")
    assert "b recorded no hardware" in notes(board)


@pytest.mark.parametrize(
    ("rows", "remark"),
    [
        ([(1, 0.2123456), (9, 0.2012345)], "may be running"),
        ([(1, math.nan), (8000, math.nan)], "no validation value"),
        ([(1, 0.21), (8000, 0.12)], "were rounded"),
        ([(1, 0.2123456), (9, 0.1), (9000, 0.1912345)], "may have been cut"),
        ([(1, 0.2123456), (20_000, 0.1212345)], "after the budget"),
    ],
)
def test_a_result_that_may_mislead_is_pointed_out(tmp_path, rows, remark):
    trial(tmp_path / "a/criteo1tb_jax/trial_1", rows, "loss")
    (note,) = (n for n in scoring.score(tmp_path).notes if "a/criteo1tb_jax/trial_1" in n.details)
    assert remark in note.text


def test_clutter_changes_nothing(tmp_path):
    good = timed(tmp_path / "a/study_0", "ogbg", 7)
    for name in (
        "README",
        "a/notes.txt",
        "a/study_0/run.log",
        "empty/x",
        "a/study_0/ogbg_pytorch/l",
    ):
        write(tmp_path / name, "text")
    write(good.with_name("trial_2") / "measurements.csv", "score\n1\n")
    for stray in (
        "a/study_0/trial_1",
        ".trash/ogbg_jax/trial_1",
        good / "attempt_1",
        f"{good}_old",
    ):
        trial(tmp_path / stray, [(1, 1.0)])
    (tmp_path / "a/latest").symlink_to("study_0")
    (tmp_path / "a/study_0/loop").symlink_to(tmp_path)
    (tmp_path / "a/study_1").symlink_to("unmounted")
    os.mkfifo(good.with_name("trial_2") / "eval_measurements.csv")
    assert studies(tmp_path) == {"a": {"study_0": 7}}
    text = notes(scoring.score(tmp_path))
    assert all(
        note in text for note in ("trial_1_old is not named", "a/study_1 is a link to nothing")
    )


def test_one_workload_in_both_frameworks_makes_two_entries(tmp_path):
    timed(tmp_path / "a/study_0", "ogbg", 7)
    timed(tmp_path / "a/study_0", "ogbg", 9, framework="_pytorch")
    timed(tmp_path / "b/study_0", "ogbg", 8)
    timed(tmp_path / "b/study_0", "wmt", MISS, framework="_pytorch")
    assert list(studies(tmp_path)) == ["a (jax)", "b", "a (pytorch)"]
    assert list(studies(tmp_path, include_submissions="a,b", exclude_submissions="a (jax),b")) == [
        "a (pytorch)"
    ]


def test_the_rulesets_are_never_pooled_and_can_be_scored_apart(tmp_path):
    timed(tmp_path / "a/study_0", "ogbg", 7, flags_0={"tuning_ruleset": "external"})
    timed(tmp_path / "a/study_1", "ogbg", 9, flags_0={"tuning_ruleset": "self"})
    timed(tmp_path / "self_tuning/b/study_0", "ogbg", 8)
    assert list(studies(tmp_path)) == ["a (external)", "b", "a (self)"]
    assert "rulesets are mixed" in notes(scoring.score(tmp_path))
    assert studies(tmp_path, self_tuning_ruleset=True) == {"b": {"study_0": 8}, "a": {"study_1": 9}}
    assert studies(tmp_path, self_tuning_ruleset=False) == {"a": {"study_0": 7}}


def meta(budget, gpu="V100", **more):
    facts = {"workload.max_allowed_runtime_sec": budget, "gpu_model_name": gpu, "gpu_count": 8}
    return facts | {f"workload.{name}": value for name, value in more.items()}


def test_the_references_budget_tells_its_rules_and_mixtures_are_named(tmp_path):
    timed(tmp_path / "a/study_0", "ogbg", 7, meta_data_0=meta(12011))
    board = scoring.score(tmp_path)
    assert (board.scores, "mixed" in notes(board)) == ({"a": 1 / 8}, False)

    summary = {"rules": "1.0", "status": "running", "unofficial": ["the data is fake"]}
    other = meta(11303, "A100", validation_target_value=0.1)
    timed(tmp_path / "b/study_0", "ogbg", 7, meta_data_0=other, summary=summary)
    text = notes(scoring.score(tmp_path))
    for line in [
        "a ran under rules 0.6",
        "a ran on 8 x V100",
        "b ran on 8 x A100",
        "a ran in the reference harness",
        "b ran unofficially: the data is fake",
        "b ran ogbg to a target of 0.1, but 0.28098 is scored",
        "b/study_0/ogbg_jax/trial_1 has the status 'running'",
    ]:
        assert f"  - {line}\n" in text


def own_workload(root, name, target, metric="regret"):
    facts = {"target_metric_name": metric, "validation_target_value": target}
    rows = [(1, 9.0), (2, 0.5), (3, 0.1)]
    trial(
        root / name / "toy_jax/trial_1", rows, metric, summary=facts | {"higher_is_better": False}
    )


def test_a_users_workload_has_one_target_from_its_records(tmp_path):
    own_workload(tmp_path, "a", 0.5)
    assert scoring.score(tmp_path).times == {"a": {"toy": 2}}
    own_workload(tmp_path, "b", 0.2)
    board = scoring.score(tmp_path)
    assert board.times == {"a": {"toy": 3}, "b": {"toy": 3}}
    assert "All are scored against the hardest, 0.2" in notes(board)
    own_workload(tmp_path, "c", 0.2, "loss")
    with pytest.raises(UsageError, match="different metrics"):
        scoring.score(tmp_path)


def test_a_development_workload_uses_its_records_or_else_the_rules(tmp_path):
    rows = [(1, 0.6), (2, 0.97)]
    folder = trial(tmp_path / "a/mnist_jax/trial_1", rows, "accuracy")
    assert scoring.score(tmp_path).times == {"a": {"mnist": 2}}
    facts = meta(60, target_metric_name="accuracy", validation_target_value=0.5)
    trial(folder, rows, "accuracy", meta_data_0=facts)
    assert scoring.score(tmp_path).times == {"a": {"mnist": 1}}


def test_an_unknown_workload_is_named_until_a_targets_file_gives_it_a_target(tmp_path):
    root = field(tmp_path / "logs", {"a": {"ogbg": 7, "ogbg_gelu": MISS}})
    trial(root / "a/study_0/toy_jax/trial_1", [(1, 9.0), (2, 0.5)], "loss")
    expected = "no target is known for them. You can give one in --workload_targets:\n  - toy"
    assert expected in notes(scoring.score(root))
    targets = {
        "benchmark_version": "0.6",
        "base_workloads": ["toy", "ogbg"],
        "held_out_workloads": ["ogbg_gelu"],
        "workloads": {"toy": {"target_metric_name": "loss", "validation_target_value": 1}},
    }
    path = write(tmp_path / "targets.json", json.dumps(targets))
    assert scoring.score(root, workload_targets=path).ratios == {"a": {"ogbg": MISS, "toy": 1}}


@pytest.mark.parametrize("damage", ["{", "[1]", "[" * 100_000, '{"seconds": 3, "unofficial": 1}'])
def test_a_damaged_side_file_does_not_stop_the_scoring(tmp_path, damage):
    write(timed(tmp_path / "a/study_0", "ogbg", 7) / "summary.json", damage)
    assert studies(tmp_path) == {"a": {"study_0": 7}}


def test_a_summary_from_a_newer_version_is_refused(tmp_path):
    timed(tmp_path / "a", "ogbg", 7, summary={"format_version": 99})
    with pytest.raises(UsageError, match="upgrade"):
        scoring.score(tmp_path)


@pytest.mark.slow
def test_our_own_trials_score_as_their_summaries_say(run):
    flags = {"workload_config": {"validation_target_value": 0.8}, "max_global_steps": 600}
    result = run(experiment_name="nadamw/study_0", eval_every_steps=20, rules="0.6", **flags)
    for by, key in (("time", "time_to_target_sec"), ("steps", "steps_to_target")):
        board = scoring.score(run.root, by=by)
        assert board.times == {"nadamw": {"digits": result.json()[key]}}
    assert board.title.startswith("Rules 0.6")
    assert "--eval_every_steps" in notes(board)


def test_a_miss_that_a_step_limit_made_is_pointed_out_unless_its_study_was_faster(run):
    flags = {"experiment_name": "nadamw/study_0", "num_tuning_trials": 2, "max_global_steps": 2}
    run(hparam_end_index=1, **flags)
    assert "misses, but --max_global_steps ended them" in notes(scoring.score(run.root))
    trial(run.root / "nadamw/study_0/digits_pytorch/trial_2", [(9, 1.0)], "accuracy")
    assert "--max_global_steps" not in notes(scoring.score(run.root, by="steps"))
