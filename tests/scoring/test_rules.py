"""From evals to scores, on logs that are small enough to score in one's head."""

import math

import numpy as np
import pytest

from algoperf import rules, scoring
from algoperf.errors import UsageError
from algoperf.scoring.profiles import TAUS
from tests.scoring.logs import BASE, MISS, field, notes, timed, trial

OGBG = "a/study_0/ogbg_jax"


def time_of(root, **options):
    return scoring.score(root, **options).times["a"]["ogbg"]


def test_twice_as_slow_everywhere(tmp_path):
    field(tmp_path, {"a": dict.fromkeys(BASE, 10), "b": dict.fromkeys(BASE, 20)})
    board = scoring.score(tmp_path, rules="0.6")
    assert board.scores == pytest.approx({"a": 1, "b": 0.671717}, abs=1e-6)
    assert np.trapezoid(board.profiles["b"], TAUS) / 3 == pytest.approx(board.scores["b"])
    assert scoring.score(tmp_path, rules="0.6", integral="exact").scores["b"] == 2 / 3
    assert scoring.score(tmp_path).scores["a"] == 8 / 9  # Rules 1.0 have a ninth workload.


@pytest.mark.parametrize(("seconds", "credit"), [(40, 0.5 / 99), (40.001, 0), (10.001, 98.5 / 99)])
def test_the_edges_of_the_profile(tmp_path, seconds, credit):
    field(tmp_path, {"a": {"ogbg": 10}, "b": {"ogbg": seconds}})
    assert scoring.score(tmp_path, workloads="ogbg").scores["b"] == pytest.approx(credit)


def test_the_first_hit_counts_and_not_the_peak_nor_a_value_that_is_not_finite(tmp_path):
    rows = [(1, 0.1), (20, math.nan), (50, math.inf), (100, 0.28098), (200, 0.9), (300, 0.0)]
    trial(tmp_path / OGBG / "trial_1", rows)
    assert (time_of(tmp_path), time_of(tmp_path, by="steps")) == (100, 300)


def test_as_published_the_earliest_row_wins_and_then_the_smaller_time(tmp_path):
    trial(tmp_path / OGBG / "trial_1", [(1, 0), (91, 1)])
    trial(tmp_path / OGBG / "trial_2", [(1, 0), (90, 1)])
    trial(tmp_path / OGBG / "trial_3", [(1, 0), (40, 0), (80, 1)])
    timed(tmp_path / "a/study_1", "ogbg", 5)
    timed(tmp_path / "a/study_2", "ogbg", MISS)
    assert (time_of(tmp_path), time_of(tmp_path, procedure="written")) == (90, 80)
    assert "a would get 80 s on ogbg instead of 90 s" in notes(scoring.score(tmp_path))


@pytest.mark.parametrize(
    ("studies", "median"),
    [([1, 3, MISS], 3), ([1, MISS, MISS], MISS), ([1, 3], 2), ([1, MISS], MISS)],
)
def test_a_workloads_time_is_the_median_over_studies(tmp_path, studies, median):
    assert time_of(field(tmp_path, {"a": {"ogbg": studies}})) == median


def test_deleting_failed_studies_helps_only_as_published_and_is_pointed_out(tmp_path):
    board = scoring.score(field(tmp_path, {"a": {"ogbg": [7], "wmt": 7}}), workloads="ogbg,wmt")
    assert board.scores == {"a": 1}
    assert "a has evals in 1 study of ogbg, and none in study_1, study_2" in notes(board)
    assert "a would score 0.5000 instead of 1.0000" in notes(board)
    assert time_of(tmp_path / "a" / "study_0", procedure="written") == MISS


@pytest.mark.parametrize(
    ("version", "self_tuning", "budget"),
    [
        ("0.5", False, 18477),
        ("0.5", True, 3 * 18477),
        ("0.6", True, 18016.5),
        ("1.0", False, 11303),
    ],
)
def test_the_written_rules_and_the_speedup_use_the_versions_budget(
    tmp_path, version, self_tuning, budget
):
    times = {"a": [budget + 0.5] * 5, "b": [budget] * 5, "c": [MISS] * 5}
    field(tmp_path, {name: {"ogbg": studies} for name, studies in times.items()})
    options = {"rules": version, "self_tuning_ruleset": self_tuning}
    written = scoring.score(tmp_path, procedure="written", **options)
    assert (written.times["a"], written.times["b"]) == ({"ogbg": MISS}, {"ogbg": budget})
    published = scoring.score(tmp_path, **options)
    assert published.times["a"] == {"ogbg": budget + 0.5}
    assert published.speedups("b")["c"].time_ratio == pytest.approx((budget + 1) / budget)


def test_each_elimination_of_the_held_out_rule(tmp_path):
    times = {
        "fails_base": (MISS, 1),  # So its 1 s must not make the others four times too slow.
        "fails_variant": (10, MISS),  # So its 10 s is not the best time,
        "slow_on_base": (41, 10),  # but it does make this one too slow.
        "slow_on_variant": (15, 41),
        "winner": (20, 40),
    }
    field(tmp_path, {e: {"ogbg": b, "ogbg_model_size": v} for e, (b, v) in times.items()})
    board = scoring.score(tmp_path, rules="0.5", workloads="ogbg")
    assert board.scores == dict.fromkeys(times, 0) | {"winner": 1}
    assert scoring.score(tmp_path, rules="0.6", workloads="ogbg").entries[0] == "fails_variant"


def test_a_failed_variant_that_is_not_held_out_harms_nobody(tmp_path):
    board = scoring.score(field(tmp_path, {"a": {"ogbg": 5, "ogbg_gelu": MISS}, "b": {"ogbg": 5}}))
    assert board.scores == {"a": 1 / 9, "b": 1 / 9}
    assert board.ranks == {"a": 1, "b": 1}
    expected = "count towards the scores. To score them, name them in --workloads:\n  - ogbg_gelu"
    assert f"do not {expected}" in notes(board)


def test_the_qualification_set_scores_under_any_rules(tmp_path):
    field(tmp_path, {"a": {"criteo1tb": 5, "ogbg": 5, "wmt": MISS}})
    for version in rules.VERSIONS:
        board = scoring.score(tmp_path, rules=version, workloads=["criteo1tb", "ogbg", "wmt"])
        assert board.scores == {"a": 2 / 3}
    assert "--noheld_out" in notes(scoring.score(tmp_path, rules="0.5"))


def test_strict_wants_the_versions_own_counts(tmp_path):
    for study, number in ((s, n) for s in range(5) for n in range(5)):
        timed(tmp_path / f"a/study_{study}", "imagenet_vit", 9, number)
    options = {"workloads": "imagenet_vit", "strict": True}
    assert scoring.score(tmp_path, rules="0.5", **options).scores == {"a": 1}
    with pytest.raises(UsageError, match="ask for 3 studies"):
        scoring.score(tmp_path, rules="0.6", **options)
    with pytest.raises(UsageError, match=r"a ran 5 trials in study_0 .* the rules allow 1"):
        scoring.score(tmp_path, rules="0.5", self_tuning_ruleset=True, **options)
    with pytest.raises(UsageError, match="These logs have no evals of criteo1tb"):
        scoring.score(tmp_path, rules="0.5", strict=True)


def test_an_entry_that_always_misses_is_never_first(tmp_path):
    board = scoring.score(field(tmp_path, {"a": {"ogbg": [10, 10, MISS]}, "b": {"ogbg": MISS}}))
    a, b = board.bootstrap().values()
    assert (a.p_first, b.p_first) == (pytest.approx(20 / 27, abs=0.01), 0)


def test_the_bootstrap_of_three_studies_has_the_chances_that_can_be_counted(tmp_path):
    # The median of three draws from (10, 10, miss) is a miss with probability 7/27.
    board = scoring.score(field(tmp_path, {"a": {"ogbg": [10, 10, MISS]}, "b": {"ogbg": 20}}))
    a, b = board.bootstrap().values()
    assert (a.p_first, a.p_beats_next, b.p_first) == pytest.approx(
        (20 / 27, 20 / 27, 7 / 27), abs=0.01
    )
    assert (a.score_interval, a.rank_interval, b.p_beats_next) == ((0, 1 / 9), (1, 2), None)
    assert board.bootstrap(500, seed=-3) == board.bootstrap(500, seed=-3) != board.bootstrap(500, 3)


def test_a_user_is_ranked_among_the_published_entries_on_what_they_ran(tmp_path):
    field(tmp_path, {"mine": {"imagenet_vit": 30_000}})
    board = scoring.score(tmp_path, against="published", workloads="imagenet_vit")
    assert (len(board.entries), board.entries[:2]) == (12, ["mine", "shampoo_submission"])
    assert "8 x NVIDIA V100" in notes(board)
