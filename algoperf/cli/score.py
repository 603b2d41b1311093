"""`algoperf score` ranks the submissions in a folder, prints tables and writes CSV files."""

import dataclasses
import sys
from dataclasses import dataclass
from pathlib import Path

from algoperf import scoring
from algoperf.cli import console
from algoperf.errors import DONE, UsageError, require_file, require_writable
from algoperf.fields import flag
from algoperf.scoring import exports, legends, logs, outcomes, outputs, sections, unfinished
from algoperf.scoring.formatting import TextTable, format_time, format_value
from algoperf.scoring.options import ScoringOptions
from algoperf.scoring.standings import Standings, standings_of
from algoperf.scoring.uncertainty import DEFAULT_REPLICATES
from algoperf.storage.files import to_json

_DETAILS_SHOWN = 6


@dataclass(frozen=True, kw_only=True)
class Settings(ScoringOptions):
    """The flags of `algoperf score` and `algoperf report`."""

    submission_directory: Path | str | None = flag(
        None,
        "DIR: the folder of results to score. It may hold one trial or many submissions, and may "
        "be a gs:// or s3:// URL.",
        positional="DIR",
        url=True,
    )
    output_dir: Path = flag(Path("scoring_results"), "The folder to write the result files to.")
    replicates: int = flag(
        DEFAULT_REPLICATES,
        "How many times the bootstrap resamples the studies to get error bars. 0 turns it off.",
        minimum=0,
    )
    seed: int = flag(0, "The random seed of the bootstrap that gives the error bars.")
    base: str | None = flag(
        None,
        "The submission that speed-ups are measured against. If unset, one named "
        "prize_qualification_baseline, baseline or nadamw, or else the leader.",
    )
    comparison: str | None = flag(
        None, "A submission whose speed-up over --base is printed for each workload."
    )
    trials: bool | None = flag(
        None, "Print a row for each trial. If unset, do so only when there is one submission."
    )
    analysis: bool = flag(
        False,
        "Also print and save why each target was missed, which hyperparameters mattered, and the "
        "ranking with fewer trials and at other targets.",
    )
    figures: bool = flag(True, "Draw the PDF and PNG figures.")
    json: bool = flag(False, "Print JSON in place of tables.")
    compute_performance_profiles: bool = flag(
        True,
        "Write the scores, times and performance profiles to files. If false, write only the "
        "summaries of the trials and the notes.",
    )
    save_results_to_filename: Path | None = flag(
        None,
        "Save the parsed logs to a JSON Lines file of this name in --output_dir, so that they can "
        "be scored later without the folder.",
    )
    load_results_from_filename: Path | None = flag(
        None,
        "The name of a file in --output_dir that --save_results_to_filename wrote. It is scored "
        "in place of DIR.",
    )
    results_txt: Path | None = flag(
        None,
        "The path of a file that --save_results_to_filename wrote. It is scored in place of DIR.",
    )
    save_results: bool = flag(
        False,
        "Has no effect, since speedups.csv is written with the scores. It is accepted so that "
        "commands for MLCommons' scripts keep working.",
    )

    @property
    def source(self) -> Path | str:
        """Returns what to score: a file of saved results if one is named, or else DIR."""
        name = self.load_results_from_filename
        if saved := self.results_txt or (name and self.output_dir / name):
            require_file(saved, "The file of saved results")
            return saved
        if self.submission_directory is None:
            raise UsageError("Name the folder of results, as in `algoperf score experiments`.")
        return self.submission_directory


def main(settings: Settings) -> int:
    standings = score_and_save(settings)
    show(standings, settings, f"Results are in {settings.output_dir}")
    return DONE


def score_and_save(settings: Settings) -> Standings:
    """Scores the results, and writes the result files to --output_dir."""
    standings = standings_for(settings)
    save(standings, settings)
    return standings


def standings_for(settings: Settings) -> Standings:
    """Scores the results, and writes nothing."""
    require_writable(settings.output_dir, "--output_dir")
    options = {
        field.name: getattr(settings, field.name) for field in dataclasses.fields(ScoringOptions)
    }
    board = scoring.score(settings.source, **options)
    if settings.comparison:
        board.entry(settings.comparison)  # Refuses an unknown name before anything is written.
    return standings_of(board, settings.base, settings.replicates, settings.seed)


def save(standings: Standings, settings: Settings) -> None:
    """Writes the result files to --output_dir."""
    folder = settings.output_dir
    folder.mkdir(parents=True, exist_ok=True)
    if settings.save_results_to_filename:
        logs.save(standings.board.trials, folder / settings.save_results_to_filename)
    outputs.write_all(
        standings,
        folder,
        with_scores=settings.compute_performance_profiles,
        with_figure=settings.figures,
        with_analysis=settings.analysis,
    )


def show(standings: Standings, settings: Settings, closing_line: str) -> None:
    """Prints the notes to standard error, and then the tables or JSON to standard output.

    The notes come first, so that the leaderboard is what stays on the screen.
    """
    where_the_rest_is = f", listed in {settings.output_dir / outputs.NOTES_FILE}"
    print(standings.notes.as_text(_DETAILS_SHOWN, where_the_rest_is), file=sys.stderr, flush=True)
    if settings.json:
        records = exports.analysis_records(standings.analysis) if settings.analysis else None
        print(to_json(standings.as_json() | {"analysis": records}))
        return
    trials = outcomes.outcomes_of(standings.board)
    prints_trials = len(trials) == 1 if settings.trials is None else settings.trials
    if prints_trials:
        for entry, entry_trials in trials.items():
            for workload, group in outcomes.by_workload(entry_trials).items():
                table, target = outcomes.trials_table(group), group[0].targets.validation
                title = (
                    f"Trials of {entry} on {workload}, with their seconds and steps to a "
                    f"validation {target.metric} of {format_value(target.value)}"
                )
                console.print_table(title, table.columns, table.rows, ["Study", "Ending"])
    if settings.analysis:
        for title, table, lines in sections.sections_of(standings).values():
            _print_section(title, table, lines)
    if standings.relaxed:
        _print_relaxed(standings, standings.relaxed)
    if settings.by == "best":
        _print_section(legends.BEST_TITLE, standings.best_values(), [])
    else:
        _print_section(standings.times_title, standings.times(), standings.times_legend())
    _print_leaderboard(standings, standings.board.title, standings.legend())
    if ranges := standings.board.score_ranges:
        console.print_table(
            "The range that each score can still take, once the suite has finished",
            ["Submission", "Final score"],
            ([entry, unfinished.describe(entry, ranges)] for entry in ranges),
        )
    if settings.comparison:
        _print_speedup(standings, settings.comparison)
    print(closing_line)


def _print_section(title: str, table: TextTable, lines: list[str]) -> None:
    """Prints a table and the lines under it. Columns of prose wrap, and others split the table."""
    if prose := [name for name in table.columns if name in sections.PROSE_COLUMNS]:
        console.print_table(title, table.columns, table.rows, prose)
    else:
        keys = 2 if table.columns[1] == "Workload" else 1
        console.print_wide_table(title, table.columns, table.rows, keys)
    if lines:
        console.print_text(*lines, "")


def _print_leaderboard(standings: Standings, title: str, lines: list[str]) -> None:
    table = standings.leaderboard()
    console.print_wide_table(title, table.columns, table.rows, keys=2)
    console.print_text(*lines, *standings.caveat_lines(), "")
    if standings.lead:
        console.print_text(standings.lead.text, "")


def _print_relaxed(standings: Standings, relaxed: Standings) -> None:
    """Prints the times and the leaderboard under the eased targets, and what those targets are."""
    lines = [legends.relaxed_targets(standings.board, relaxed.board)]
    _print_section(f"Eased targets: {relaxed.times_title}", relaxed.times(), relaxed.times_legend())
    _print_leaderboard(relaxed, f"Eased targets: {relaxed.board.title}", lines)


def _print_speedup(standings: Standings, entry: str) -> None:
    """Prints one entry's time beside the base entry's on each workload, and the mean ratio."""
    speedup = standings.board.speedups(standings.base)[entry]
    console.print_table(
        f"{entry} against {standings.base}",
        ["Workload", entry, standings.base, "Ratio"],
        (
            [workload, format_time(time), format_time(base_time), f"{time / base_time:.4f}"]
            for workload, (time, base_time) in speedup.times.items()
        ),
    )
    if g := speedup.time_ratio:
        console.print_text(
            f"The geometric mean of the ratios is g = {g:.7f}. MLCommons' announcements quote the "
            f"saving, 1 - g = {1 - g:.1%}. The written rules define the speed-up as 1 / g = "
            f"{1 / g:.4f}.",
            *legends.base_warnings(standings.board, standings.base),
            "",
        )
