"""What scoring says about the tuning: ranges, edges, effects, and smaller tuning budgets."""

import itertools
import json
import math
import statistics
from pathlib import Path

import numpy as np
import pytest

from algoperf import halton, scoring
from algoperf.scoring.tuning.effects import effect_of
from algoperf.scoring.tuning.ranges import range_of
from tests.scoring.logs import MISS, read_csv, search, timed
from tests.support import command, write

OUT = Path("scoring_results")
RATES = [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]
RISING = [0.1, 0.15, 0.2, 0.25, 0.3]  # Only the last one reaches the target of ogbg.


def searched(root, points, values, ranges=None):
    search(root / "a/study_0", zip(points, values, strict=True), ranges)
    return scoring.Analysis(scoring.score(root)).searches["a", "ogbg"]


def test_an_under_tuned_base_is_named_wherever_a_saving_is(tmp_path, capsys):
    ranges = {"learning_rate": {"min": 1e-4, "max": 0.01, "scaling": "log"}}
    points = [{"learning_rate": rate, "beta2": 0.999} for rate in RATES]
    search(tmp_path / "baseline/study_0", zip(points, RISING, strict=True), ranges)
    timed(tmp_path / "mine/study_0", "ogbg", 8)
    printed = command(capsys, "score", tmp_path, "--nofigures", "--comparison=mine", "--analysis")
    assert (
        "baseline on ogbg: the best learning_rate, 0.01, is at the high edge of the values tried "
        "(range: 0.0001 to 0.01, log scale). Try 0.0001 to 0.1\n"
    ) in printed.err
    assert "beta2" not in printed.err + printed.out
    assert printed.out.count("baseline may be under-tuned") == 2
    assert "search edge" in read_csv(OUT / "speedups.csv")[0]["base_caveats"]
    (row,) = read_csv(OUT / "tuning.csv")
    assert (row["edge"], row["wider_high"], row["is_inferred"]) == ("high", "0.1", "False")
    assert "search edge" in row["caveats"]


@pytest.mark.parametrize(
    ("name", "tried", "values", "wider"),
    [
        ("learning_rate", RATES, RISING, (1e-4, 0.1)),
        ("learning_rate", RATES, RISING[::-1], (1e-5, 1e-2)),
        ("learning_rate", RATES, [0.1, 0.2, 0.27, 0.2, 0.1], None),
        ("learning_rate", RATES, [0.1, 0.15, 0.2, 0.25, math.nan], None),
        ("learning_rate", RATES, [0.1, 0.1, 0.1, 0.29, 0.3], None),  # Both hit at the same time.
        ("learning_rate", RATES[:2], RISING[:2], None),
        ("learning_rate", [0.01, 0.02, 0.03, 0.04, 0.05], RISING[::-1], (0.001, 0.05)),
        ("dropout_rate", [0.0, 0.1, 0.2], [0.2, 0.15, 0.1], None),  # Nothing lies below 0.
        ("beta2", [0.8, 0.9, 0.99], RISING[:3], (0.8, 0.999)),
        ("rank", [2, 3, 4, 5], RISING[:4], (2, 7)),
        ("kind", ["a", "b", "c"], RISING[:3], None),
    ],
)
def test_a_wider_range_is_proposed_only_at_an_edge(tmp_path, name, tried, values, wider):
    edges = searched(tmp_path, [{name: value} for value in tried], values).edges
    assert [edge.wider for edge in edges] == ([wider] if wider else [])


def test_the_only_hit_at_the_highest_rate_is_an_edge_even_if_the_other_studies_tie(tmp_path):
    for number, highest in enumerate([(0.24, 0.25), (0.26, 0.25), (0.25, 0.3)]):
        values = [*RISING[:3], *highest]
        search(tmp_path / f"a/study_{number}", zip([{"lr": r} for r in RATES], values, strict=True))
    (edge,) = scoring.Analysis(scoring.score(tmp_path)).searches["a", "ogbg"].edges
    assert (edge.side, edge.best_value) == ("high", 0.01)


def test_more_trials_are_advised_if_the_range_is_wide_enough(tmp_path):
    ranges = {"lr": {"min": 1e-4, "max": 100, "scaling": "log"}}
    (edge,) = searched(tmp_path, [{"lr": rate} for rate in RATES], RISING, ranges).edges
    assert (edge.wider, "run more trials" in edge.text) == (None, True)


def test_the_best_of_five_points_is_not_at_every_edge_that_it_happens_to_touch(tmp_path):
    others = [[3, 1, 4, 2, 5], [4, 2, 5, 3, 1], [2, 4, 1, 3, 5]]
    rows = zip(RATES, *others, strict=True)
    points = [dict(zip(("learning_rate", "x", "y", "z"), row, strict=True)) for row in rows]
    result = searched(tmp_path, points, RISING)
    assert [edge.name for edge in result.edges] == ["learning_rate"]
    # Two of the 120 orders are as steady, and four hyperparameters had that chance.
    assert result.effects["learning_rate"].p_value == pytest.approx(4 * 2 / 120)
    assert "no hyperparameter's effect can be told from chance" in result.verdict


def test_many_points_show_a_peak_a_trend_and_a_choice_but_not_noise(tmp_path):
    points = [
        {"peak": a, "trend": b, "kind": "new" if c > 0.5 else "old", "noise": d}
        for a, b, c, d in np.random.default_rng(0).random((80, 4)).tolist()
    ]
    values = [
        0.1 - 0.2 * (p["peak"] - 0.5) ** 2 + 0.05 * p["trend"] + 0.03 * (p["kind"] == "new")
        for p in points
    ]
    assert {name: e.text for name, e in searched(tmp_path, points, values).effects.items()} == {
        "peak": "matters",
        "trend": "matters: higher is better",
        "kind": "matters",
        "noise": "cannot tell",
    }


@pytest.mark.parametrize("count", [5, 25])
def test_chance_seldom_passes_for_an_effect(count):
    values = [point[0] for point in halton.unit_points(1, count)]
    search_range, generator = range_of("x", values, None), np.random.default_rng(0)
    results = (generator.permutation(count) for _ in range(200))
    false_alarms = sum(effect_of(search_range, values, ranks, 1).matters for ranks in results)
    assert false_alarms <= 18  # That is 5% of them, and three standard deviations.


@pytest.mark.parametrize(
    ("values", "recorded", "text"),
    [
        (RATES, None, "0.0001 to 0.01, log scale, inferred from the points"),
        ([0.2, 0.7, 712, 1176, 2144], None, "0.2 to 2144, log scale, inferred from the points"),
        ([0.1, 0.5, 0.9, 1.3], None, "0.1 to 1.3, linear scale, inferred from the points"),
        (RATES, {"min": 0, "max": 1, "scaling": "uniform"}, "0 to 1, linear scale"),
        ([1, 5], {"min": 1, "max": 2}, "1 to 5, log scale, inferred from the points"),
        ([1, 10], {"feasible_points": [1, 10, 100]}, "1 to 100, log scale"),
        ([True, False], "damaged", "one of false, true"),
    ],
)
def test_a_range_is_the_recorded_one_or_says_that_it_is_inferred(values, recorded, text):
    assert range_of("x", values, recorded).text == text


def test_the_best_of_k_is_the_mean_over_every_subset_of_a_study(tmp_path):
    studies = [[0.1, 0.3, 0.2, 0.05, 0.29], [0.12, 0.02, 0.22, 0.25, 0.07]]
    for number, values in enumerate(studies):
        search(tmp_path / f"a/study_{number}", [({}, value) for value in values])
    budgets = scoring.Analysis(scoring.score(tmp_path)).searches["a", "ogbg"].best_of_k
    assert [budget.trials for budget in budgets] == [1, 2, 3, 4, 5]
    for budget in budgets:
        bests = [max(s) for study in studies for s in itertools.combinations(study, budget.trials)]
        assert budget.expected_best == pytest.approx(statistics.mean(bests))
        assert budget.p_hit == pytest.approx(statistics.mean(best > 0.28098 for best in bests))


def test_an_entry_that_needs_tuning_leads_only_with_enough_trials(tmp_path):
    for entry, times in {"touchy": [MISS, 10, MISS, MISS], "steady": [16] * 4}.items():
        for number, seconds in enumerate(times, 1):
            timed(tmp_path / entry / "study_0", "ogbg", seconds, number)
    board = scoring.score(tmp_path, workloads="ogbg", integral="exact")
    rankings = scoring.Analysis(board).by_tuning_budget
    assert [ranking.ranks["touchy"] for ranking in rankings] == [2, 2, 2, 1]
    for k, ranking in enumerate(rankings, 1):
        expected = {"touchy": k / 4, "steady": 1 - 0.2 * k / 4}
        assert ranking.scores == pytest.approx(expected, abs=0.03)
    assert rankings[-1].scores == pytest.approx(board.scores)


def test_points_are_printed_for_a_built_in_a_file_and_a_folder(tmp_path, capsys):
    space = {"lr": {"min": 1e-4, "max": 1, "scaling": "log"}, "b": {"feasible_points": [0.9]}}
    submission = write(tmp_path / "mine/submission.py", "raise SystemExit('It was run.')")
    assert "--tuning_search_space" in command(capsys, "points", submission, expect=2).err
    write(tmp_path / "mine/tuning_search_space.json", json.dumps(space))
    expected = [point._asdict() for point in halton.generate_search(space, 7)]
    for name in (submission, submission.parent, submission.with_name("tuning_search_space.json")):
        printed = json.loads(command(capsys, "points", name, "--skip_points=2", "--json").out)
        assert [point["hyperparameters"] for point in printed["points"]] == expected[2:]
    table = command(capsys, "points", submission).out
    assert "lr: 0.0001 to 1, log scale\nThe same in every trial: b=0.9" in table
    assert f"{expected[4]['lr']:.6g}" in table
    assert len(json.loads(command(capsys, "points", "nadamw", "--json").out)["points"]) == 5
    assert "Did you mean nadamw?" in command(capsys, "points", "nadamww", expect=2).err
