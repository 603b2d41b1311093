"""Implements `algoperf bench step`, which finds out what limits the speed of training."""

import contextlib
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from absl import logging

from algoperf.cli import console
from algoperf.diagnose import step_speed
from algoperf.errors import DONE
from algoperf.fields import copy_flag, flag
from algoperf.runner.settings import DataSettings
from algoperf.runner.settings import Settings as RunSettings
from algoperf.storage.files import to_json


@dataclass(frozen=True, kw_only=True)
class Settings(DataSettings):
    """Holds the flags of `algoperf bench step`."""

    framework: str = copy_flag(RunSettings, "framework", default="pytorch")
    submission_path: str = copy_flag(RunSettings, "submission_path", default="nadamw")
    tuning_ruleset: str = copy_flag(RunSettings, "tuning_ruleset")
    tuning_search_space: Path | None = copy_flag(RunSettings, "tuning_search_space")
    hparams: str | None = copy_flag(RunSettings, "hparams")
    global_batch_size: int | None = copy_flag(RunSettings, "global_batch_size")
    device: str = copy_flag(RunSettings, "device")
    precision: str = copy_flag(RunSettings, "precision")
    torch_compile: bool | None = copy_flag(RunSettings, "torch_compile")
    steps: int = flag(
        20,
        "Time this many steps on real data, and as many on fake data, each after a warm-up.",
        minimum=1,
    )
    json: bool = flag(False, "Print the results as JSON, in place of a table.")


def main(settings: Settings) -> int:
    console.set_up_logging(logging.ERROR)
    print(f"Timing {settings.steps} steps on real data, and then on fake data.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        only_training = {"skip_evals": True, "validation_only": True, "save_checkpoints": False}
        run = settings.as_run(experiment_dir=Path(folder), **only_training)
        result = step_speed.compare(run, settings.steps)
    if settings.json:
        print(to_json(result))
        return DONE
    console.print_table(
        f"Mean training step of {settings.submission_path} on {settings.workload} "
        f"({settings.framework})",
        ["Data", "Step (ms)", "Of which waiting for input (ms)", "Examples/s"],
        (
            [
                name,
                f"{speed.step_ms:,.2f}",
                f"{speed.input_wait_ms:,.2f}",
                f"{speed.images_per_sec:,.0f}",
            ]
            for name, speed in (("fake", result.fake), ("real", result.real))
        ),
    )
    console.print_text(result.verdict)
    return DONE
