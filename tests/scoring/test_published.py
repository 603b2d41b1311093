"""The logs of the v0.5 competition give its leaderboard."""

import math
from pathlib import Path

import pytest

from algoperf import scoring
from tests.scoring import logs
from tests.support import command

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def board(archive):
    return scoring.score(archive, rules="0.5")


def flat(tree, path=()):
    if not isinstance(tree, dict):
        return {path: math.inf if tree is None else tree}
    return {p: leaf for key, sub in tree.items() for p, leaf in flat(sub, (*path, key)).items()}


def same(tree):
    return pytest.approx(flat(tree), abs=1e-9, rel=0)


def test_scores_times_and_ratios(board, expected):
    assert list(board.scores) == list(expected["scores"])
    assert flat(board.scores) == same(expected["scores"])
    assert {e: round(s, 4) for e, s in board.scores.items()} == expected["published_scores"]
    assert flat(board.ratios) == same(expected["performance_ratios"])
    assert flat(board.study_times) == same(expected["study_times_s"])
    absent = {tuple(pair): math.inf for pair in expected["absent"]}
    assert absent.keys().isdisjoint(flat(board.times))
    assert flat(board.times) | absent == same(expected["time_to_target_s"])


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("exact_integral", {"integral": "exact"}),
        ("written_rules", {"procedure": "written"}),
        ("without_held_out_rule", {"held_out": False}),
        ("by_global_step", {"by": "steps"}),
    ],
)
def test_alternative_scores(archive, expected, name, options):
    board = scoring.score(archive, rules="0.5", **options)
    assert flat(board.scores) == same(expected["alternative_scores"][name])
    if name == "by_global_step":
        (suspects,) = (note.details for note in board.notes if "tenth" in note.text)
        assert [line.split()[0] for line in suspects] == ["lawa_ema", "lawa_queue"]


def test_speedups(board, expected):
    ratios = {e: g for e, g in expected["time_ratio_geomean_vs_baseline"].items() if g}
    assert flat({entry: board.speedups()[entry].time_ratio for entry in ratios}) == same(ratios)


def test_uncertainty(board, expected):
    assert flat(board.without_each_workload()) == same(expected["leave_one_workload_out"])
    swap = ("caspr_adaptive", "shampoo_submission", "schedule_free_adamw")
    assert swap in board.swaps_without_each_entry()
    for entry, bootstrap in board.bootstrap().items():
        published = expected["bootstrap"]["submissions"][entry]
        measured = [*bootstrap.score_interval, bootstrap.p_first, bootstrap.p_beats_next]
        assert measured == pytest.approx(
            [*published["ci95"], published["p_first"], published.get("p_beats_next")],
            abs=expected["bootstrap"]["tolerance"],
        )


def test_what_is_odd_about_them_is_said(board):
    text = logs.notes(board)
    assert "lawa_ema would score 0.3434 instead of 0.3384" in text
    assert "caspr_adaptive did not run criteo1tb, criteo1tb_embed_init, wmt_glu_tanh" in text
    assert "lawa_ema has evals in 3 studies of librispeech_deepspeech" in text
    assert "schedule_free_adamw/study_2 has trials that are in no workload's folder" in text


def test_one_submission_against_the_embedded_times_gets_its_place(archive, expected):
    board = scoring.score(archive / "nadamp", against="published")
    scores = dict(board.scores)
    assert scores.pop("nadamp (published)") == scores["nadamp"]
    assert flat(scores) == same(expected["scores"])
    assert "V100" in logs.notes(board)


def test_the_references_commands_write_its_files(archive, expected, capsys):
    flags = ["--submission_directory", archive, "--compute_performance_profiles", "--rules=0.5"]
    command(capsys, "score", *flags, "--save_results_to_filename=results.pkl")
    out = Path("scoring_results")
    scores = {row["submission"]: float(row["score"]) for row in logs.read_csv(out / "scores.csv")}
    assert flat(scores) == same(expected["scores"])
    assert len(list(out.glob("*_summary.csv"))) == 11

    flags = ["--results_txt", out / "results.pkl", "--comparison=shampoo_submission"]
    printed = command(capsys, "score", *flags, "--base=baseline", "--rules=0.5").out
    assert "g = 0.7212958" in printed
