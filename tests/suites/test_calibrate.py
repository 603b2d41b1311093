"""`algoperf calibrate`."""

import json
import statistics

import pytest

from tests import support


@pytest.mark.full
def test_the_target_is_the_median_of_the_best_points_reruns_with_a_third_more_time(bench, capsys):
    support.write(bench.file("tuning_search_space.json"), '[{"rate": 1e-5}, {"rate": 0.01}]')
    flags = f"--submissions={bench.submission}", "--max_global_steps=30", "--studies=3"
    support.command(capsys, "calibrate", bench.path, f"--experiment_dir={bench.root}", *flags)

    folders = sorted(bench.root.glob("reruns/sgd/study_*/digits_pytorch/trial_1"))
    summaries = [bench.summary(folder) for folder in folders]
    assert [(s["hyperparameters"], s["global_step"]) for s in summaries] == [
        ({"rate": 0.01}, 30)
    ] * 3
    assert len({s["seed"] for s in summaries}) == 3
    logs = [support.read_rows(folder / "eval_measurements.csv") for folder in folders]
    best = [
        [max(r[f"{s}/accuracy"] for r in rows) for s in ("validation", "test")] for rows in logs
    ]
    target = statistics.median(validation for validation, _ in best)
    budget = 4 / 3 * statistics.median(s["submission_sec"] for s in summaries)
    settings = json.loads((bench.root / "digits.json").read_text())
    assert settings == {
        "validation_target_value": target,
        "test_target_value": min(test for validation, test in best if validation >= target),
        "step_hint": 40,
        "max_allowed_runtime_sec": pytest.approx(budget, rel=0.01),
        "eval_period_time_sec": pytest.approx(budget / 20, rel=0.06),
    }

    bench.path, bench.root = bench.root / "calibrated.yaml", bench.folder / "next"
    for job_flags in bench.flags().values():
        assert json.loads(job_flags["workload_config"]) == settings
        assert job_flags["max_global_steps"] == "40"
        assert job_flags["submission_path"] == str(bench.submission)


def test_by_default_it_tunes_the_standard_algorithms_for_three_quarters_of_the_hint(
    tmp_path, capsys
):
    flags = "--workload=digits", f"--experiment_dir={tmp_path}", "--dry_run", "--json"
    commands = json.loads(support.command(capsys, "calibrate", *flags).out)["commands"]
    assert {name.split("/")[0] for name in commands} == {"adamw", "nadamw", "momentum", "nesterov"}
    assert all("--max_global_steps=1500 " in command for command in commands.values())
