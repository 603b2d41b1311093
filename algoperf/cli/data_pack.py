"""`algoperf data pack`."""

from dataclasses import dataclass, replace
from pathlib import Path

from algoperf.cli import console
from algoperf.data.prepare.imagenet_pack import pack
from algoperf.errors import DONE, require_writable
from algoperf.fields import REQUIRED, flag
from algoperf.runner.inputs import data_options, input_options
from algoperf.runner.settings import PlaceSettings


@dataclass(frozen=True, kw_only=True)
class Settings(PlaceSettings):
    output_dir: Path = flag(REQUIRED, "The folder that will be the new --data_dir.")
    num_shards: int | None = flag(
        None, "Of the train split. If unset, one for each 1252 images.", minimum=1
    )


def main(settings: Settings) -> int:
    console.set_up_logging()
    require_writable(settings.output_dir, "--output_dir")
    data = data_options(settings, replace(input_options(settings), verifying=True))
    with console.meters() as meter:
        remarks = pack(data, settings.output_dir, settings.num_shards, meter)
    print(*remarks, f"Use it with --data_dir={settings.output_dir}", sep="\n")
    return DONE
