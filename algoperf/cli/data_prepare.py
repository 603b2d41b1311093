"""`algoperf data prepare`."""

import sys
from dataclasses import dataclass
from pathlib import Path

from algoperf.backends import FRAMEWORKS
from algoperf.cli import console
from algoperf.data.prepare import recipes
from algoperf.data.prepare.download import is_link
from algoperf.data.prepare.fastmri import ARCHIVES
from algoperf.data.prepare.finewebedu_documents import TOKENIZER_FILE
from algoperf.errors import DONE, UsageError, require_writable
from algoperf.fields import flag
from algoperf.storage.files import to_json
from algoperf.workloads.task import DEFAULT_DATA_DIR


@dataclass(frozen=True, kw_only=True)
class Settings:
    data_dir: Path = flag(Path(DEFAULT_DATA_DIR), "Each data set gets a folder in this one.")
    mnist: bool = flag(False, "Get MNIST.")
    fashion_mnist: bool = flag(False, "Get Fashion-MNIST.")
    cifar: bool = flag(False, "Get CIFAR-10.")
    imagenet: bool = flag(False, "Get ImageNet, from your own links or tar files.")
    imagenet_v2: bool | None = flag(None, "Get its test split. If unset, with ImageNet.")
    criteo1tb: bool = flag(False, "Convert Criteo's click logs, from your own files.")
    fastmri: bool = flag(False, "Convert fastMRI's single-coil knees, from your links or files.")
    librispeech: bool = flag(False, "Get and convert LibriSpeech, or the reference's copy of it.")
    ogbg: bool = flag(False, "Get and convert ogbg-molpcba.")
    wmt: bool = flag(False, "Get and tokenise WMT's German-English pairs.")
    finewebedu: bool = flag(False, "Get and tokenise FineWeb-Edu's 10BT sample.")
    all: bool = flag(False, "Get all of those; Criteo and fastMRI only if you have given them.")
    raw_dir: Path | None = flag(
        None, "Where the files to convert are. If unset, in <data_dir>/<data set>."
    )
    framework: str = flag(
        "pytorch",
        "ImageNet's layout: class folders, or for jax TFDS records. Either serves both frameworks.",
        choices=tuple(FRAMEWORKS),
    )
    imagenet_train_url: str | None = flag(None, f"Your link to {recipes.TRAIN_TAR}, or its path.")
    imagenet_val_url: str | None = flag(None, f"Your link to {recipes.VAL_TAR}, or its path.")
    imagenet_val_labels: str | None = flag(
        None,
        "A link or path to each validation image's synset. If unset, tensorflow-datasets' list.",
    )
    imagenet_v2_url: str | None = flag(None, "A link or path to ImageNet-v2's archive.")
    fastmri_knee_singlecoil_train_url: str | None = flag(
        None, f"Your link to {ARCHIVES['train']}, or its path."
    )
    fastmri_knee_singlecoil_val_url: str | None = flag(
        None, f"Your link to {ARCHIVES['val']}, or its path."
    )
    finewebedu_tokenizer_url: str | None = flag(
        None, f"A link or path to GPT-2's {TOKENIZER_FILE}. If unset, from Hugging Face."
    )
    mirror: str | None = flag(None, "Download each file from <mirror>/<data set>/<file>.")
    checksums: Path | None = flag(
        None, "sha256sum or md5sum output, in place of the published checksums."
    )
    temp_dir: Path | None = flag(None, "For downloaded archives. If unset, <data_dir>/downloads.")
    skip_download: bool = flag(False, "Use only files that are there already.")
    num_decompression_threads: int = flag(8, "For unpacking and converting.", minimum=1)
    interactive_deletion: bool = flag(
        False, "On a terminal, offer to delete the archives at the end."
    )
    json: bool = flag(False, "Print JSON in place of a table.")

    fastmri_knee_singlecoil_test_url: str | None = flag(None, "No effect: no run reads it.")


def main(settings: Settings) -> int:
    console.set_up_logging()
    preparation = recipes.Preparation(_request(settings))
    with console.meters() as meter:
        folders = preparation.run(meter)
    if settings.json:
        print(to_json(folders))
    else:
        rows = ([name, str(folder)] for name, folder in folders.items())
        console.print_table("Ready", ["Data set", "--data_dir"], rows, ["--data_dir"])
    for path in preparation.downloads():
        print(f"{path} is no longer needed.", file=sys.stderr)
        may_ask = settings.interactive_deletion and sys.stdin.isatty()
        if may_ask and input("Delete it? [y/N] ").strip().lower() in ("y", "yes"):
            path.unlink()
    return DONE


def _request(settings: Settings) -> recipes.PrepareRequest:
    wanted = {name: settings.all or getattr(settings, name) for name in recipes.DATASETS}
    wanted["imagenet_v2"] = (
        wanted["imagenet"] if settings.imagenet_v2 is None else settings.imagenet_v2
    )
    if not any(wanted.values()):
        raise UsageError(f"Name a data set: --{', --'.join(recipes.DATASETS)} or --all.")
    if settings.mirror and not is_link(settings.mirror):
        raise UsageError(f"--mirror={settings.mirror} must start with http:// or https://.")
    temp_dir = settings.temp_dir or settings.data_dir / "downloads"
    require_writable(settings.data_dir, "--data_dir")
    require_writable(temp_dir, "--temp_dir")
    return recipes.PrepareRequest(
        datasets=[name for name, is_wanted in wanted.items() if is_wanted],
        optional=[name for name in wanted if not getattr(settings, name)],
        raw_dir=settings.raw_dir,
        data_dir=settings.data_dir,
        temp_dir=temp_dir,
        as_records=settings.framework == "jax",
        sources={
            recipes.TRAIN_TAR: settings.imagenet_train_url,
            recipes.VAL_TAR: settings.imagenet_val_url,
            recipes.LABELS: settings.imagenet_val_labels,
            recipes.V2_TAR: settings.imagenet_v2_url,
            ARCHIVES["train"]: settings.fastmri_knee_singlecoil_train_url,
            ARCHIVES["val"]: settings.fastmri_knee_singlecoil_val_url,
            TOKENIZER_FILE: settings.finewebedu_tokenizer_url,
        },
        mirror=settings.mirror,
        checksums=settings.checksums,
        skip_download=settings.skip_download,
        threads=settings.num_decompression_threads,
    )
