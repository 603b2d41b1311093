"""The screening suite and the baseline's costs are what the published logs give."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from algoperf import rules, scoring
from benchmarks import baseline_costs, screening
from benchmarks.screening_study import Candidate, ScreeningStudy

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def study(archive):
    return ScreeningStudy(scoring.score(archive, rules="0.5"))


def test_the_built_in_set_is_the_one_that_the_study_chooses(study):
    costs = study.cost_shares(screening.seconds_by_workload(study.board))
    is_allowed = costs <= screening.COST_LIMIT
    assert study.best(is_allowed) == (tuple(sorted(rules.load().screening_set)), 1, 5)
    page = (Path(__file__).parents[2] / "docs/screening.md").read_text()
    assert f"| **5%** | **{study.held_out(is_allowed)[0]}** |" in page


def test_a_candidates_tau_is_that_of_scoring_its_folders(study, archive, tmp_path):
    workloads, full, agreements = ("fastmri", "ogbg"), study.board.scores, []
    for number in range(5):
        (root := tmp_path / str(number)).mkdir()
        for entry in full:
            (root / entry).mkdir()
            (root / entry / "study_0").symlink_to(archive / entry / f"study_{number}")
        scores = scoring.score(root, rules="0.5", workloads=workloads, held_out=False).scores
        agreements += [
            np.sign(scores[a] - scores[b]) * np.sign(full[a] - full[b])
            for a, b in itertools.combinations(full, 2)
        ]
    assert study.tau_of(Candidate(workloads, 1, 5)).value == pytest.approx(np.mean(agreements))


def test_the_stored_costs_under_05_are_those_of_the_logs(archive):
    table = baseline_costs.table_of(scoring.score(archive / "baseline", rules="0.5"))
    assert table in Path(rules.__file__).with_name("baseline_costs.toml").read_text()
