"""Defines `Analysis`, which explains a leaderboard and tests whether it holds."""

from dataclasses import dataclass
from functools import cached_property

from algoperf.scoring import endings, robustness
from algoperf.scoring.board import Board
from algoperf.scoring.times import CellKey
from algoperf.scoring.tuning.searches import Search


@dataclass(frozen=True, repr=False)
class Analysis:
    r"""Says why targets were missed, whether the tuning was fair, and whether the ranking holds.

    The public members are `misses`, `searches`, `by_target` and `by_tuning_budget`. Each is
    computed on first use, and the board's caveats apply to all of them.

    Args:
        board: A leaderboard from `score`.

    Example:
        The highest of three learning rates does best, and even that misses the target of 0.98.

        >>> import json, pathlib, tempfile
        >>> from algoperf import scoring
        >>> with tempfile.TemporaryDirectory() as results:
        ...     for n, (rate, accuracy) in enumerate([(1e-4, 0.6), (1e-3, 0.75), (1e-2, 0.9)], 1):
        ...         trial = pathlib.Path(results, f"adamw/study_0/digits_jax/trial_{n}")
        ...         trial.mkdir(parents=True)
        ...         log = f"global_step,score,validation/accuracy\n100,2,{accuracy}\n"
        ...         _ = (trial / "eval_measurements.csv").write_text(log)
        ...         _ = (trial / "hparams.json").write_text(json.dumps({"learning_rate": rate}))
        ...     analysis = scoring.Analysis(scoring.score(results))
        >>> analysis.misses["adamw", "digits"].best
        0.9
        >>> search = analysis.searches["adamw", "digits"]
        >>> search.edges[0].wider
        (0.0001, 0.1)
        >>> [round(budget.expected_best, 2) for budget in search.best_of_k]
        [0.75, 0.85, 0.9]
    """

    board: Board

    @cached_property
    def misses(self) -> dict[CellKey, endings.Miss]:
        """The reason for each miss, by entry and workload. It covers workloads not run, too."""
        board = self.board
        return endings.misses_of(
            board.entries, board.trials, board.cells, board.benchmark, board.options
        )

    @cached_property
    def searches(self) -> dict[CellKey, Search]:
        """The search of each entry on each scored workload that it ran, the best entry first.

        A search is absent if --stop_beaten_trials has ended any of its trials.
        """
        board = self.board
        keys = ((entry, workload) for entry in board.entries for workload in board.benchmark.scored)
        return {key: board.searches[key] for key in keys if key in board.searches}

    @cached_property
    def by_target(self) -> list[robustness.TargetRanking]:
        """The ranking at a range of targets. It is empty under `by="best"` or `against`."""
        return robustness.rankings_by_target(self.board)

    @cached_property
    def by_tuning_budget(self) -> list[robustness.BudgetRanking]:
        """The ranking with fewer trials in each study. It is empty with one trial in each.

        It is also empty if --stop_beaten_trials has ended any trial.
        """
        return robustness.rankings_by_tuning_budget(self.board)
