"""`algoperf data verify`."""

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
    workload: str = flag("imagenet_resnet", "The workload whose data this is.")
    framework: str = flag(
        "pytorch", "Used only to find a workload of your own.", choices=tuple(FRAMEWORKS)
    )
    json: bool = flag(False, "Print JSON in place of text.")


def main(settings: Settings) -> int:
    console.set_up_logging()
    # The kernel stops below its crop, and the index and the disk cache could hide a change.
    inputs = replace(input_options(settings), decoder="pillow", verifying=True, disk_cache_bytes=0)
    is_chosen = settings.input_workers is not None or settings.preset
    workers = inputs.workers if is_chosen else resources.usable_cores()
    dataset = WorkloadChoice(settings.as_run(), inputs).dataset()
    found: list[str] = []
    with console.meters() as meter:
        for split, source in dataset.whole.items():
            advance = meter(f"Reading {split}", len(source), "examples")
            found += verify.problems(source, workers if source.needs_decoding else 0, advance)
    counts = {split: len(source) for split, source in dataset.whole.items()}
    if settings.json:
        print(to_json({"examples": counts, "problems": found, "unofficial": dataset.unofficial}))
    else:
        print(*map(printable, found), sep="\n", end="\n" if found else "")
        read = ", ".join(f"{count:,} {split}" for split, count in counts.items())
        print(f"Read {read} examples, and found {len(found) or 'no'} problem(s).")
        if dataset.unofficial:
            console.print_text(
                f"A run on this data is unofficial: {'; '.join(dataset.unofficial)}."
            )
    return FAILED if found else DONE
