"""Stopping beaten trials changes no score by time, and scoring says where it could."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

from algoperf import rules, scoring
from algoperf.errors import UsageError
from algoperf.scoring import logs as trial_logs
from benchmarks import beaten_replay
from tests.scoring import logs
from tests.support import command

OGBG = rules.load().workloads["ogbg"]
TARGET, BUDGET = OGBG["validation_target_value"], OGBG["max_allowed_runtime_sec"]


def write_studies(root, **stop):
    """Writes whole studies. Trial 1 hits at 30 s and step 200, and the others stop as beaten."""
    summary = {"status": "beaten", "submission_sec": 31.0, "global_step": 150} | stop
    for study in range(rules.load().studies):
        folder = root / "mine" / f"study_{study}" / "ogbg_jax"
        rows = [(1, 0.1), (15, 0.2), (30, TARGET)]
        logs.trial(folder / "trial_1", rows, hparams={"learning_rate": 1})
        for number in range(2, 6):
            files = {"summary": summary, "hparams": {"learning_rate": number}}
            logs.trial(folder / f"trial_{number}", [(1, 0.1), (20, 0.27)], **files)
    return root


def caveats(source, **options):
    return scoring.score(source, workloads="ogbg", **options).caveats["mine"]


@pytest.mark.parametrize("procedure", ["published", "written"])
def test_beaten_trials_are_whole_also_in_saved_results_and_at_easier_targets(tmp_path, procedure):
    options = {"workloads": "ogbg", "strict": True, "procedure": procedure}
    board = scoring.score(write_studies(tmp_path / "logs"), target_relaxations="all=0.1", **options)
    assert (board.times, board.relaxed.times) == ({"mine": {"ogbg": 30}}, {"mine": {"ogbg": 20}})
    trial_logs.save(board.trials, tmp_path / "saved.jsonl")
    assert scoring.score(tmp_path / "saved.jsonl", **options).times == board.times


@pytest.mark.parametrize(
    ("stop", "options", "is_doubted"),
    [
        ({"submission_sec": 29.0}, {}, True),
        ({"submission_sec": 29.0}, {"procedure": "written"}, True),
        ({}, {"by": "steps"}, True),
        ({"global_step": 200}, {"by": "steps"}, False),
        ({}, {"by": "best"}, True),
    ],
)
def test_a_beaten_trial_is_checked_under_the_options_that_are_scored(
    tmp_path, stop, options, is_doubted
):
    assert ("unfinished" in caveats(write_studies(tmp_path, **stop), **options)) is is_doubted


@pytest.mark.parametrize(
    ("rows", "doubting_procedures"),
    [
        ([(1, 0.1), (30, 0.2)], {"published", "written"}),
        ([(1, 0.1), (10, 0.1), (20, 0.1), (30, TARGET)], {"published"}),
        ([(1, 0.1), (40, TARGET)], {"written"}),
    ],
)
def test_strict_refuses_beaten_trials_whose_winner_was_replaced(
    tmp_path, rows, doubting_procedures
):
    logs.trial(write_studies(tmp_path) / "mine/study_1/ogbg_jax/trial_1", rows)
    for procedure in doubting_procedures:
        with pytest.raises(UsageError, match=r"(?s)no trial that is scored here.*study_1/ogbg_jax"):
            caveats(tmp_path, procedure=procedure, strict=True)
    for procedure in {"published", "written"} - doubting_procedures:
        assert "unfinished" not in caveats(tmp_path, procedure=procedure, strict=True)


def test_analyses_that_need_whole_curves_leave_beaten_trials_out_and_say_so(tmp_path, capsys):
    write_studies(tmp_path / "logs")
    points = [({"learning_rate": rate}, 0.01 * rate) for rate in (1, 2, 3)]
    logs.search(tmp_path / "logs/other/study_0", points)
    board = scoring.score(tmp_path / "logs", workloads="ogbg")
    analysis = scoring.Analysis(board)
    assert list(analysis.searches) == [("other", "ogbg")]
    assert analysis.by_tuning_budget == []
    assert min(ranking.relaxation for ranking in analysis.by_target) == 0
    assert "left out of the tuning analysis" in logs.notes(board)
    printed = command(capsys, "score", tmp_path / "logs", "--workloads=ogbg")
    assert "beaten trials, on ogbg" in printed.out + printed.err
    page = scoring.write_report(board, tmp_path / "report", figures=False)
    assert "beaten trials, on ogbg" in page.read_text()


def random_board(template, generator):
    """Returns studies with many ties, uneven evals, NaNs, and hits past the budget."""
    trials = []
    for trial in template.trials:
        count = generator.randint(1, 8)
        seconds = np.cumsum(generator.choices([1, 1, 2, 5], k=count)) * (BUDGET // 10)
        values = generator.choices([0.1, math.nan, TARGET, 0.9], [8, 1, 1, 1], k=count)
        series = {"seconds": seconds.astype(float), "steps": np.arange(count) + 1.0}
        series |= {"validation": np.array(values), "test": np.array(values)}
        trials.append(replace(trial, curve=replace(trial.curve, **series)))
    return replace(template, trials=trials)


@pytest.fixture
def template(tmp_path):
    for study in range(3):
        logs.search(tmp_path / "mine" / f"study_{study}", [({}, 0.1)] * 5)
    return scoring.score(tmp_path, workloads="ogbg")


@pytest.mark.parametrize("schedule", beaten_replay.SCHEDULES)
def test_random_studies_keep_their_times(template, schedule):
    generator, beaten_count = random.Random(0), 0
    for round_number in range(100):
        board = random_board(template, generator)
        trials = beaten_replay.replay(board, schedule, validation_only=bool(round_number % 2))
        assert list(beaten_replay.changes(board, trials)) == []
        beaten_count += sum(trial.was_beaten for trial in trials)
    assert beaten_count > 200


def test_stopping_by_time_alone_would_change_the_published_procedures_times(template, monkeypatch):
    def fastest_sec(evals, own_hit, hits):
        return min((hit.seconds for hit in hits), default=math.inf)

    monkeypatch.setattr(beaten_replay, "beaten_after_sec", fastest_sec)
    generator, faults = random.Random(0), set()
    for board in (random_board(template, generator) for _ in range(20)):
        faults.update(beaten_replay.changes(board, beaten_replay.replay(board, "side by side")))
    assert faults == {
        "The published procedure gives other times.",
        "The published procedure does not accept all beaten trials.",
    }


@pytest.mark.full
def test_the_published_logs_keep_their_times_and_cost_less(archive):
    board = scoring.score(archive, rules="0.5")

    def hours(trials):
        base = board.benchmark.base
        return beaten_replay.submission_hours([t for t in trials if t.place.workload in base])

    for schedule, least_saving in zip(beaten_replay.SCHEDULES, (0.075, 0.085, 0.13), strict=True):
        trials = beaten_replay.replay(board, schedule)
        assert list(beaten_replay.changes(board, trials)) == []
        assert 1 - hours(trials) / hours(board.trials) > least_saving
