"""Turns the flags about input into options. A flag beats the preset, which beats the default."""

import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from algoperf.data.options import GIB, DataOptions, InputOptions
from algoperf.errors import UsageError, did_you_mean, require_writable
from algoperf.runner.settings import MAX_PROCESSES, InputSettings
from algoperf.user_files import as_number, read_json

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.json"))}
# These are the flags that a preset may set, each with its smallest value.
_MINIMUMS = {"input_workers": 0, "prefetch_batches": 1, "transfer_threads": 1}
_COMMENT_KEYS = ("description", "source")


def read_preset(name: str) -> dict[str, Any]:
    """Returns the checked values of a preset, given its built-in name or the path of its file."""
    if name not in PRESETS and name.isidentifier() and not Path(name).exists():
        hint = did_you_mean(name, PRESETS) or f" The presets are: {', '.join(PRESETS)}."
        raise UsageError(f"--preset={name} is neither a file nor a built-in preset.{hint}")
    preset = read_json(PRESETS.get(name) or Path(os.path.expanduser(name)), "--preset")
    if not isinstance(preset, dict):
        raise UsageError(f'--preset {name} must hold an object, such as {{"input_workers": 8}}.')
    for key, value in preset.items():
        if key in _MINIMUMS:
            number = as_number(value)
            if number is None or number not in range(_MINIMUMS[key], MAX_PROCESSES + 1):
                raise UsageError(
                    f"--preset {name}: {key} is {value!r}, but must be a whole number of at least "
                    f"{_MINIMUMS[key]}, and at most {MAX_PROCESSES:,}."
                )
            preset[key] = int(number)
        elif key not in _COMMENT_KEYS:
            hint = did_you_mean(key, _MINIMUMS) or f" It may set {', '.join(_MINIMUMS)}."
            raise UsageError(f"--preset {name} cannot set {key!r}.{hint}")
    return preset


def input_options(settings: InputSettings) -> InputOptions:
    """Returns how to read data: the workers, the prefetching, the decoder and the caches."""
    preset = read_preset(settings.preset) if settings.preset else {}
    tunable = {
        name: preset.get(name) if getattr(settings, name) is None else getattr(settings, name)
        for name in _MINIMUMS
    }
    arguments: dict[str, Any] = {
        "workers": tunable.pop("input_workers"),
        **tunable,
        "decoder": settings.decoder,
        "cache_dir": settings.cache_dir,
        "eval_cache_bytes": settings.eval_cache_gib and GIB * settings.eval_cache_gib,
        "bucket_timeout_sec": settings.bucket_timeout_sec,
    }
    options = InputOptions(
        **{name: value for name, value in arguments.items() if value is not None}
    )
    if settings.cache_dir:
        require_writable(settings.cache_dir, "--cache_dir")
    return replace(options, disk_cache_bytes=_disk_cache_bytes(settings))


def _disk_cache_bytes(settings: InputSettings) -> int:
    """Returns the size of the cache of buckets' objects: by default, half of --cache_dir's disk."""
    if settings.disk_cache_gib is not None or settings.cache_dir is None:
        return GIB * (settings.disk_cache_gib or 0)
    folder = settings.cache_dir.absolute()
    return shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).total // 2


def data_options(settings: InputSettings, inputs: InputOptions) -> DataOptions:
    """Returns where the data is, together with how to read it."""
    test_dir = settings.imagenet_v2_data_dir
    return DataOptions(
        data_dir=inputs.locate(settings.data_dir),
        test_dir=inputs.locate(test_dir) if test_dir else None,
        inputs=inputs,
    )
