"""Resolves the input settings."""

from pathlib import Path

from algoperf.errors import UsageError, did_you_mean
from algoperf.runner.settings import Settings
from algoperf.user_files import read_json
from algoperf.workloads.base import InputOptions


def input_options(settings: Settings) -> InputOptions:
    """A flag beats the preset, which beats the default."""
    preset = read_json(Path(settings.preset).expanduser(), "--preset") if settings.preset else {}
    flags = {"input_workers": ("workers", 0), "prefetch_batches": ("prefetch_batches", 1)}
    if not isinstance(preset, dict):
        raise UsageError(f'--preset {settings.preset} must hold an object: {{"input_workers": 8}}.')
    chosen = {}
    for name, value in preset.items():
        if name not in flags:
            hint = did_you_mean(name, flags) or f" It may set {' and '.join(flags)}."
            raise UsageError(f"--preset {settings.preset} cannot set {name!r}.{hint}")
        option, minimum = flags[name]
        if type(value) is not int or value < minimum:
            raise UsageError(
                f"--preset {settings.preset}: {name} is {value!r}, but must be a whole number "
                f"of at least {minimum}."
            )
        chosen[option] = value
    for name, (option, _) in flags.items():
        if (value := getattr(settings, name)) is not None:
            chosen[option] = value
    return InputOptions(**chosen)
