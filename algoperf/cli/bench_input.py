"""`algoperf bench input`."""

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
    framework: str = flag(
        "pytorch", "Used only to find a workload of your own.", choices=tuple(FRAMEWORKS)
    )
    global_batch_size: int = flag(128, "Examples in a batch.", minimum=1)
    seconds: int = flag(5, "How long each measurement lasts.", minimum=0)
    tune: bool = flag(False, "Try several settings, and write the best as a preset.")
    output: Path = flag(Path("input_preset.json"), "Where --tune writes it.")
    json: bool = flag(False, "Print JSON in place of a table.")


def main(settings: Settings) -> int:
    console.set_up_logging()
    if settings.tune:
        input_speed.require_writable_preset(settings.output)
    choice = WorkloadChoice(settings.as_run(validation_only=True))
    dataset = choice.dataset()

    def measure(options: InputOptions) -> InputSpeed:
        return input_speed.measure(dataset, options, settings.global_batch_size, settings.seconds)

    if settings.tune:
        best, tried = input_speed.tune(choice.inputs, measure)
        input_speed.write_preset(settings.output, best, settings.workload)
    else:
        tried = [best := measure(choice.inputs)]
    if settings.json:
        more = {"tried": tried, "preset": settings.output}
        facts = {"workload": choice.name, **dataset.facts}
        print(to_json(facts | vars(best) | (more if settings.tune else {})))
        return DONE
    console.print_table(
        ", ".join([f"Training input of {choice.name}, on the host", *dataset.facts.values()]),
        ["Workers", "Prefetch", "Examples/s", "CPU ms/example", ""],
        (
            [
                *(str(s.input_workers), str(s.prefetch_batches)),
                *(f"{s.images_per_sec:,.0f}", f"{s.cpu_ms_per_image:.3g}"),
                "chosen" if settings.tune and s is best else "",
            ]
            for s in tried
        ),
    )
    if settings.tune:
        print(f"Use it with --preset={settings.output}")
    return DONE
