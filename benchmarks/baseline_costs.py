"""Prints algoperf/rules/baseline_costs.toml, from the published runs of the NAdamW baseline.

python -m benchmarks.baseline_costs > algoperf/rules/baseline_costs.toml
"""

import statistics

from algoperf.records.evals import Curve
from algoperf.scoring import Board
from algoperf.scoring.targets import WorkloadTargets
from benchmarks import published_logs

_HEADER = """\
# What the trials of the NAdamW baseline took, in JAX on 8 V100s and with external tuning. Made by
# benchmarks/baseline_costs.py from the logs in previous_leaderboards/algoperf_v0{5,6} of MLCommons'
# repository submissions_algorithms, at commit 12c8e4ea, under Apache-2.0.
#
# budget_share is the mean share of the budget until both targets were met, or 1 for a trial that
# never met them. eval_sec is the mean time of one eval of all three splits. Trials that ended at
# their first eval are left out, as all those of imagenet_vit under 0.6 did.
"""


def costs_as_toml() -> str:
    boards = [
        published_logs.board_of(*published_logs.BASELINE_05, rules="0.5"),
        published_logs.board_of(*published_logs.BASELINE_06, rules="0.6"),
    ]
    return "\n".join([_HEADER, *map(table_of, boards)])


def table_of(board: Board) -> str:
    """Returns the TOML table of one version of the rules, with a line for each workload."""
    lines = [f'["{board.benchmark.rules.version}"]']
    for name in board.benchmark.scored:
        curves = [
            trial.curve
            for trial in board.scored_trials
            if trial.place.workload == name and trial.curve and len(trial.curve.steps) > 1
        ]
        if curves:
            share = statistics.mean(_budget_share(c, board.benchmark.targets[name]) for c in curves)
            eval_sec = statistics.mean(c.accounts["eval"] / len(c.steps) for c in curves)
            figures = f"budget_share = {share:.3f}, eval_sec = {eval_sec:.1f}"
            lines.append(f"{name} = {{ trials = {len(curves)}, {figures} }}")
    return "".join(f"{line}\n" for line in lines)


def _budget_share(curve: Curve, targets: WorkloadTargets) -> float:
    """Returns the share of its budget after which `algoperf run` would have ended this trial.

    Some published trials were stopped at the step hint, but ours go on to the end of the budget.
    """
    assert targets.test
    assert targets.budget_sec
    validation_row, test_row = targets.first_hit(curve), targets.test.first_hit(curve.test)
    if validation_row is None or test_row is None:
        return 1.0
    return min(1.0, float(curve.seconds[max(validation_row, test_row)]) / targets.budget_sec)


if __name__ == "__main__":
    print(costs_as_toml(), end="")
