"""Gathers what the page, the figures and the tables draw on, under the entries' display names."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from algoperf.scoring import outcomes
from algoperf.scoring.board import Board
from algoperf.scoring.lead import lead_of
from algoperf.scoring.logs import TrialLog
from algoperf.scoring.notes import Notes
from algoperf.scoring.outcomes import TrialOutcome
from algoperf.scoring.report import metrics
from algoperf.scoring.report.options import ReportOptions
from algoperf.scoring.report.styles import Style, styles_of
from algoperf.scoring.sections import Section, sections_of
from algoperf.scoring.standings import Standings
from algoperf.scoring.times import CellKey

_MAX_ENTRIES_WITH_ALL_STUDIES = 4


@dataclass(frozen=True, kw_only=True)
class Content:
    """The results that one report shows, and how they look. Charts know an entry by its place."""

    standings: Standings  # Its entries have their display names.
    options: ReportOptions
    own_names: list[str]  # Each entry's name in the logs, in the order of the leaderboard.
    styles: list[Style]

    @classmethod
    def of(
        cls, standings: Standings, options: ReportOptions, earlier_colours: Mapping[str, str]
    ) -> "Content":
        own_names = [row.submission for row in standings.rows]
        options.check_names(own_names, sorted({name for _, name in standings.board.cells}))
        styles = styles_of(own_names, earlier_colours, options.colours)
        return cls(
            standings=_renamed(standings, options.names) if options.names else standings,
            options=options,
            own_names=own_names,
            styles=list(styles.values()),
        )

    @property
    def board(self) -> Board:
        return self.standings.board

    @cached_property
    def places(self) -> dict[str, int]:
        """Each entry's place on the leaderboard, from 0, by its display name."""
        return {row.submission: place for place, row in enumerate(self.standings.rows)}

    @cached_property
    def trials(self) -> dict[str, list[TrialOutcome]]:
        """The trials that have an eval file, by entry."""
        return outcomes.outcomes_of(self.board)

    @cached_property
    def groups(self) -> dict[str, dict[str, list[TrialOutcome]]]:
        """The same trials by workload and then by entry, with the scored workloads first."""
        groups: dict[str, dict[str, list[TrialOutcome]]] = {}
        for entry, trials in self.trials.items():
            for workload, group in outcomes.by_workload(trials).items():
                groups.setdefault(workload, {})[entry] = group
        scored = self.board.benchmark.scored
        return dict(sorted(groups.items(), key=lambda item: (item[0] not in scored, item[0])))

    @cached_property
    def trials_without_evals(self) -> dict[CellKey, list[TrialLog]]:
        """The trials that have no eval file, by entry and workload."""
        groups: dict[CellKey, list[TrialLog]] = {}
        for trial in (trial for trial in self.board.trials if trial.curve is None):
            groups.setdefault((trial.place.submission, trial.place.workload), []).append(trial)
        return groups

    def values(self, outcome: TrialOutcome) -> dict[str, metrics.Values]:
        """Returns a trial's values of each metric that it logged."""
        return self._logs[id(outcome)]

    @cached_property
    def _logs(self) -> dict[int, dict[str, metrics.Values]]:
        trials = (outcome for group in self.trials.values() for outcome in group)
        return {id(outcome): metrics.logged_by(outcome, self.options.metric) for outcome in trials}

    def metric_names(self) -> list[str]:
        """Returns the metrics that any trial logged, or refuses --metric if it is none of them."""
        return metrics.names_in(self._logs.values(), self.options.metric)

    @property
    def measure(self) -> str:
        """Returns what curves are drawn against unless the reader chooses: "time" or "steps"."""
        return self.board.options.measure

    @property
    def view(self) -> str:
        """Returns the choice of --curves, or the one that suits the number of entries."""
        has_few_entries = len(self.trials) <= _MAX_ENTRIES_WITH_ALL_STUDIES
        return self.options.curves or ("studies" if has_few_entries else "median")

    @cached_property
    def sections(self) -> dict[str, Section]:
        """The tables of the analysis. A lone entry has none that ranks."""
        sections, has_rivals = sections_of(self.standings), len(self.places) > 1
        return {name: s for name, s in sections.items() if has_rivals or "scores" not in name}

    @cached_property
    def caption(self) -> list[str]:
        """The sentences that go with every figure, since it is copied without the notes."""
        return [self.board.title, *self.standings.caveat_lines()]


def _renamed(standings: Standings, names: Mapping[str, str]) -> Standings:
    """Returns the same standings under other names, which the caveats then use as well."""

    rows = [replace(r, submission=names.get(r.submission, r.submission)) for r in standings.rows]
    board = _renamed_board(standings.board, names)
    lead = lead_of(board, {row.submission: row.bootstrap for row in rows if row.bootstrap})
    base = names.get(standings.base, standings.base)
    return replace(standings, board=board, rows=rows, base=base, lead=lead)


def _renamed_board(board: Board, names: Mapping[str, str]) -> Board:
    def shown(entry: str) -> str:
        return names.get(entry, entry)

    trials = {
        id(trial): replace(trial, place=replace(trial.place, submission=shown(name)))
        for trial in board.trials
        for name in [trial.place.submission]
    }
    cells = {
        (shown(entry), workload): replace(
            cell,
            studies={
                name: study._replace(best_trial=trials.get(id(study.best_trial)))
                for name, study in cell.studies.items()
            },
        )
        for (entry, workload), cell in board.cells.items()
    }
    return replace(
        board,
        trials=list(trials.values()),
        cells=cells,
        notes=Notes(replace(n, entries=frozenset(map(shown, n.entries))) for n in board.notes),
        relaxed=board.relaxed and _renamed_board(board.relaxed, names),
    )
