"""Says in a sentence whether the lead of a leaderboard's first entry is certain."""

from collections.abc import Mapping
from dataclasses import dataclass

from algoperf.scoring.board import Board
from algoperf.scoring.caveats import Caveat
from algoperf.scoring.formatting import listed
from algoperf.scoring.uncertainty import Bootstrap

_CLEAR_SHARE = 0.95
_MIN_STUDIES = 3  # Of two entries that are the same, one wins both of two studies too often.
# Resampling cannot see these, and any of them could have made the lead.
_BIASES = (
    *(Caveat.DAMAGED, Caveat.UNFINISHED, Caveat.POOLED, Caveat.SAME_SEED, Caveat.TRIVIAL_TARGET),
    *(Caveat.OUTLYING_STEPS, Caveat.STOPPED_AT_TARGET, Caveat.SEARCH_EDGE),
)


@dataclass(frozen=True)
class Lead:
    """The verdict on the first entry's lead."""

    text: str
    is_certain: bool = False  # As far as resampling the studies can show.


def lead_of(board: Board, bootstraps: Mapping[str, Bootstrap]) -> Lead | None:
    """Returns the verdict, or None if there is only one entry. `bootstraps` may be empty."""
    if len(board.entries) == 1:
        return None
    leader, second = board.entries[:2]
    if not board.scores[leader] and board.options.by != "best":
        return Lead("No entry leads, as all score 0. --by=best ranks them by their best values.")
    if board.ranks[second] == 1:
        tied = [entry for entry, rank in board.ranks.items() if rank == 1]
        return Lead(f"No entry leads: {listed(tied, ', ', 5)} have the same score.")
    subject = f"The lead of {leader} over {second}"
    studies = min(board.study_counts.get(entry, _MIN_STUDIES) for entry in (leader, second))
    if studies <= 1:
        return Lead(
            f"{subject} is not certain: one study cannot tell it from luck. Run at least "
            f"{_MIN_STUDIES} studies of each."
        )
    if not bootstraps:
        return Lead(f"{subject} was not tested, since --replicates is 0.")
    share = bootstraps[leader].p_alone_first
    # Rounding down keeps a share that falls short from reading as 95% or 100%.
    evidence = f"it is alone in first place in {int(round(100 * share, 6))}% of resamplings"
    if share < _CLEAR_SHARE:
        return Lead(f"{subject} is not certain: {evidence}.")
    if studies < _MIN_STUDIES:
        return Lead(f"{subject} is not certain: {evidence}, but two studies are too few to tell.")
    for caveat in _BIASES:
        # More tuning could only widen the lead of an under-tuned leader.
        concerned = {second} if caveat is Caveat.SEARCH_EDGE else {leader, second}
        if names := [e for e in board.marked_entries.get(caveat, ()) if e in concerned]:
            return Lead(
                f"{subject} is not certain: {evidence}, but for {' and '.join(names)}, "
                f"{caveat.meaning}."
            )
    return Lead(f"{subject} is certain, as far as these studies can show: {evidence}.", True)
