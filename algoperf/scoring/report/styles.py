"""Gives each entry a colour that follows its name, and dashes if that colour is not enough."""

import collections
import itertools
import json
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from algoperf.errors import UsageError, require_format
from algoperf.scoring.report.options import ReportOptions
from algoperf.storage.files import replacing
from algoperf.user_files import read_json

COLOURS_FILE = "colors.json"
_FORMAT_VERSION = 1
# Each colour for a light background has a counterpart for a dark one. The first seven follow Okabe
# and Ito's palette for colour-blind readers.
PALETTE = {
    "#0072b2": "#4a9fe8",
    "#d55e00": "#ff8a3d",
    "#009e73": "#2fd0a0",
    "#cc79a7": "#ee9bcb",
    "#e0a800": "#f0d442",
    "#333333": "#e8e8e8",
    "#56b4e9": "#a5e3ff",
    "#5e35b1": "#a585f5",
    "#7d4e1e": "#b98a58",
    "#7fae1b": "#a6d854",
    "#c2184a": "#ff5577",
    "#8896a3": "#8896a3",
}
# The names that most reports have would otherwise be left to chance. These are the built-in
# algorithms and the published entries, each with its place in the palette.
_BUILT_IN = (
    *("nadamw", "adamw", "nesterov", "momentum", "muon", "sam", "shampoo", "schedule_free"),
    *("adafactor", "lamb", "ademamix"),
)
_PUBLISHED = (
    *("shampoo_submission", "schedule_free_adamw", "generalized_adam", "cyclic_lr", "nadamp"),
    *("baseline", "amos", "caspr_adaptive", "lawa_queue", "lawa_ema", "schedule_free_prodigy"),
)
_USUAL_PLACES = {
    name: place for names in (_BUILT_IN, _PUBLISHED) for place, name in enumerate(names)
}
_DASHES = [(), (4, 1.5), (1, 1.3), (5, 1.3, 1, 1.3), (9, 2), (4, 1.3, 1, 1.3, 1, 1.3), (2, 3)]

# These turn linear RGB into what a reader without red or without green cones sees (Viénot, Brettel
# and Mollon, 1999).
_WITHOUT_RED = [[0.112, 0.888, 0], [0.112, 0.888, 0], [0.004, -0.004, 1]]
_WITHOUT_GREEN = [[0.293, 0.707, 0], [0.293, 0.707, 0], [-0.022, 0.022, 1]]
_CLEAR_DISTANCE = 0.2  # Between two colours in RGB from 0 to 1. Closer ones look alike.
_FAINT_OPACITY = 0.55  # As in traces.js.


@dataclass(frozen=True, kw_only=True)
class Style:
    """How one entry's lines are drawn."""

    light: str  # The colour on a light background.
    dark: str
    dashes: tuple[float, ...]  # The lengths of dashes and gaps, in line widths.


def styles_of(
    entries: Collection[str], earlier: Mapping[str, str], chosen: Mapping[str, str]
) -> dict[str, Style]:
    """Returns each entry's style, whatever its rank.

    An entry has the colour that the user has `chosen`, or else that of `earlier` reports, or else
    the one that its name picks. If another entry has that colour, it gets the next free one.
    """
    colours = _colours(entries, earlier, chosen)
    dash_numbers: dict[str, int] = {}
    for entry, colour in colours.items():
        taken = {n for other, n in dash_numbers.items() if _look_alike(colour, colours[other])}
        dash_numbers[entry] = next(n for n in itertools.count() if n not in taken)
    return {
        entry: Style(
            light=colours[entry],
            dark=PALETTE.get(colours[entry], colours[entry]),
            dashes=_DASHES[dash_numbers[entry] % len(_DASHES)],
        )
        for entry in entries
    }


def _colours(
    entries: Collection[str], earlier: Mapping[str, str], chosen: Mapping[str, str]
) -> dict[str, str]:
    """Returns each entry's colour, in an order that does not depend on the order of `entries`."""
    palette = list(PALETTE)

    def place_of(name: str) -> int:
        return _USUAL_PLACES.get(name, zlib.crc32(name.encode()) % len(palette))

    names = sorted(entries, key=lambda name: (name not in _USUAL_PLACES, place_of(name), name))
    colours = dict(chosen)
    # First choices go first, so that an entry which has to move displaces no other.
    for wishes in (earlier, {name: palette[place_of(name)] for name in names}):
        for name in names:
            if name in wishes and wishes[name] not in colours.values():
                colours.setdefault(name, wishes[name])
    for name in names:
        uses, place = collections.Counter(colours.values()), place_of(name)
        colours.setdefault(name, min(palette[place:] + palette[:place], key=uses.__getitem__))
    return {name: colours[name] for name in names}


def _look_alike(first: str, second: str) -> bool:
    """Returns whether two colours could be confused.

    That may be by a reader with red-green colour blindness, or by anyone where one of them is drawn
    faintly, as an entry's other studies are.
    """
    rgb = np.array([list(bytes.fromhex(colour[1:])) for colour in (first, second)]) / 255
    faint = 1 - _FAINT_OPACITY * (1 - rgb)
    if np.linalg.norm(faint - rgb[::-1], axis=1).min() < _CLEAR_DISTANCE:
        return True
    seen = np.clip(np.array([_WITHOUT_RED, _WITHOUT_GREEN]) @ rgb.T**2.2, 0, 1) ** (1 / 2.2)
    return bool(np.linalg.norm(seen[..., 0] - seen[..., 1], axis=1).min() < _CLEAR_DISTANCE)


def read_colours(folder: Path) -> dict[str, str]:
    """Returns the colours of the entries in the reports that were written to a folder before."""
    if not (path := folder / COLOURS_FILE).exists():
        return {}
    try:
        document = read_json(path, "The file of colours")
        version, colours = int(document["format_version"]), dict(document["colors"])
        colours = ReportOptions(colors=colours).colours
    except (UsageError, TypeError, ValueError, KeyError, OverflowError):
        raise UsageError(
            f'{path} must map submissions to colours, as in {{"format_version": 1, "colors": '
            '{"adamw": "#0072b2"}}. Mend it, or delete it to have the colours chosen again.'
        ) from None
    require_format(path, version, _FORMAT_VERSION)
    return colours


def write_colours(folder: Path, colours: Mapping[str, str]) -> None:
    """Adds colours to those that later reports in the folder will keep."""
    document = {"format_version": _FORMAT_VERSION, "colors": {**read_colours(folder), **colours}}
    text = json.dumps(document, indent=2, sort_keys=True)
    with replacing(folder / COLOURS_FILE) as file:
        print(text, file=file)
