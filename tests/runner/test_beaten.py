"""Tests --stop_beaten_trials in the trial loop, on the scripted clock of test_trial.py.

A point says how long its steps take, and from which step on it meets each target.
"""

import json
import random
import shutil

import pytest

from algoperf import scoring
from algoperf.runner.rivals import Rivals
from tests import support
from tests.runner.test_trial import ending, play, script  # noqa: F401 - fixtures

pytestmark = pytest.mark.slow

NEVER = 1000


def point(hit=NEVER, step_sec=1, test_hit=0):
    return {"hit": hit, "step_sec": step_sec, "test_hit": test_hit}


@pytest.fixture
def race(play, script, tmp_path):  # noqa: F811
    """Returns a function that runs a search. Its `order` lists the points that have begun."""

    def step(hyperparameters, global_step, **_):
        script.now += hyperparameters.step_sec - 1
        script.validation = {global_step + 1: 0.1} if global_step + 1 >= hyperparameters.hit else {}
        script.test = {global_step + 1: 0.1} if global_step + 1 >= hyperparameters.test_hit else {}
        if not global_step:
            run_search.order.append(hyperparameters.hit)
        run_search.on_step(hyperparameters, global_step)

    def run_search(points, only=None, **flags):
        space = support.write(tmp_path / "space.json", json.dumps(points))
        defaults = {"hparams": None, "tuning_search_space": space, "num_tuning_trials": len(points)}
        defaults |= {"stop_beaten_trials": True, "overwrite": False, "resume_last_run": True}
        if only:
            defaults |= {"hparam_start_index": only - 1, "hparam_end_index": only}
        return play(**defaults | flags)

    script.on_update, run_search.order, run_search.on_step = step, [], lambda *_: None
    return run_search


def fail_at(step):
    def on_step(hyperparameters, global_step):
        if global_step == step:
            raise RuntimeError("preempted")

    return on_step


def doubts(folder, **options):
    notes = scoring.score(folder, **options).notes
    return [note.details for note in notes if "stopped as beaten in time" in note.text]


def test_a_trial_stops_one_step_past_the_winners_time_and_stays_official(race):
    result = race([point(hit=11), point(), point(hit=6), point(hit=11)])
    assert [ending(result, n) for n in (1, 2, 3, 4)] == [
        *(("target_reached", 11), ("beaten", 12), ("target_reached", 6), ("beaten", 7))
    ]
    assert [row["global_step"] for row in result.rows(number=2)] == [1, 6, 11]
    assert result.json(number=2)["unofficial"] == result.json(number=1)["unofficial"]
    assert result.json(number=2)["submission_sec"] == 12
    assert doubts(result.root) == []


def test_a_slower_trial_runs_on_while_it_could_hit_in_fewer_evals(race):
    # The first hits at its third eval, after 11 s. The second hits at its second, after 14 s.
    result = race([point(hit=11), point(hit=2, step_sec=7)], experiment_name="mine/study_0")
    assert ending(result, 2) == ("target_reached", 2)
    for procedure, seconds in (("published", 14), ("written", 11)):
        board = scoring.score(result.root.parents[1], procedure=procedure)
        assert board.study_times["mine"]["scripted"]["study_0"] == seconds


def test_only_the_winner_goes_on_for_the_test_target(race):
    result = race([point(hit=6, test_hit=16), point(hit=5, step_sec=1.25, test_hit=NEVER)])
    assert (ending(result, 1), ending(result, 2)) == (("target_reached", 16), ("beaten", 5))
    assert result.json(number=2)["time_to_target_sec"] == 6.25


def test_a_beaten_trial_is_kept_with_the_flag_and_finished_without_it(race):
    points = [point(hit=6), point(hit=16)]
    assert ending(race(points), 2) == ("beaten", 7)
    assert "Trial 2 has finished already" in race(points).err
    resumed = race(points, stop_beaten_trials=False)
    unbroken = race(points, stop_beaten_trials=False, experiment_name="unbroken")
    assert "resumes from step 7" in resumed.err
    assert ending(resumed, 2) == ("target_reached", 16)
    assert [(row["global_step"], row["score"]) for row in resumed.rows(number=2)] == [
        (row["global_step"], row["score"]) for row in unbroken.rows(number=2)
    ]


def test_a_beaten_trial_with_no_checkpoint_starts_again_without_the_flag(race):
    points = [point(hit=6), point(hit=16)]
    assert ending(race(points, save_checkpoints=False), 2) == ("beaten", 7)
    assert ending(race(points, stop_beaten_trials=False), 2) == ("target_reached", 16)


def test_a_trial_whose_winner_is_removed_is_doubted_and_then_resumed(race):
    points = [point(hit=6), point(hit=16)]
    race(points, only=1)
    result = race(points, only=2)
    assert ending(result, 2) == ("beaten", 7)
    shutil.rmtree(result.trial(1))
    assert doubts(result.root) == [("scripted_pytorch/trial_2",)]
    assert ending(race(points, only=2), 2) == ("target_reached", 16)


def test_a_winner_that_appears_or_vanishes_during_a_trial_is_noticed(race, tmp_path):
    points = [point(hit=6), point()]
    winner = race(points, only=1).trial(1)
    elsewhere = winner.rename(tmp_path / "elsewhere")
    race.on_step = lambda _, step: step == 8 and elsewhere.rename(winner)
    assert ending(race(points, only=2), 2) == ("beaten", 11)
    race.on_step = lambda _, step: step == 6 and shutil.rmtree(winner)
    assert ending(race(points, only=2, overwrite=True), 2) == ("budget_spent", 20)


@pytest.mark.parametrize(("period", "expected"), [(6, ("beaten", 7)), (5, ("budget_spent", 20))])
def test_an_unfinished_trials_hit_counts_only_once_it_is_in_a_checkpoint(race, period, expected):
    points = [point(hit=6, test_hit=NEVER), point()]
    race.on_step = fail_at(8)
    assert race(points, only=1, checkpoint_every_steps=period, expect=1).json()["steps_to_target"]
    race.on_step = fail_at(NEVER)
    assert ending(race(points, only=2), 2) == expected


@pytest.mark.parametrize(
    ("first_point", "flags", "reason"),
    [
        (point(hit=5), {}, "the hyperparameter hit was 5, not 6"),
        (point(hit=6), {"rng_seed": 2}, "--rng_seed was 2, not 1"),
        (point(hit=6), {"validation_only": True}, "--validation_only was True, not False"),
    ],
)
def test_a_hit_from_another_experiment_beats_nothing(race, first_point, flags, reason):
    race([first_point, point()], only=1, **flags)
    result = race([point(hit=6), point()], only=2)
    assert ending(result, 2) == ("budget_spent", 20)
    assert result.err.count(f"beats no trial of this launch, since {reason}") == 1


@pytest.mark.parametrize("name", ["summary.json", "eval_measurements.csv", "flags_0.json"])
def test_a_winner_with_a_damaged_file_beats_nothing(race, name):
    points = [point(hit=6), point()]
    (race(points, only=1).trial(1) / name).write_text("[1")
    assert ending(race(points, only=2), 2) == ("budget_spent", 20)


def test_the_other_trials_are_read_off_the_submissions_clock(race, script, monkeypatch):  # noqa: F811
    def slow_read(*arguments, read=Rivals.hits_against):
        script.now += 100
        return read(*arguments)

    monkeypatch.setattr(Rivals, "hits_against", slow_read)
    summary = race([point(hit=6), point()]).json(number=2)
    assert (summary["status"], summary["submission_sec"]) == ("beaten", 7)
    assert summary["seconds"]["logging"] >= 300


def test_an_earlier_studys_winner_runs_first_with_its_own_seed_and_number(race):
    points = [point(hit=16), point(), point(hit=6)]
    first = race(points, experiment_name="mine/study_0")
    second = race(points, experiment_name="mine/study_1", json=True)
    assert race.order == [16, NEVER, 6, 6, 16, NEVER]
    summaries = json.loads(second.out)
    assert [(s["trial"], s["status"]) for s in summaries] == [
        *((1, "beaten"), (2, "beaten"), (3, "target_reached"))
    ]
    for summary in summaries:
        expected = first.json(number=summary["trial"])
        assert all(summary[key] == expected[key] for key in ("seed", "hyperparameters"))


def test_the_flag_needs_evals(race):
    assert "--skip_evals turns off" in race([point()], skip_evals=True, expect=2).err


@pytest.mark.full
@pytest.mark.parametrize("seed", range(15))
def test_random_studies_keep_their_time_under_both_procedures(race, seed):
    generator = random.Random(seed)
    points = [
        point(generator.randint(2, 12), generator.choice([1, 2, 3, 7]), generator.randint(0, 20))
        for _ in range(4)
    ]
    whole = race(points, experiment_name="whole/study_0", stop_beaten_trials=False)
    for number in generator.sample(range(1, 5), 4):
        stopped = race(points, only=number, experiment_name="stopped/study_0")
    for procedure in ("published", "written"):
        times = scoring.score(whole.root.parents[1], procedure=procedure).study_times
        assert times["stopped"] == times["whole"]
        assert doubts(stopped.root, procedure=procedure) == []


# The first point learns at once. The second never does, and takes 20 ms for each step.
RACING = """
    import time
    import torch
    from algoperf.training.pytorch import wrap

    submission = wrap(lambda params, h: torch.optim.Adam(params, h.rate))

    def update_params(**arguments):
        time.sleep(0.02 * (arguments["hyperparameters"].rate < 1e-4))
        return submission.update_params(**arguments)
"""


def racing_flags(folder):
    config = {"validation_target_value": 0.3, "max_allowed_runtime_sec": 600}
    return {
        "submission_path": support.write(folder / "racing.py", RACING),
        "tuning_search_space": support.write(folder / "s.json", '[{"rate":0.01},{"rate":1e-6}]'),
        "workload_config": config,
        **{"num_tuning_trials": 2, "max_global_steps": 2000, "eval_every_steps": 15},
        **{"validation_only": True, "resume_last_run": True},
    }


@pytest.mark.parametrize(
    "ranks", [pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.full)]
)
def test_a_real_beaten_trial_resumes_to_the_bits_of_an_unbroken_one(run, tmp_path, ranks):
    launch = run if ranks == 1 else lambda **flags: run.as_ranks(ranks, **flags)
    flags = racing_flags(tmp_path)
    stopped = launch(stop_beaten_trials=True, **flags)
    status, step = ending(stopped, 2)
    assert (status, doubts(stopped.root)) == ("beaten", [])
    flags |= {"max_global_steps": step + 20, "hparam_start_index": 1}
    resumed, unbroken = launch(**flags), launch(experiment_name="unbroken", **flags)
    assert f"resumes from step {step}" in resumed.err
    for key in ("status", "global_step", "params_sha256", "best_validation_value", "unofficial"):
        assert resumed.json(number=2)[key] == unbroken.json(number=2)[key]
