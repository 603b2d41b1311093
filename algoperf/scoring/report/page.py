"""Renders report.html from the template page.html.

Names in the logs cannot inject code. Jinja escapes every value, the scripts add names only as text,
and the page's content security policy lets only those scripts run and lets them fetch nothing.
"""

import base64
import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from importlib import resources
from typing import Any
from urllib.parse import urlencode

import jinja2

import algoperf
from algoperf.records.training_curves import norm_by_group
from algoperf.scoring import outcomes
from algoperf.scoring.formatting import counted
from algoperf.scoring.report import (
    curves,
    page_data,
    ranking_views,
    tables,
    trial_views,
    tuning_views,
    views,
)
from algoperf.scoring.report.charts import VIEWS, Chart, describe_view
from algoperf.scoring.report.content import Content

_FILES = resources.files(__package__)
_MAX_METRICS = 64
# The scripts share one scope, and main.js starts them.
_SCRIPTS = (
    *("data", "state", "scene", "traces", "readout", "export", "chart", "tables", "sections"),
    "main",
)


def render(content: Content, all_tables: Mapping[str, tables.Table]) -> str:
    all_metrics = sorted(content.metric_names(), key=lambda name: bool(norm_by_group(name)))
    metric_names = list(dict.fromkeys([*all_metrics[:_MAX_METRICS], content.options.metric]))
    layer_norms = {name: norm for name in metric_names if (norm := norm_by_group(name))}
    max_points = page_data.points_per_curve(content, metric_names)
    charts = {"performance_profile": views.profile(content), **ranking_views.charts(content)}
    best_of_k = {result: tuning_views.best_of_k(content, result) for result in ("best", "hit")}
    charts |= best_of_k["best"] | best_of_k["hit"]
    for workload in content.groups:
        for metric in metric_names:
            by_measure = curves.charts_of(content, workload, metric, max_points=max_points)
            charts |= {f"curves/{workload}/{metric}/{x}": chart for x, chart in by_measure.items()}
    workloads = list(dict.fromkeys([*content.standings.workloads_run(), *content.groups]))
    cells = [
        _cell(content, entry, workload, metric_names, charts)
        for workload in workloads
        for entry in content.places
    ]
    entries = [
        {"id": own_name, "name": row.submission, "caveats": ", ".join(row.caveats), **asdict(style)}
        for own_name, row, style in zip(
            content.own_names, content.standings.rows, content.styles, strict=True
        )
    ]
    description = {
        "entries": entries,
        "workloads": list(content.groups),
        "caption": content.caption,
        "views": {v: {"roles": VIEWS[v][0], "remark": describe_view(v)} for v in VIEWS},
        "charts": charts,
        "cells": cells,
        "layer_norms": list(layer_norms.items()),
        "files": tables.as_files(all_tables),
    }
    script = "\n".join(_FILES.joinpath(f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    plotly_hash, plotly = _plotly()
    return _template().render(
        content=content,
        standings=content.standings,
        board=content.board,
        spent={e: sec for e, group in content.trials.items() if (sec := views.time_spent(group))},
        goodput={e: sec for e, group in content.trials.items() if (sec := views.goodput(group))},
        tables=all_tables,
        best_of_k={result: list(keys) for result, keys in best_of_k.items()},
        workloads=workloads,
        metric_names=metric_names,
        metrics_left_out=len(all_metrics) - len(metric_names),
        norms=list(dict.fromkeys(layer_norms.values())),
        max_points=max_points,
        data={"plotly": plotly, **page_data.pack(description)},
        script=script,
        hashes=[plotly_hash, _hash(script.encode())],
    )


def _cell(
    content: Content, entry: str, workload: str, metric_names: list[str], charts: dict[str, Chart]
) -> dict[str, Any]:
    """Returns what the page shows of one entry on one workload, and adds its charts to `charts`."""
    place, group = content.places[entry], content.groups.get(workload, {}).get(entry, [])
    tuning = {}
    for result in tuning_views.results_of(content, entry, workload):
        prefix = f"tuning/{content.own_names[place]}/{workload}/{result}"
        panels = tuning_views.sensitivities(content, entry, workload, result)
        by_key = {f"{prefix}/{chart.x.label}": chart for chart in panels}
        charts |= by_key
        tuning[result] = list(by_key)
    search = content.board.searches.get((entry, workload))
    return {
        "entry": place,
        "workload": workload,
        "story": trial_views.story(content, entry, workload),
        **trial_views.table(content, entry, workload),
        "metrics": [m for m in metric_names if any(m in content.values(o) for o in group)],
        "tuning": tuning,
        "verdict": search.verdict if search else "",
        "advice": [f"This search may be too narrow: {e.text}." for e in search.edges]
        if search
        else [],
    }


@functools.cache
def _plotly() -> tuple[str, str]:
    """Returns the hash of Plotly's script, from its makers' package, and the script compressed."""
    script = resources.files("plotly").joinpath("package_data/plotly.min.js").read_bytes()
    return _hash(script), page_data.compressed(script)


def _hash(script: bytes) -> str:
    return base64.b64encode(hashlib.sha256(script).digest()).decode()


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": lambda share: f"{100 * share:.2f}%", "json": json.dumps}
    environment.globals |= {
        "link": lambda **choices: f"#{urlencode(choices)}",
        "zip": zip,
        "counted": counted,
        "outcomes": outcomes,
        "views": views,
        "tuning_views": tuning_views,
        "VIEWS": VIEWS,
        "version": algoperf.__version__,
    }
    return environment.get_template("page.html")
