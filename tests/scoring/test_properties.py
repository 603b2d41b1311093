"""What must hold of any field of submissions, read from real files."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from algoperf import scoring
from tests.scoring.logs import MISS, field

WORKLOADS = ["imagenet_vit", "ogbg", "ogbg_model_size", "wmt", "wmt_glu_tanh"]
SECONDS = st.sampled_from([10.0, 20.0, 40.0, MISS]) | st.floats(5, 60)
ENTRY = st.fixed_dictionaries(dict.fromkeys(WORKLOADS, st.lists(SECONDS, min_size=2, max_size=4)))
FIELD = st.lists(ENTRY, min_size=1, max_size=4)
OPTIONS = st.fixed_dictionaries(
    {
        "rules": st.sampled_from(["0.5", "1.0"]),
        "procedure": st.sampled_from(["published", "written"]),
        "integral": st.sampled_from(["trapezoid", "exact"]),
    }
)
seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def board_of(entries, options, names="abcd"):
    with tempfile.TemporaryDirectory() as folder:
        return scoring.score(
            field(Path(folder), dict(zip(names, entries, strict=False))), **options
        )


@seeded
@given(FIELD, OPTIONS, st.sampled_from(WORKLOADS), st.floats(1, 60))
def test_a_faster_study_never_lowers_its_submissions_score(entries, options, workload, seconds):
    first, *others = entries[0][workload]
    faster = entries[0] | {workload: [min(first, seconds), *others]}
    before, after = (board_of([a, *entries[1:]], options).scores for a in (entries[0], faster))
    assert after["a"] >= before["a"]


@seeded
@given(FIELD, OPTIONS, st.sampled_from(WORKLOADS))
def test_removing_a_workload_never_raises_its_submissions_score(entries, options, workload):
    fewer = {name: studies for name, studies in entries[0].items() if name != workload}
    before, after = (board_of([a, *entries[1:]], options).scores for a in (entries[0], fewer))
    assert after["a"] <= before["a"]


@pytest.mark.slow
@seeded
@given(st.lists(ENTRY, min_size=1, max_size=4, unique_by=str), OPTIONS, st.permutations("abcd"))
def test_names_and_the_order_of_files_change_nothing(entries, options, names):
    reordered = [{w: studies[::-1] for w, studies in reversed(e.items())} for e in entries]
    before, after = board_of(entries, options), board_of(reordered, options, names)
    renamed = dict(zip("abcd", names, strict=True))
    assert {renamed[entry]: score for entry, score in before.scores.items()} == after.scores
    assert {renamed[entry]: times for entry, times in before.times.items()} == after.times
    # Entries with the very same studies can swap their draws, so these are compared as sets.
    noise = [
        sorted((b.score_interval, b.rank_interval, b.p_first) for b in board.bootstrap(99).values())
        for board in (before, after)
    ]
    assert noise[0] == noise[1]
