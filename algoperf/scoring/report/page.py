"""Renders report.html from the template page.html.

Names in the logs cannot inject code: Jinja escapes every value, and the page's content security
policy lets only page.js run.
"""

import base64
import hashlib
import json
import math
from importlib import resources
from typing import Any

import jinja2
import numpy as np

import algoperf
from algoperf.records.discovery import printable
from algoperf.scoring import outcomes
from algoperf.scoring.report import charts, views
from algoperf.scoring.standings import Standings, TextTable, format_time

_FILES = resources.files(__package__)


def render(standings: Standings) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_time": format_time,
        "percent": lambda share: f"{100 * share:.2f}%",
    }
    environment.globals |= {"charts": charts, "views": views, "outcomes": outcomes}
    environment.globals |= {"path_of": _path_of, "trials_table": _trials_table}
    board, trials = standings.board, outcomes.outcomes_of(standings.board)
    script = _FILES.joinpath("page.js").read_text(encoding="utf-8")
    return environment.get_template("page.html").render(
        standings=standings,
        board=board,
        trials=trials,
        curves={measure: views.curves(board, trials, measure) for measure in views.MEASURES},
        spent={entry: sec for entry, group in trials.items() if (sec := views.time_spent(group))},
        goodput={entry: sec for entry, group in trials.items() if (sec := views.goodput(group))},
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=algoperf.__version__,
    )


def _path_of(series: charts.Series, chart: charts.Chart) -> str:
    """Returns a line as SVG path data, in a 1000 x 1000 square that the page stretches to fit."""
    with np.errstate(over="ignore"):
        xs, ys = (
            1000 * chart.x.share(series.x),
            np.clip(1000 - 1000 * chart.y.share(series.y), -1e6, 1e6),
        )
    commands, drawing = [], False
    for x, y in zip(xs.tolist(), ys.tolist(), strict=True):
        has_value = not math.isnan(y)
        if has_value:  # Each unbroken run of values starts with a dot, so that a lone eval shows.
            commands.append(f"L{x:.0f} {y:.0f}" if drawing else f"M{x:.0f} {y:.0f}h0")
        drawing = has_value
    return "".join(commands)


def _trials_table(group: list[outcomes.TrialOutcome]) -> TextTable:
    """Returns the table of one workload's trials, with a column for each hyperparameter."""
    table, names = outcomes.trials_table(group), views.hyperparameter_names(group)
    points = (outcome.trial.facts.hyperparameters for outcome in group)
    rows = [
        [*row, *(_value(point[name]) if name in point else "" for name in names)]
        for row, point in zip(table.rows, points, strict=True)
    ]
    return TextTable([*table.columns, *map(printable, names)], rows)


def _value(value: Any) -> str:
    """Formats a hyperparameter's value for a table cell."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return printable(value if isinstance(value, str) else json.dumps(value))[:200]
