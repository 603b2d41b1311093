"""Works out what the page says of one entry on one workload: its result, and its trials."""

import math
from typing import Any, TypeAlias

from algoperf.records.discovery import printable
from algoperf.scoring import outcomes
from algoperf.scoring.endings import ending_of
from algoperf.scoring.formatting import counted, format_time, format_value
from algoperf.scoring.report import curves
from algoperf.scoring.report.charts import Role
from algoperf.scoring.report.content import Content
from algoperf.scoring.tuning.ranges import label_of

_TableCell: TypeAlias = tuple[str, float | None]  # Its text, and its unrounded number.
_SETS_THE_SCORE = "sets the score"
_MAX_HYPERPARAMETERS = 64
_MAX_CHARACTERS = 200


def story(content: Content, entry: str, workload: str) -> list[str]:
    """Returns sentences on an entry's time on a workload, or on why it has none."""
    board = content.board
    target, cell = board.benchmark.targets[workload].validation, board.cells.get((entry, workload))
    goal = f"the target of {workload}, a validation {target.metric} of {target.value:.10g}"
    if math.isnan(target.value):
        goal = f"a target, since {workload} has none"
    if cell is None or cell.time == math.inf:
        miss = content.standings.analysis.misses.get((entry, workload))
        sentences = [f"{entry} has no time to {goal}. {miss.text if miss else ''}".strip()]
    else:
        unit = "steps" if content.measure == "steps" else "seconds"
        studies = counted(len(cell.studies), "study", "studies")
        source = "as published" if cell.is_published else f"the median of {studies}"
        sentences = [f"{entry} reached {goal}, in {format_time(cell.time)} {unit}: {source}."]
    if workload in board.eliminated[entry]:
        partner = ", or because its base workload or held-out variant counts as one"
        sentences.append(
            "The score counts this as a miss, because it is over four times the best"
            f"{partner if board.benchmark.held_out else ''}."
        )
    if workload not in board.benchmark.scored:
        sentences.append("This workload is not scored.")
    return sentences


def table(content: Content, entry: str, workload: str) -> dict[str, Any]:
    """Returns the `columns` and `rows` of the table of trials, with all their hyperparameters."""
    board, group = content.board, content.groups.get(workload, {}).get(entry, [])
    roles = curves.roles_of(content, entry, workload) if group else []
    scoring_studies = _studies_that_set_the_score(content, entry, workload, roles) if group else []
    results = []
    for outcome, role in zip(group, roles, strict=True):
        part = (
            _SETS_THE_SCORE if outcome.trial.place.study in scoring_studies else "best of its study"
        )
        results.append((outcome.trial, "" if role is Role.OTHER else part, _results(outcome)))
    for trial in content.trials_without_evals.get((entry, workload), []):
        ending = ending_of(trial, board.benchmark, board.options)
        results.append((trial, "", [(f"{ending.text}, with no evals", None), *[("", None)] * 4]))
    points = [trial.facts.hyperparameters for trial, _, _ in results]
    names = list(dict.fromkeys(name for point in points for name in point))[:_MAX_HYPERPARAMETERS]
    rows = [
        {
            "label": curves.label_of(trial),
            "sets_score": part == _SETS_THE_SCORE,
            "cells": [
                *((f"{trial.place.study}, trial {trial.place.number}", None), (part, None), *cells),
                *(
                    (label_of(point[n])[:_MAX_CHARACTERS] if n in point else "", None)
                    for n in names
                ),
            ],
        }
        for (trial, part, cells), point in zip(results, points, strict=True)
    ]
    columns = [
        *("Trial", "Role", "Ending", f"Best {board.benchmark.targets[workload].metric}"),
        *("Time to target (s)", "Steps to target", "Step time (s)", *map(printable, names)),
    ]
    return {"columns": columns, "rows": rows}


def _results(outcome: outcomes.TrialOutcome) -> list[_TableCell]:
    """Returns the cells that say how a trial ended and what it achieved."""
    progress, step_sec = outcome.validation, outcomes.step_time_sec([outcome])
    return [
        (outcome.ending.text, None),
        _number(outcome.ending.best, format_value(outcome.ending.best)),
        _number(progress.seconds_to_target, format_time(progress.seconds_to_target)),
        _number(progress.steps_to_target, format_time(progress.steps_to_target)),
        _number(step_sec, f"{step_sec:.3g}"),
    ]


def _studies_that_set_the_score(
    content: Content, entry: str, workload: str, roles: list[Role]
) -> list[str]:
    """Returns the median study, or the middle two of an even number, or none for a miss."""
    board, key = content.board, (entry, workload)
    if workload not in board.benchmark.scored:
        return []
    costs = {name: study.time for name, study in board.cells[key].studies.items()}
    if board.options.by == "best":
        costs = dict(zip(board.best_cells[key].studies, board.best_cells[key].costs, strict=True))
    middle_costs = sorted(costs.values())[(len(costs) - 1) // 2 : len(costs) // 2 + 1]
    if math.inf in middle_costs:
        return []
    # Of studies that tie, the one whose curve is drawn as the median comes first.
    drawn = content.groups[workload][entry][roles.index(Role.MEDIAN)].trial.place.study
    candidates, studies = sorted(costs, key=lambda name: name != drawn), list[str]()
    for cost in middle_costs:
        studies.append(next(s for s in candidates if costs[s] == cost and s not in studies))
    return studies


def _number(value: float, text: str) -> _TableCell:
    return ("" if text == "nan" else text), (value if math.isfinite(value) else None)
