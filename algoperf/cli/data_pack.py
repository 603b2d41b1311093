"""Implements `algoperf data pack`, which turns ImageNet's image files into TFRecord shards."""

from dataclasses import dataclass, replace
from pathlib import Path

from algoperf.cli import console
from algoperf.data.prepare.imagenet_pack import pack
from algoperf.errors import DONE, require_writable
from algoperf.fields import REQUIRED, flag
from algoperf.runner.inputs import data_options, input_options
from algoperf.runner.settings import InputSettings


@dataclass(frozen=True, kw_only=True)
class Settings(InputSettings):
    """Holds the flags of `algoperf data pack`."""

    output_dir: Path | str = flag(
        REQUIRED,
        "Write the shards to this folder, or to a gs:// or s3:// URL. Later runs can take it as "
        "--data_dir.",
        url=True,
    )
    num_shards: int | None = flag(
        None,
        "Divide the train split into this many files. If unset, there is one for every 1252 "
        "images, which gives ImageNet its usual 1024.",
        minimum=1,
    )


def main(settings: Settings) -> int:
    console.set_up_logging()
    data = data_options(settings, replace(input_options(settings), verifying=True))
    output_dir = data.inputs.locate(settings.output_dir)
    if isinstance(output_dir, Path):
        require_writable(output_dir, "--output_dir")
    with console.meters() as meter:
        remarks = pack(data, output_dir, settings.num_shards, meter)
    print(*remarks, f"Train on the shards with --data_dir={settings.output_dir}", sep="\n")
    return DONE
