"""While a suite has jobs left, each score gets a range that holds however those jobs end."""

import itertools
import json
import math
import random
from dataclasses import dataclass

import numpy as np
import pytest

from algoperf import rules, scoring
from algoperf.errors import UsageError
from algoperf.records.summary import REQUIRED_KEYS
from algoperf.scoring.bounds import score_bounds
from algoperf.scoring.profiles import Scorer
from tests.scoring import logs
from tests.support import command

BUDGET_SEC, STEP_LIMIT = 100.0, 1000


@dataclass
class Trial:
    """A job whose evals are at `seconds`. If `hits`, the last of them reaches the target."""

    seconds: list[float]
    hits: bool = False
    status: str = "running"


def done(seconds):
    if seconds == logs.MISS:
        return Trial([1, 99], status="budget_spent")
    return Trial([1, seconds], hits=True, status="target_reached")


def name_of(entry, study=0, workload="ogbg", number=1, framework="jax"):
    return f"{entry}/study_{study}/{workload}_{framework}/trial_{number}"


def write_suite(root, trials, **flags):
    """Writes a suite's record and trials. A trial of None has not begun."""
    (root / "_suite").mkdir(parents=True, exist_ok=True)
    jobs = {name: {"flags": {"max_global_steps": STEP_LIMIT} | flags} for name in trials}
    (root / "_suite/suite.json").write_text(json.dumps({"format_version": 1, "jobs": jobs}))
    for name, trial in trials.items():
        if trial:
            write_trial(root / name, trial)
    return root


def write_trial(folder, trial):
    workload, _, framework = folder.parent.name.rpartition("_")
    figures = rules.load().workloads[workload]
    metric, target = figures["target_metric_name"], figures["validation_target_value"]
    values = [target / 2] * (len(trial.seconds) - 1) + [target if trial.hits else target / 2]
    steps = 100 * (len(values) - 1) or 1
    summary = dict.fromkeys(REQUIRED_KEYS) | {
        **{"workload": workload, "framework": framework, "trial": int(folder.name[6:]), "seed": 0},
        **{"rules": "0.5", "tuning_ruleset": "external", "status": trial.status, "seconds": {}},
        **{"global_step": steps, "budget_sec": BUDGET_SEC, "submission_sec": trial.seconds[-1]},
        **{"target_metric_name": metric, "validation_target_value": target, "wall_sec": 0.0},
        **{"higher_is_better": True, "best_validation_value": values[-1], "unofficial": []},
        **{"unread_hyperparameters": []},
    }
    if trial.hits:
        summary |= {"time_to_target_sec": trial.seconds[-1], "steps_to_target": steps}
    logs.trial(folder, list(zip(trial.seconds, values, strict=True)), metric, summary=summary)


def ranges_of(root, **options):
    board = scoring.score(root, **{"workloads": "ogbg", "integral": "exact"} | options)
    return {entry: (ends.low, ends.high) for entry, ends in board.score_ranges.items()}


def approx(**ranges):
    return {entry: pytest.approx(ends) for entry, ends in ranges.items()}


def test_a_running_trial_can_do_no_better_than_the_time_it_has_used(tmp_path):
    root = write_suite(tmp_path, {name_of("old"): done(20), name_of("new"): Trial([1, 50])})
    assert ranges_of(root) == approx(old=(1, 1), new=(0, 0.5))
    write_suite(root, {name_of("old"): done(20), name_of("new"): Trial([1, 10])})
    assert ranges_of(root) == approx(old=(2 / 3, 1), new=(0, 1))


def test_two_studies_of_three_confine_the_median(tmp_path):
    times = {"old": [done(20)] * 3, "new": [done(40), done(50), None]}
    trials = {name_of(e, study): t for e, row in times.items() for study, t in enumerate(row)}
    assert ranges_of(write_suite(tmp_path, trials)) == approx(old=(1, 1), new=(0.5, 2 / 3))


def test_under_the_published_procedure_a_later_trial_can_worsen_a_study(tmp_path):
    """A trial that hits at its second eval would displace one that hit at its third."""
    hit_at_third_eval = Trial([1, 20, 40], hits=True, status="target_reached")
    trials = {name_of("old", study): done(40) for study in range(5)}
    trials |= {name_of("new", study): hit_at_third_eval for study in range(5)}
    trials |= {name_of("new", study, number=2): Trial([30]) for study in range(5)}
    root = write_suite(tmp_path, trials)
    assert ranges_of(root)["new"] == pytest.approx((0.5, 1))  # At worst it hits after 100 s.
    assert ranges_of(root, procedure="written")["new"] == (1, 1)


def test_entries_and_workloads_that_have_not_begun_count(tmp_path):
    names = itertools.product(("jax", "pytorch"), ("digits", "mnist", "my_own"))
    trials = {name_of("sgd", workload=w, framework=f): None for f, w in names}
    root = write_suite(tmp_path, trials | {name_of("sgd", workload="digits"): done(logs.MISS)})
    assert list(scoring.score(root).scores) == ["sgd"]
    expected = {"sgd (jax)": (0, 2 / 3), "sgd (pytorch)": (0, 1)}
    assert ranges_of(root, workloads=None) == approx(**expected)


def test_a_finished_workload_without_a_target_leaves_nothing_open(tmp_path):
    own_name = name_of("sgd", workload="my_own")
    root = write_suite(tmp_path, {name_of("sgd", workload="digits"): done(5), own_name: None})
    assert ranges_of(root, workloads=None) == {"sgd": (0.5, 1)}
    logs.trial(root / own_name, [(1, 0.5)])
    assert ranges_of(root, workloads=None) == {}


def test_a_raised_step_limit_or_a_lack_of_checkpoints_reopens_a_trial(tmp_path):
    trials = {name_of("old"): done(20), name_of("new"): Trial([1, 50], status="step_limit")}
    assert ranges_of(write_suite(tmp_path, trials, max_global_steps=100)) == {}
    assert ranges_of(write_suite(tmp_path, trials))["new"] == (0, 0.5)
    assert ranges_of(write_suite(tmp_path, trials, save_checkpoints=False))["new"] == (0, 1)


def test_a_beaten_trial_is_open_only_if_the_suite_will_resume_it(tmp_path):
    """A hit at its third eval would displace the hit at a fourth, but not that at a second."""
    trials = {name_of("old"): done(20), name_of("new"): Trial([1, 50], status="beaten")}
    winner, late_hit = name_of("new", number=2), Trial([1, 2, 3, 40], True, "target_reached")
    root = write_suite(tmp_path, trials | {winner: done(40)}, stop_beaten_trials=True)
    assert ranges_of(root) == {}
    write_suite(root, trials | {winner: done(40)})
    assert ranges_of(root)["new"] == pytest.approx((2 / 3, 2 / 3))
    write_suite(root, trials | {winner: late_hit}, stop_beaten_trials=True)
    assert ranges_of(root)["new"] == pytest.approx((0, 2 / 3))
    write_suite(root, trials | {winner: done(logs.MISS)}, stop_beaten_trials=True)
    assert ranges_of(root)["new"] == pytest.approx((0, 0.5))


def test_only_the_selected_entries_are_rivals(tmp_path):
    trials = {name_of("old"): done(20), name_of("new"): Trial([1, 50]), name_of("later"): None}
    root = write_suite(tmp_path, trials)
    assert ranges_of(root)["old"] == (0, 1)
    assert ranges_of(root, exclude_submissions="later") == approx(old=(1, 1), new=(0, 0.5))
    assert ranges_of(root, include_submissions="old") == {}
    assert len(ranges_of(root, against="published")) == 3 + 11


def test_the_command_gives_the_ranges_as_text_and_as_json(tmp_path, capsys):
    root = write_suite(tmp_path, {name_of("old"): done(20), name_of("new"): Trial([1, 40])})
    arguments = "score", root, "--workloads=ogbg", "--integral=exact", "--nofigures"
    printed = command(capsys, *arguments)
    assert "new 0.0000 to 0.6667, so it cannot come first" in " ".join(printed.out.split())
    assert "The suite has 1 job left" in printed.err
    assert json.loads(command(capsys, *arguments, "--json").out)["score_ranges"] == [
        {"submission": "old", "low": 1, "high": 1},
        {"submission": "new", "low": 0, "high": pytest.approx(2 / 3)},
    ]
    with pytest.raises(UsageError, match="1 job left"):
        scoring.score(root, strict=True)


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"jobs": {"x": {"flags": {}}}}', '{"jobs": {"%s": {"flags": 3}}}']
)
def test_a_damaged_record_of_the_suite_costs_only_the_ranges(tmp_path, text):
    root = write_suite(tmp_path, {name_of("old"): done(20), name_of("new"): None})
    (root / "_suite/suite.json").write_text(text.replace("%s", name_of("new")))
    board = scoring.score(root, workloads="ogbg")
    assert (board.scores, board.score_ranges) == ({"old": 1}, {})
    assert "not known whether the suite has jobs left" in logs.notes(board)


@pytest.mark.parametrize("held_out", [{}, {"a_variant": "a"}])
def test_the_bounds_hold_every_corner_and_without_variants_are_reached(held_out):
    scorer, generator = Scorer(workloads=["a", "a_variant"], held_out=held_out), random.Random(0)
    corners = np.array(list(itertools.product([False, True], repeat=8))).reshape(-1, 4, 2)
    for _ in range(300):
        ends = generator.choices([0, 1, 2, 3, 5, 9, 13, 21, math.inf], k=16)
        low, high = np.sort(np.reshape(ends, (2, 4, 2)).astype(float), axis=0)
        between = np.clip(np.random.default_rng(0).lognormal(1.5, 1, corners.shape), low, high)
        scores = scorer.scores(np.concatenate([np.where(corners, low, high), between]))
        lows, highs = np.array([(b.low, b.high) for b in score_bounds(scorer, low, high)]).T
        assert (lows <= scores).all()
        assert (scores <= highs).all()
        if not held_out:
            np.testing.assert_array_equal([lows, highs], [scores.min(0), scores.max(0)])


def continued(trial, generator):
    """Returns a trial as it might end, with later evals at a pace of its own."""
    if trial and trial.hits:
        return Trial(trial.seconds, hits=True, status="target_reached")
    seconds = list(trial.seconds) if trial else []
    for _ in range(generator.randint(1, 4)):
        last = seconds[-1] if seconds else 0
        seconds.append(last + generator.choice([0.01, 0.1, 0.3, 0.95]) * (BUDGET_SEC - last))
    hits = generator.random() < 0.7
    return Trial(seconds, hits, "target_reached" if hits else "budget_spent")


def cut_short(trial, generator):
    count = generator.randint(0, len(trial.seconds))
    return (
        Trial(trial.seconds[:count], trial.hits and count == len(trial.seconds)) if count else None
    )


def check_random_endings(root, generator, names, **options):
    """Writes these jobs with some cut short, and holds several endings against the ranges."""
    trials = {name: continued(None, generator) for name in names}
    open_names = generator.sample(names, max(1, len(names) // generator.choice([2, 3, 6])))
    trials |= {name: cut_short(trials[name], generator) for name in open_names}
    ranges = ranges_of(write_suite(root, trials), **options)
    for _ in range(4):
        for name in open_names:
            write_trial(root / name, continued(trials[name], generator))
        board = scoring.score(root, **{"integral": "exact"} | options)
        assert board.score_ranges == {}
        assert board.scores.keys() == ranges.keys()
        for entry, (low, high) in ranges.items():
            assert low <= board.scores[entry] <= high


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(6, 100))]
)
def test_however_a_suite_ends_each_score_is_within_its_range(tmp_path, seed):
    generator = random.Random(seed)
    workloads = ["ogbg", "ogbg_model_size", "wmt", "wmt_glu_tanh"] if seed % 3 else ["ogbg"]
    studies = generator.randint(3, 4) if seed % 2 else generator.randint(1, 3)
    places = itertools.product("abc", range(studies), workloads, (1, 2))
    check_random_endings(
        tmp_path,
        generator,
        [name_of(*place) for place in places],
        workloads=workloads,
        procedure=("published", "written")[seed % 2],
        by=("time", "steps", "time")[seed // 2 % 3],
        integral="trapezoid",
    )


@pytest.mark.slow
@pytest.mark.parametrize("count", [60, pytest.param(400, marks=pytest.mark.full)])
def test_however_one_study_ends_each_score_is_within_its_range(tmp_path, count):
    """In so small a suite, no slack elsewhere can hide a study's range that is too narrow."""
    names = [name_of(entry, number=number) for entry in "ab" for number in (1, 2)]
    for seed in range(count):
        check_random_endings(tmp_path / str(seed), random.Random(seed), names, workloads="ogbg")
