"""The marks that go with a number into every table, figure and export."""

import json
from pathlib import Path

import pytest

from algoperf import scoring
from tests.scoring.logs import BASE, MISS, field, notes, read_csv, timed, trial
from tests.support import command, write

OUT = Path("scoring_results")


@pytest.fixture
def half_fake(tmp_path):
    summary = {"unofficial": ["the data is fake"], "seconds": {"update": 1}}
    for number in (1, 2):
        timed(tmp_path / "fake/study_0", "ogbg", 5, number, summary=summary, hparams={"x": number})
        timed(tmp_path / "real/study_0", "ogbg", 9, number)
    return tmp_path


def test_an_unofficial_run_is_marked_in_every_file(half_fake, capsys):
    printed = command(capsys, "report", half_fake, "--nofigures")
    sentence = (
        "Unofficial (fake): the results depart from the benchmark's rules (the data is fake)."
    )
    assert "on 9 workloads, unofficial\n" in printed.out
    assert sentence in printed.out
    tables = [*OUT.glob("*.md"), *OUT.glob("*.tex")]
    assert [sentence in path.read_text() for path in tables] == [True] * 12
    assert sentence.replace("'", "&#39;") in (OUT / "report.html").read_text()
    cells = {path.name: {row["caveats"] for row in read_csv(path)} for path in OUT.glob("*.csv")}
    assert cells.pop("fake_summary.csv") == {"unofficial, incomplete"}
    assert cells.pop("real_summary.csv") == {"incomplete"}
    assert list(cells.values()) == [{"unofficial, incomplete", "incomplete"}] * 6

    scored = json.loads(command(capsys, "score", half_fake, "--nofigures", "--json").out)
    assert scored["caveats"][0] == sentence
    assert scored["leaderboard"][0]["caveats"] == "unofficial, incomplete"


@pytest.mark.slow
def test_an_unofficial_run_is_marked_in_every_figure(half_fake):
    drawn = dict(scoring.make_figures(scoring.score(half_fake)))
    assert len(drawn) == 11
    assert all("Unofficial (fake)" in figure.get_suptitle() for figure in drawn.values())


def test_a_whole_set_of_official_trials_has_no_caveat_until_its_scoring_departs(tmp_path):
    root = field(tmp_path / "logs", {"a": dict.fromkeys(BASE, 5)})
    options = {"rules": "0.6", "self_tuning_ruleset": True}
    board = scoring.score(root, **options)
    assert (board.caveats, "unofficial" in board.title) == ({"a": []}, False)
    assert scoring.score(root, by="steps", **options).caveats == {"a": ["unofficial"]}
    for target, caveats in ((0.28098, []), (0.2, ["other workloads"])):
        ogbg = {"target_metric_name": "mean_average_precision", "validation_target_value": target}
        content = json.dumps({"base_workloads": BASE, "workloads": {"ogbg": ogbg}})
        path = write(Path("targets.json"), content)
        assert scoring.score(root, workload_targets=path, **options).caveats == {"a": caveats}


def test_a_target_that_the_untrained_model_meets_marks_every_entry(tmp_path):
    timed(tmp_path / "b/study_0", "ogbg", 9)
    assert "trivial target" not in scoring.score(tmp_path).caveats["b"]
    trial(tmp_path / "a/study_0/ogbg_jax/trial_1", [(1, 0.3)])
    board = scoring.score(tmp_path)
    assert "a met the target of ogbg, 0.28098, at step 1" in notes(board)
    assert [caveats[0] for caveats in board.caveats.values()] == ["trivial target"] * 2


def test_the_tables_of_times_mark_eliminated_times_and_held_out_workloads(tmp_path, capsys):
    times = {"a": (10, 10), "slow": (50, 10), "slow_variant": (20, 50), "narrow": (5, MISS)}
    workloads = ("ogbg", "ogbg_model_size")
    field(tmp_path, {name: dict(zip(workloads, pair, strict=True)) for name, pair in times.items()})
    printed = command(capsys, "report", tmp_path, "--rules=0.5", "--workloads=ogbg", "--nofigures")
    markdown = (OUT / "time_to_targets.md").read_text()
    for row in (
        "| Submission | ogbg | ogbg_model_size† |",
        "| a | 10 3/3 | 10 3/3 |",
        "| slow | (50) 3/3 | 10 3/3 |",
        "| slow_variant | (20) 3/3 | (50) 3/3 |",
        "| narrow | (5) 3/3 | miss 0/3 |",
    ):
        assert row in markdown
    latex = (OUT / "time_to_targets.tex").read_text()
    assert r"ogbg\_model\_size\dag{}" in latex
    for text in (markdown, latex, printed.out):
        assert "(50) 3/3" in text
        assert "in brackets counts as a miss" in text
        assert "marks a held-out variant" in text
    eliminated = {
        row["submission"]: row["eliminated_on"] for row in read_csv(OUT / "leaderboard.csv")
    }
    assert (eliminated["a"], eliminated["slow_variant"]) == ("", "ogbg, ogbg_model_size")
