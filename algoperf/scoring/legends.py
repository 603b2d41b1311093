"""Explains the columns of the leaderboard, in words that every output shares."""

from algoperf.scoring.board import Board
from algoperf.scoring.formatting import listed

BEST_TITLE = (
    "Best validation value within the budget (median over studies, ± their standard deviation)"
)


def saved_column(board: Board) -> str:
    return f"{board.options.measure.capitalize()} saved"


def column_meanings(board: Board, base: str, replicates: int, seed: int) -> dict[str, str]:
    """Returns the explanation of each column that a leaderboard can have, to follow its name."""
    measure = board.options.measure
    if measure == "steps":
        misses = "Only workloads on which both reached the target count."
    else:
        misses = "A miss counts as the whole time budget."
    saving = (
        f"the share of {measure} to target that the entry saves compared with {base}, from the "
        f"geometric mean of their ratios on each workload. {misses}"
    )
    return {
        "Score": _score_meaning(board),
        "95% interval": (
            f"the range of the score when the studies are resampled {replicates:,} times, with "
            f"seed {seed}. It is rough with few studies."
        ),
        "Ranks": "the 95% interval of the rank, from the same resamplings.",
        "P(first)": (
            "the share of resamplings in which the entry is first, alone or tied. It shows how "
            "much the studies disagree, and is not the probability that the algorithm is the best."
        ),
        "P(> next)": "the share of resamplings in which the entry beats the one below it.",
        "Drop one": "the entry's best and worst rank when any one workload is left out.",
        saved_column(board): " ".join([saving, *base_warnings(board, base)]),
        "Diverged": "how many of the entry's trials had a loss or an eval become NaN or infinite.",
    }


def _score_meaning(board: Board) -> str:
    if board.options.by == "best":
        return (
            "the mean over base workloads of 1 / (1 + d), where d is the entry's distance from the "
            "best entry's value, as a fraction of that value. It is 1 for an entry that is the "
            "best on every workload."
        )
    return (
        "from 0 to 1, relative to the other entries. On each workload the fastest entry gets 1, "
        "falling evenly to 0 for one that takes four times as long or misses. The score is the "
        "mean of those, which is the mean height of the entry's performance profile."
    )


def base_warnings(board: Board, base: str) -> list[str]:
    """Returns the sentence that goes with a speed-up if `base` may be under-tuned, or none."""
    edges = [
        f"{edge.name} on {workload}"
        for workload in board.benchmark.base
        if (base, workload) in board.searches
        for edge in board.searches[base, workload].edges
    ]
    if not edges:
        return []
    return [
        f"{base} may be under-tuned, which would make a saving against it too good: its best "
        f"points lie at an edge of its search ({listed(edges, ', ', 4)})."
    ]


def relaxed_targets(board: Board, relaxed: Board) -> str:
    """Returns a sentence that gives each scored target which --target_relaxations has moved."""
    changes = [
        f"{name} from {before:.12g} to {after:.12g}"
        for name in board.benchmark.scored
        if (before := board.benchmark.targets[name].validation.value)
        != (after := relaxed.benchmark.targets[name].validation.value)
    ]
    if not changes:
        return "--target_relaxations changes the target of no workload that is scored."
    return f"The targets are eased: {', '.join(changes)}."
