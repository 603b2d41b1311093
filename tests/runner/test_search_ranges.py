"""A trial records the ranges of its search, so that scoring need not infer them."""

import json

from algoperf import algorithms, scoring


def test_scoring_finds_the_ranges_that_a_search_was_drawn_from(run, tmp_path):
    run(submission_path="adamw", num_tuning_trials=2, max_global_steps=1, experiment_dir=tmp_path)
    space = json.loads(algorithms.BUILT_IN["adamw"].search_space_path.read_text())
    (search,) = scoring.Analysis(scoring.score(tmp_path)).searches.values()
    rates = search.ranges["learning_rate"]
    assert {"min": rates.low, "max": rates.high, "scaling": rates.scale} == space["learning_rate"]
    assert not rates.is_inferred
