"""Implements `algoperf data verify`, which reads a whole data set to find damaged files."""

from dataclasses import dataclass, replace

from algoperf.backends import FRAMEWORKS
from algoperf.cli import console
from algoperf.data import verify
from algoperf.data.pipeline import resources
from algoperf.errors import DONE, FAILED
from algoperf.fields import flag
from algoperf.records.discovery import printable
from algoperf.runner.inputs import input_options
from algoperf.runner.loading.workload import WorkloadChoice
from algoperf.runner.settings import DataSettings
from algoperf.storage.files import to_json


@dataclass(frozen=True, kw_only=True)
class Settings(DataSettings):
    """Holds the flags of `algoperf data verify`."""

    workload: str = flag("imagenet_resnet", "Verify the data set that this workload trains on.")
    framework: str = flag(
        "pytorch",
        "If --workload is a workload of your own, load its class for this framework. It makes no "
        "difference to a built-in workload's data.",
        choices=tuple(FRAMEWORKS),
    )
    json: bool = flag(False, "Print the results as JSON, in place of text.")


def main(settings: Settings) -> int:
    console.set_up_logging()
    # Read every byte afresh. The C kernel decodes only what a crop needs, and the cached file list
    # or the disk cache could hide a change.
    inputs = replace(input_options(settings), decoder="pillow", verifying=True, disk_cache_bytes=0)
    user_set_workers = settings.input_workers is not None or settings.preset
    workers = inputs.workers if user_set_workers else resources.usable_cores()
    dataset = WorkloadChoice(settings.as_run(), inputs).dataset()
    problems: list[str] = []
    with console.meters() as meter:
        for split, source in dataset.whole.items():
            advance = meter(f"Reading {split}", len(source), "examples")
            problems += verify.problems(source, workers if source.needs_decoding else 0, advance)
    counts = {split: len(source) for split, source in dataset.whole.items()}
    if settings.json:
        print(to_json({"examples": counts, "problems": problems, "unofficial": dataset.unofficial}))
    else:
        for problem in problems:
            print(printable(problem))
        sizes = ", ".join(f"{count:,} {split}" for split, count in counts.items())
        print(f"Read {sizes} examples, and found {len(problems) or 'no'} problem(s).")
        if dataset.unofficial:
            console.print_text(
                f"A run on this data is unofficial: {'; '.join(dataset.unofficial)}."
            )
    return FAILED if problems else DONE
