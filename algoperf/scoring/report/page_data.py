"""Packs the charts and the trials into the data that the page's scripts unpack.

There are two parts, each compressed. One is a description in JSON. The other has all the curves'
numbers in one array, in which the description gives each column as `[start, end]`.
"""

import base64
import dataclasses
import gzip
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from algoperf.scoring.report import metrics
from algoperf.scoring.report.charts import MAX_VALUE, Dot, Series
from algoperf.scoring.report.content import Content

_MAX_NUMBERS = 1_300_000  # So many take 4 to 6 MB of the page, and Plotly takes 2.
_MIN_POINTS = 12


def points_per_curve(content: Content, metric_names: list[str]) -> int:
    """Returns the most points that each curve may have, if the page is to stay small."""
    shapes = [
        (len(values.y), 1 + len(values.x))
        for trials in content.trials.values()
        for outcome in trials
        for metric in metric_names
        if (values := content.values(outcome).get(metric))
    ]
    lengths, columns = np.array(shapes, int).reshape(-1, 2).T
    limits = range(metrics.MAX_POINTS, _MIN_POINTS, -4)
    fitting = (n for n in limits if np.minimum(lengths, n) @ columns <= _MAX_NUMBERS)
    return next(fitting, _MIN_POINTS)


def pack(description: Mapping[str, Any]) -> dict[str, str]:
    """Returns the two parts as base64 text, by the ids of their elements on the page."""
    columns: dict[bytes, tuple[int, int]] = {}
    count = 0

    def as_json(value: Any) -> Any:
        nonlocal count
        if isinstance(value, np.ndarray):
            if (column := value.astype("<f4").tobytes()) not in columns:
                columns[column] = count, (count := count + len(value))
            return columns[column]
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, Dot):
            y = min(max(value.y, -MAX_VALUE), MAX_VALUE)
            return fields | {"y": y if math.isfinite(value.y) else None}
        if isinstance(value, Series):
            return {name: field for name, field in fields.items() if field is not None}
        return fields

    text = json.dumps(description, default=as_json, separators=(",", ":"), allow_nan=False)
    # The first bytes of all numbers come first, then the second ones: that compresses far better.
    planes = np.frombuffer(b"".join(columns), np.uint8).reshape(-1, 4).T.tobytes()
    return {"description": compressed(text.encode()), "numbers": compressed(planes)}


def compressed(data: bytes) -> str:
    return base64.b64encode(gzip.compress(data, 4, mtime=0)).decode()
