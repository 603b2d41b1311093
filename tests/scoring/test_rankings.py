"""Whether a ranking holds: at other targets, by best value, and under resampling."""

import json
import math
from pathlib import Path

import pytest

from algoperf import rules, scoring
from algoperf.suites import built_in
from tests.scoring.logs import MISS, field, notes, read_csv, trial
from tests.support import command, write

OUT = Path("scoring_results")


def toy(root, entry, rows, metric="accuracy", study=0, number=1, **summary):
    """Writes a trial of a workload that has a target of 0.9 and a budget of 100 s."""
    facts = {"target_metric_name": metric, "validation_target_value": 0.9}
    facts |= {"max_allowed_runtime_sec": 100} | summary
    trial(root / entry / f"study_{study}/toy_jax/trial_{number}", rows, metric, summary=facts)


def test_eased_targets_are_scored_beside_the_official_ones(tmp_path, capsys):
    targets = {"up": ("accuracy", 0.8, [0.759, 0.76, 0.8]), "down": ("loss", 0.2, [0.3, 0.21, 1])}
    workloads = {}
    for name, (metric, target, values) in targets.items():
        workloads[name] = {"target_metric_name": metric, "validation_target_value": target}
        trial(
            tmp_path / f"a/study_0/{name}_jax/trial_1", zip([1, 2, 3], values, strict=True), metric
        )
    path = write(Path("targets.json"), json.dumps({"workloads": workloads}))
    flags = [tmp_path, "--nofigures", "--workload_targets", path]
    printed = command(capsys, "score", *flags, "--target_relaxations=all=0.05")
    assert "down from 0.2 to 0.21, up from 0.8 to 0.76." in printed.out
    assert {path.name: path.read_text().split()[1] for path in OUT.glob("[st][ci]*.csv")} == {
        "scores.csv": "a,0.5",
        "scores_relaxed.csv": "a,1.0",
        "time_to_targets.csv": "a,inf,3.0",
        "time_to_targets_relaxed.csv": "a,2.0,2.0",
    }
    assert "  - scores_relaxed.csv" in command(capsys, "score", *flags).err  # It is stale now.


@pytest.mark.parametrize(
    "relaxations",
    ["wmt=0.1, all=0.05,ogbg_model_size=0", {"all": 0.05, "wmt": 0.1, "ogbg_model_size": 0}],
)
def test_the_most_specific_relaxation_wins_and_a_base_brings_its_variants(tmp_path, relaxations):
    field(tmp_path, {"a": {"wmt": 5}})
    board = scoring.score(tmp_path, rules="0.5", target_relaxations=relaxations)
    factors = {
        "wmt": 0.9,
        "wmt_glu_tanh": 0.9,
        "ogbg": 0.95,
        "ogbg_model_size": 1,
        "criteo1tb": 1.05,
    }
    for name, factor in factors.items():
        official, eased = (
            b.benchmark.targets[name].validation.value for b in (board, board.relaxed)
        )
        assert eased == pytest.approx(factor * official)
    assert set(board.relaxed.caveats["a"]) - set(board.caveats["a"]) == {"other workloads"}


@pytest.mark.parametrize(("status", "hardest"), [("target_reached", 0), ("budget_spent", -0.02)])
def test_the_ranking_is_shown_across_the_targets_that_the_trials_can_tell(
    tmp_path, status, hardest
):
    toy(tmp_path, "sprinter", [(1, 0.75), (10, 0.86), (90, 0.9)], status=status)
    toy(tmp_path, "stayer", [(1, 0.1), (30, 0.95)], status=status)
    rankings = {r.relaxation: r for r in scoring.Analysis(scoring.score(tmp_path)).by_target}
    assert min(rankings) == hardest
    assert [rankings[share].ranks["sprinter"] for share in (0, 0.02, 0.05)] == [2, 2, 1]
    assert rankings[0.05].targets == {"toy": 0.855}
    assert (rankings[0.1].trivial, rankings[0.2].trivial) == ([], ["toy"])


def test_by_best_ranks_misses_by_their_best_value_within_the_budget(tmp_path, capsys):
    for study, offset in enumerate([-0.01, 0, 0.01]):
        toy(tmp_path, "high", [(1, 0.1), (50, 0.85 + offset), (99, 0.7)], study=study)
        toy(tmp_path, "high", [(1, math.nan)], study=study, number=2)
        toy(tmp_path, "low", [(1, 0.1), (100, 0.813), (101, 0.89)], study=study)
    assert set(scoring.score(tmp_path).scores.values()) == {0}
    printed = command(capsys, "score", tmp_path, "--by=best")
    assert "0.85 ± 0.01" in printed.out
    assert "Unofficial: " in printed.out
    scores = {row["submission"]: float(row["score"]) for row in read_csv(OUT / "scores.csv")}
    assert scores == {"high": 1, "low": pytest.approx(1 / (1 + 0.037 / 0.85))}
    high, low = read_csv(OUT / "best_values.csv")
    assert (high["median"], low["median"]) == ("0.85", "0.813")
    assert float(high["std"]) == pytest.approx(0.01)
    assert read_csv(OUT / "leaderboard.csv")[0]["p_first"] == "1.0"


@pytest.mark.parametrize("losses", [[1, 2, 3], [-3, -2, -1], [0, 1, 2], [-1, 0, 1e30]])
def test_by_best_keeps_the_order_of_values_of_any_sign_and_needs_no_target(tmp_path, losses):
    for entry, loss in zip("dcba", [*losses, math.nan], strict=True):
        toy(tmp_path, entry, [(1, loss)], "loss", validation_target_value=None)
    board = scoring.score(tmp_path, by="best")
    assert board.ranks == {"d": 1, "c": 2, "b": 3, "a": 4}
    assert (board.scores["d"], board.scores["a"]) == (1, 0)


def test_by_best_distrusts_a_lead_over_trials_that_stopped_at_the_target(tmp_path, capsys):
    for study in range(3):
        toy(tmp_path, "ran_on", [(1, 0.1), (99, 0.95)], study=study, status="budget_spent")
        toy(tmp_path, "stopped", [(1, 0.1), (9, 0.91)], study=study, status="target_reached")
    printed = json.loads(command(capsys, "score", tmp_path, "--by=best", "--json").out)
    assert ["stopped at target" in row["caveats"] for row in printed["leaderboard"]] == [
        False,
        True,
    ]
    assert not printed["lead"]["is_certain"]
    assert "for stopped, some trials stopped at the target" in printed["lead"]["text"]


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ([10, 11, 12], [20, 21, 22], "The lead of a over b is certain"),
        ([10, 11, 30], [9, 21, 22], "is not certain: it is alone in first place in 5"),
        ([10, 11], [20, 21], "two studies are too few"),
        ([10, 11, 12], [20], "one study cannot tell it from luck"),
        ([10], [10], "a, b have the same score"),
        ([MISS], [MISS], "--by=best ranks them"),
    ],
)
def test_a_sentence_says_whether_the_lead_is_certain(tmp_path, capsys, first, second, words):
    field(tmp_path, {"a": {"ogbg": first}, "b": {"ogbg": second}})
    assert words in command(capsys, "score", tmp_path, "--nofigures").out


def test_one_study_gives_no_probability(tmp_path, capsys):
    field(tmp_path, {"a": {"ogbg": [10]}, "b": {"ogbg": [20]}})
    flags = ["score", tmp_path, "--nofigures", "--workloads=ogbg"]
    assert "1 a 1.0000 - - - - 0%" in " ".join(command(capsys, *flags).out.split())
    for row in json.loads(command(capsys, *flags, "--json").out)["leaderboard"]:
        assert (row["p_first"], row["p_beats_next"], row["has_one_study"]) == (None, None, True)


def test_an_entry_whose_steps_are_many_batches_is_marked(tmp_path, capsys):
    for entry, evals in {"lawa": 1, "adam": 10, "sgd": 12}.items():
        toy(tmp_path, entry, [(n, 0.1) for n in range(evals)] + [(50, 0.95)])
    assert "100* 1/1" in command(capsys, "score", tmp_path, "--by=steps", "--nofigures").out
    rows = read_csv(OUT / "scores.csv")
    assert [row["submission"] for row in rows if "outlying steps" in row["caveats"]] == ["lawa"]
    assert "a tenth" not in notes(scoring.score(tmp_path))


def test_the_laptop_suite_in_steps_has_the_calibrated_targets_and_steps():
    suites = built_in.suites()
    pairs = zip(suites["laptop"]["workloads"], suites["laptop_steps"]["workloads"], strict=True)
    for pair in pairs:
        timed, stepped = (
            rules.load().workloads[w["name"]] | w.get("flags", {}).get("workload_config", {})
            for w in pair
        )
        for name in ("validation_target_value", "step_hint"):
            assert stepped[name] == timed[name]
        assert pair[1]["flags"]["max_global_steps"] == timed["step_hint"]
        assert pair[1]["flags"]["eval_every_steps"] == math.ceil(timed["step_hint"] / 20)
