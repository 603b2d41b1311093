"""Reads the presets of --hardware from hardware.toml."""

import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algoperf import rules
from algoperf.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Devices:
    """The accelerators that one trial runs on."""

    model: str
    count: int
    memory_gib: float  # The memory that a program can use on each device.
    compute_capability: int | None = None  # The major version, for an NVIDIA GPU.

    @property
    def are_tpus(self) -> bool:
        return self.model.startswith("TPU")

    def __str__(self) -> str:
        return f"{self.count} x {self.model} of {self.memory_gib:.1f} GiB"


@functools.cache
def presets() -> dict[str, dict[str, Any]]:
    """Returns each preset's table, by the preset's name."""
    return tomllib.loads(Path(__file__).with_name("hardware.toml").read_text(encoding="utf-8"))


def suite_settings(name: str) -> dict[str, Any]:
    """Returns what a preset sets in a suite."""
    return {key: value for key, value in _preset(name).items() if key != "devices"}


def devices_of(name: str) -> Devices | None:
    """Returns the devices of a preset, or None if it names no particular ones."""
    table = _preset(name).get("devices")
    return Devices(**table) if table else None


def is_the_rules_own(version: str, preset: str | None, device_count: int | None) -> bool:
    """Returns whether this many of a preset's devices are what a version of the rules specifies."""
    own_preset = rules.load(version).hardware
    return preset == own_preset and device_count == _preset(own_preset)["devices"]["count"]


def _preset(name: str) -> dict[str, Any]:
    if name not in (tables := presets()):
        raise UsageError(f"There is no hardware {name!r}; there are {', '.join(tables)}.")
    return tables[name]
