"""Implements `algoperf bench input`, which times or tunes data loading without a model."""

from dataclasses import dataclass
from pathlib import Path

from algoperf.backends import FRAMEWORKS
from algoperf.cli import console
from algoperf.data.options import InputOptions
from algoperf.diagnose import input_speed
from algoperf.diagnose.input_speed import InputSpeed
from algoperf.errors import DONE
from algoperf.fields import flag
from algoperf.runner.loading.workload import WorkloadChoice
from algoperf.runner.settings import DataSettings
from algoperf.storage.files import to_json


@dataclass(frozen=True, kw_only=True)
class Settings(DataSettings):
    """Holds the flags of `algoperf bench input`."""

    framework: str = flag(
        "pytorch",
        "If --workload is a workload of your own, load its class for this framework. It makes no "
        "difference to a built-in workload's data.",
        choices=tuple(FRAMEWORKS),
    )
    global_batch_size: int = flag(128, "Load batches of this many examples.", minimum=1)
    seconds: int = flag(5, "Run each measurement for at least this many seconds.", minimum=0)
    tune: bool = flag(
        False,
        "Try several values of --input_workers and --prefetch_batches, and write the best to "
        "--output as a file for --preset.",
    )
    output: Path = flag(
        Path("input_preset.json"), "Under --tune, write the best settings to this JSON file."
    )
    json: bool = flag(False, "Print the results as JSON, in place of a table.")


def main(settings: Settings) -> int:
    console.set_up_logging()
    if settings.tune:
        input_speed.require_writable_preset(settings.output)
    choice = WorkloadChoice(settings.as_run(validation_only=True))
    dataset = choice.dataset()

    def measure(options: InputOptions) -> InputSpeed:
        return input_speed.measure(dataset, options, settings.global_batch_size, settings.seconds)

    if settings.tune:
        best, speeds = input_speed.tune(choice.inputs, measure)
        input_speed.write_preset(settings.output, best, settings.workload)
    else:
        speeds = [best := measure(choice.inputs)]
    if settings.json:
        tuning = {"tried": speeds, "preset": settings.output}
        facts = {"workload": choice.name, **dataset.facts}
        print(to_json(facts | vars(best) | (tuning if settings.tune else {})))
        return DONE
    console.print_table(
        ", ".join(
            [
                f"Loading speed of {choice.name}'s training data, without a model",
                *dataset.facts.values(),
            ]
        ),
        ["Workers", "Prefetched batches", "Examples/s", "CPU ms/example", ""],
        (
            [
                *(str(speed.input_workers), str(speed.prefetch_batches)),
                *(f"{speed.images_per_sec:,.0f}", f"{speed.cpu_ms_per_image:.3g}"),
                "chosen" if settings.tune and speed is best else "",
            ]
            for speed in speeds
        ),
    )
    if settings.tune:
        print(
            f"The chosen settings are in {settings.output}. Use them with "
            f"--preset={settings.output}"
        )
    return DONE
