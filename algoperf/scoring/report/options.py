"""Defines the options that change how a report looks. None of them changes a score."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from algoperf.errors import UsageError, did_you_mean
from algoperf.fields import as_names, check_fields, flag
from algoperf.records.discovery import printable

Range: TypeAlias = tuple[float, float]
EVERY_WORKLOAD = "all"


@dataclass(frozen=True, kw_only=True)
class ReportOptions:
    """How a report looks. Each field is a flag of `algoperf report`, and a keyword in Python."""

    display_names: str | Mapping[str, str] | None = flag(
        None,
        "The names to show in place of the submissions' own, as in adamw=AdamW,mine=Ours. The CSV "
        "files and the notes keep the submissions' own names.",
    )
    colors: str | Mapping[str, str] | None = flag(
        None,
        "The colours of submissions, as in adamw=#0072b2,mine=#d55e00. Any other submission keeps "
        "its colour from the last report in --output_dir, or gets one from its name.",
    )
    metric: str = flag(
        "validation",
        "What the figures of curves show: validation or test for each workload's target metric, "
        "or a column of the logs, such as train/loss or grad_norm.",
    )
    curves: str | None = flag(
        None,
        "Which curves to draw for each submission: the best trial of its median study, the best "
        "trial of each study, the median and range of those, or all trials. If unset, studies for "
        "up to four submissions, and median for more.",
        choices=("median", "studies", "band", "all"),
    )
    x_range: str | Sequence[float] | Mapping[str, Sequence[float]] | None = flag(
        None,
        "The range of the curves' horizontal axis, in the unit of --by: LOW:HIGH for every "
        "workload, or as in ogbg=0:9000,wmt=0:40000.",
    )
    y_range: str | Sequence[float] | Mapping[str, Sequence[float]] | None = flag(
        None,
        "The range of --metric on the curves' vertical axis: LOW:HIGH for every workload, or as in "
        "ogbg=0.2:0.3,wmt=25:32. If unset, the range near the target.",
    )
    log_axes: str | None = flag(
        None, "The axes of the curves of --metric that are logarithmic.", choices=("x", "y", "xy")
    )

    def __post_init__(self) -> None:
        check_fields(self)
        for name, colour in self.colours.items():
            if not re.fullmatch("#[0-9a-f]{6}", colour):
                raise UsageError(f"--colors gives {name} {colour!r}. Write a colour as #0072b2.")
        if blank := [name for name, shown in self.names.items() if not shown]:
            raise UsageError(f"--display_names gives {blank[0]} no name. Write {blank[0]}=NAME.")
        for axis in "xy":
            self.ranges(axis)

    @property
    def names(self) -> dict[str, str]:
        pairs = _pairs(self.display_names, "display_names")
        return {entry: printable(str(name).strip()) for entry, name in pairs.items()}

    @property
    def colours(self) -> dict[str, str]:
        return {name: str(colour).lower() for name, colour in _pairs(self.colors, "colors").items()}

    def is_log(self, axis: str) -> bool:
        return axis in (self.log_axes or "")

    def ranges(self, axis: str) -> dict[str, Range]:
        """Returns the ranges of the axis "x" or "y" by workload, where "all" stands for any."""
        name = f"{axis}_range"
        value = getattr(self, name)
        is_by_workload = "=" in value if isinstance(value, str) else isinstance(value, Mapping)
        pairs = _pairs(value, name) if is_by_workload or value is None else {EVERY_WORKLOAD: value}
        return {key: _range(ends, name, self.is_log(axis)) for key, ends in pairs.items()}

    def range_of(self, axis: str, workload: str) -> Range | None:
        ranges = self.ranges(axis)
        return ranges.get(workload, ranges.get(EVERY_WORKLOAD))

    def check_names(self, entries: Collection[str], workloads: Collection[str]) -> None:
        """Refuses a submission or workload that the results lack, and two entries of one name."""
        for flag_name, names, kind, known_names in (
            ("display_names", self.names, "submission", entries),
            ("colors", self.colours, "submission", entries),
            ("x_range", self.ranges("x"), "workload", [*workloads, EVERY_WORKLOAD]),
            ("y_range", self.ranges("y"), "workload", [*workloads, EVERY_WORKLOAD]),
        ):
            if unknown := [name for name in names if name not in known_names]:
                hint = did_you_mean(unknown[0], known_names)
                hint = hint or f" There are: {', '.join(known_names)}."
                raise UsageError(f"--{flag_name}: there is no {kind} {unknown[0]!r}.{hint}")
        shown = [self.names.get(entry, entry) for entry in entries]
        if repeated := [name for name in shown if shown.count(name) > 1]:
            raise UsageError(
                f"--display_names would show two submissions as {repeated[0]!r}. Give each a name "
                "of its own."
            )


def _pairs(value: str | Mapping[str, Any] | None, flag_name: str) -> dict[str, Any]:
    """Returns the mapping that text such as "a=1,b=2" stands for, or a mapping as it is."""
    if isinstance(value, Mapping):
        return dict(value)
    pairs = [item.partition("=") for item in as_names(value)]
    if bad_items := [key for key, equals, _ in pairs if not equals]:
        raise UsageError(
            f"--{flag_name} has {bad_items[0]!r}, but takes NAME=VALUE pairs between commas."
        )
    return {key.strip(): text.strip() for key, _, text in pairs}


def _range(ends: Any, flag_name: str, is_log: bool) -> Range:
    """Returns the range that "LOW:HIGH" or a pair of numbers stands for."""
    try:
        low, high = map(float, ends.split(":") if isinstance(ends, str) else ends)
    except (TypeError, ValueError):
        low = high = math.nan
    if not (-1e30 < low < high < 1e30 and high - low > 1e-9 * abs(high) + 1e-30):
        raise UsageError(f"--{flag_name} has {ends!r}, but takes LOW:HIGH, with LOW below HIGH.")
    if is_log and low <= 0:
        raise UsageError(f"--{flag_name} starts at {low:g}, but a logarithmic axis starts above 0.")
    return low, high
