"""Describes charts as plain data, which Plotly draws on the page and matplotlib in the figures."""

import enum
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

MAX_VALUE = 1e30  # A diverged value is cut to this size, which a renderer can still compute with.


class Role(enum.StrEnum):
    """What a curve is to its entry, which decides the views that show it."""

    MEDIAN = "median"  # The best trial of the median study.
    BEST = "best"  # The best trial of another study.
    OTHER = "other"  # Any other trial.
    BAND = "band"  # The median and the range over the studies' best trials.


# Each choice of --curves, with the curves that it shows and a phrase for them.
VIEWS = {
    "median": ([Role.MEDIAN], "the best trial of the median study"),
    "studies": ([Role.MEDIAN, Role.BEST], "the best trial of each study, the median in bold"),
    "band": ([Role.BAND], "the median and range of the studies' best trials"),
    "all": ([Role.MEDIAN, Role.BEST, Role.OTHER], "all trials"),
}


def describe_view(view: str) -> str:
    return f"Each entry is shown by {VIEWS[view][1]}."


class DotKind(enum.StrEnum):
    """What a dot says of its trial: drawn filled, open, or as a cross."""

    HIT = "hit"
    MISS = "miss"
    DIVERGED = "diverged"


@dataclass(frozen=True)
class Axis:
    """The label, range and scale of one axis."""

    label: str
    low: float
    high: float
    log: bool = False
    is_count: bool = False  # Whether only whole numbers make sense as ticks.
    is_open_ended: bool = False  # Whether the page ends it with the longest line that it shows.
    names: tuple[str, ...] = ()  # On an axis of choices, these are the labels of 0, 1, 2 and on.

    @classmethod
    def around(
        cls, label: str, values: Iterable[float], log: bool = False, is_count: bool = False
    ) -> "Axis":
        """Returns an axis that holds the values with a margin, and has width even for one value."""
        least = 1 / MAX_VALUE if log else -MAX_VALUE
        scaled = [math.log10(v) if log else v for v in values if least < v < MAX_VALUE] or [0.0]
        low, high = min(scaled), max(scaled)
        margin = 0.06 * (high - low if high - low > 1e-9 * abs(high) + 1e-300 else abs(high) or 1)
        low, high = low - margin, high + margin
        return cls(label, *((10**low, 10**high) if log else (low, high)), log, is_count)

    def share(self, value: float) -> float:
        """Returns how far along the axis a value lies, from 0 at its low end to 1."""
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def value_at(self, share: float) -> float:
        """Returns the value that lies a share of the way along the axis."""
        if self.log:
            return self.low * (self.high / self.low) ** share
        return self.low + share * (self.high - self.low)

    def ticks(self, characters: float = math.inf) -> list[tuple[float, str]]:
        """Returns round values and their labels, as many as fit a length of `characters`."""
        ticks: list[tuple[float, str]] = list(enumerate(self.names))
        if not ticks:
            is_wide = self.log and self.high > 8 * self.low
            ticks = self._log_ticks() if is_wide else self._even_ticks()
        while any(
            characters * (self.share(right) - self.share(left)) < (len(first) + len(second)) / 2 + 1
            for (left, first), (right, second) in itertools.pairwise(ticks)
        ):
            ticks = ticks[::2]
        return ticks

    def _log_ticks(self) -> list[tuple[float, str]]:
        powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
        if len(powers) < 3:
            values = [m * 10.0**p for p in range(powers.start - 1, powers.stop) for m in (1, 3)]
        else:
            values = [10.0**p for p in powers[:: math.ceil(len(powers) / 4)]]
        return [(v, f"{v:g}") for v in values if self.low <= v <= self.high]

    def _even_ticks(self) -> list[tuple[float, str]]:
        span = self.high - self.low
        unit = 10.0 ** math.floor(math.log10(span / 6))
        step = next(m * unit for m in (1, 2, 5, 10, 20) if span / (m * unit) <= 6)
        step = max(step, 1) if self.is_count else step
        counts = range(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)
        suffix, size = ("k", 1e3) if 1e3 <= step < 1e6 else ("", 1)
        return [(n * step, f"{n * step / size:.12g}{suffix}" if n else "0") for n in counts]


@dataclass(frozen=True, kw_only=True, slots=True)
class Series:
    """One line in a chart."""

    entry: int  # The entry's place on the board.
    label: str
    x: np.ndarray
    y: np.ndarray  # NaN breaks a line.
    band: tuple[np.ndarray, np.ndarray] | None = None  # The low and the high edge.
    role: Role | None = None  # A line with no role is in every view.
    has_points: bool = False  # Whether each value is marked.


@dataclass(frozen=True, kw_only=True, slots=True)
class Dot:
    """One marked point in a chart. If it is off the axis, or NaN, it is drawn at the edge."""

    entry: int
    label: str
    remark: str
    x: float
    y: float
    kind: DotKind
    role: Role | None = None


@dataclass(frozen=True, kw_only=True)
class Chart:
    """The axes, lines and dots of one chart."""

    title: str
    x: Axis
    y: Axis
    series: Sequence[Series] = field(default_factory=list)
    dots: Sequence[Dot] = field(default_factory=list)
    target: float | None = None  # It is drawn as a horizontal line.
    bounds: Sequence[float] = ()  # Each is drawn as a vertical line.
    higher_is_better: bool = True
    remark: str = ""  # A sentence that the chart needs when it is shown on its own.

    def __post_init__(self) -> None:
        if self.target is not None and math.isnan(self.target):  # --by=best needs no target.
            object.__setattr__(self, "target", None)


def drawable(values: np.ndarray) -> np.ndarray:
    """Returns values with NaN for each that is not finite, and the others cut to `MAX_VALUE`."""
    return np.where(np.isfinite(values), np.clip(values, -MAX_VALUE, MAX_VALUE), np.nan)
