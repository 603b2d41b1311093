"""Describes charts as plain data, which the page draws as SVG and figures.py with matplotlib."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

# Each pair is a colour for a light background, and its counterpart for a dark one. The first seven
# follow Okabe and Ito's palette for colour-blind readers.
COLOURS = [
    ("#0072b2", "#56b4e9"),
    ("#d55e00", "#ff8a3d"),
    ("#009e73", "#2fd0a0"),
    ("#cc79a7", "#ee9bcb"),
    ("#c99400", "#f0d442"),
    ("#444444", "#dddddd"),
    ("#45b0d8", "#3d85c6"),
    ("#6f4bb8", "#ab8cf0"),
    ("#8c5a2b", "#c49a6c"),
    ("#6f9a1e", "#a6d854"),
    ("#c2184a", "#ff6188"),
    ("#8896a3", "#8896a3"),
]
DASHES = [(), (5, 2), (1, 2)]  # These tell entries apart once the colours repeat.


def colour(number: int) -> str:
    """Returns the colour, on a light background, of the entry at this place on the board."""
    return COLOURS[number % len(COLOURS)][0]


def dashes(number: int) -> tuple[int, ...]:
    """Returns the dash pattern of the entry at this place on the board."""
    return DASHES[number // len(COLOURS) % len(DASHES)]


@dataclass(frozen=True)
class Axis:
    """The label, range and scale of one axis."""

    label: str
    low: float
    high: float
    log: bool = False

    @classmethod
    def around(cls, label: str, values: Iterable[float], log: bool = False) -> "Axis":
        """Returns an axis that holds the values with a margin, and has width even for one value."""
        scaled = [math.log10(v) if log else v for v in values if abs(v) < 1e300] or [0.0]
        low, high = min(scaled), max(scaled)
        margin = 0.06 * (high - low if high - low > 1e-9 * abs(high) + 1e-300 else abs(high) or 1)
        low, high = low - margin, high + margin
        return cls(label, 10**low, 10**high, True) if log else cls(label, low, high)

    def share(self, values: np.ndarray | float) -> np.ndarray:
        """Returns how far along the axis each value lies, from 0 at its low end to 1."""
        scale = np.log if self.log else np.asarray
        return (scale(values) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def ticks(self) -> list[tuple[float, str]]:
        """Returns a few round values on the axis, each with its label."""
        if self.log:
            powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            sparse = powers[:: math.ceil(len(powers) / 4) or 1]
            values = [m * 10.0**p for p in sparse for m in ((1, 3) if len(powers) < 3 else (1,))]
            values = [0.3 * values[0], *values] if 0 < len(powers) < 3 else values
            return [(v, f"{v:g}") for v in values if self.low <= v <= self.high]
        span = self.high - self.low
        unit = 10.0 ** math.floor(math.log10(span / 6))
        step = next(m * unit for m in (1, 2, 5, 10, 20) if span / (m * unit) <= 6)
        counts = range(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)
        suffix, size = ("k", 1e3) if 1e3 <= step < 1e6 else ("", 1)
        return [(n * step, f"{n * step / size:g}{suffix}" if n else "0") for n in counts]


@dataclass(frozen=True, kw_only=True)
class Series:
    """One line in a chart."""

    entry: int  # The entry's place on the board, which sets the colour.
    label: str
    x: np.ndarray
    y: np.ndarray  # NaN breaks a line.
    faint: bool = False


@dataclass(frozen=True, kw_only=True)
class Dot:
    """One marked point in a chart."""

    entry: int
    label: str
    x: float
    y: float
    filled: bool = True


@dataclass(frozen=True, kw_only=True)
class Chart:
    """The axes, lines and dots of one chart, and perhaps a horizontal line at the target."""

    title: str
    x: Axis
    y: Axis
    series: list[Series] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    target: float | None = None
