"""Implements `algoperf data prepare`, the only command that downloads anything."""

import sys
from dataclasses import dataclass
from pathlib import Path

from algoperf.backends import FRAMEWORKS
from algoperf.cli import console
from algoperf.data.options import InputOptions
from algoperf.data.prepare import recipes
from algoperf.data.prepare.download import is_link
from algoperf.data.prepare.fastmri import ARCHIVES
from algoperf.data.prepare.finewebedu_documents import TOKENIZER_FILE
from algoperf.data.prepare.request import PrepareRequest
from algoperf.errors import DONE, UsageError, require_writable
from algoperf.fields import flag
from algoperf.storage.files import to_json
from algoperf.workloads.task import DEFAULT_DATA_DIR


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Holds the flags of `algoperf data prepare`."""

    data_dir: Path = flag(
        Path(DEFAULT_DATA_DIR), "Put each data set in a subfolder of this folder."
    )
    mnist: bool = flag(False, "Download MNIST.")
    fashion_mnist: bool = flag(False, "Download Fashion-MNIST.")
    cifar: bool = flag(False, "Download CIFAR-10.")
    imagenet: bool = flag(
        False,
        "Prepare ImageNet from the links or tar files that you give in --imagenet_train_url and "
        "--imagenet_val_url, or from a copy in any layout in --raw_dir.",
    )
    imagenet_v2: bool | None = flag(
        None,
        "Download ImageNet-v2, which is ImageNet's test split. If unset, it is downloaded "
        "whenever ImageNet is prepared.",
    )
    criteo1tb: bool = flag(
        False, "Convert Criteo's click logs, which you have to download yourself. See --raw_dir."
    )
    fastmri: bool = flag(
        False, "Convert fastMRI's single-coil knee scans, from your own download links or files."
    )
    librispeech: bool = flag(
        False,
        "Download and convert LibriSpeech. A copy that was set up for MLCommons' implementation "
        "can be converted instead.",
    )
    ogbg: bool = flag(False, "Download and convert the molecule graphs of ogbg-molpcba.")
    wmt: bool = flag(False, "Download and tokenise WMT's German-English sentence pairs.")
    finewebedu: bool = flag(
        False, "Download and tokenise FineWeb-Edu's sample of 10 billion tokens."
    )
    all: bool = flag(
        False,
        "Prepare every data set. Criteo and fastMRI are skipped unless you have supplied their "
        "files or links.",
    )
    raw_dir: Path | str | None = flag(
        None,
        "Convert the raw files in this folder, in place of downloading them. If unset, the "
        "command looks for them in <data_dir>/<data set>. For ImageNet, it may be a gs:// or "
        "s3:// URL.",
        url=True,
    )
    framework: str = flag(
        "pytorch",
        "Write ImageNet as class folders (pytorch) or as TFDS records (jax). Both frameworks can "
        "train on either layout.",
        choices=tuple(FRAMEWORKS),
    )
    imagenet_train_url: str | None = flag(
        None, f"Get ImageNet's {recipes.TRAIN_TAR} from this download link or local path."
    )
    imagenet_val_url: str | None = flag(
        None, f"Get ImageNet's {recipes.VAL_TAR} from this download link or local path."
    )
    imagenet_val_labels: str | None = flag(
        None,
        "Get the class of each ImageNet validation image, such as n01440764, from the list at "
        "this link or path. If unset, it is looked for among the raw files, and then the list "
        "that tensorflow-datasets publishes is used.",
    )
    imagenet_labels: Path | None = flag(
        None,
        "Label the tree of images in --raw_dir from this file, which has an image's path and its "
        "synset or number on each line. If unset, such files are looked for in --raw_dir.",
    )
    imagenet_v2_url: str | None = flag(
        None,
        "Get ImageNet-v2's archive from this link or path. If unset, it is downloaded from its "
        "public address.",
    )
    fastmri_knee_singlecoil_train_url: str | None = flag(
        None, f"Get fastMRI's {ARCHIVES['train']} from this download link or local path."
    )
    fastmri_knee_singlecoil_val_url: str | None = flag(
        None, f"Get fastMRI's {ARCHIVES['val']} from this download link or local path."
    )
    finewebedu_tokenizer_url: str | None = flag(
        None,
        f"Get GPT-2's {TOKENIZER_FILE}, which FineWeb-Edu needs, from this link or path. If "
        "unset, it is downloaded from Hugging Face.",
    )
    mirror: str | None = flag(
        None,
        "Download from this http(s) URL in place of the public addresses. Each file must be at "
        "<mirror>/<data set>/<file>.",
    )
    checksums: Path | None = flag(
        None,
        "Verify downloads against this file, which is the output of sha256sum or md5sum. If "
        "unset, the published checksums are used.",
    )
    temp_dir: Path | None = flag(
        None, "Keep downloaded archives in this folder. If unset, it is <data_dir>/downloads."
    )
    skip_download: bool = flag(
        False, "Download nothing, and use only the files that are already on this machine."
    )
    num_decompression_threads: int = flag(
        8, "Unpack and convert files on this many threads.", minimum=1
    )
    interactive_deletion: bool = flag(
        False,
        "At the end, ask whether to delete each archive that is no longer needed. It asks only "
        "on a terminal.",
    )
    json: bool = flag(False, "Print each data set's folder as JSON, in place of a table.")

    fastmri_knee_singlecoil_test_url: str | None = flag(
        None,
        "This flag has no effect, because no workload reads fastMRI's test archive. It is "
        "accepted so that command lines for MLCommons' implementation still run.",
    )


def main(settings: Settings) -> int:
    console.set_up_logging()
    preparation = recipes.Preparation(_request(settings))
    with console.meters() as meter:
        folders = preparation.run(meter)
    if settings.json:
        print(to_json(folders))
    else:
        rows = ([name, str(folder)] for name, folder in folders.items())
        console.print_table(
            "These data sets are ready", ["Data set", "--data_dir"], rows, ["--data_dir"]
        )
    for path in preparation.downloads():
        print(f"{path} is no longer needed.", file=sys.stderr)
        may_ask = settings.interactive_deletion and sys.stdin.isatty()
        if may_ask and input("Delete it? [y/N] ").strip().lower() in ("y", "yes"):
            path.unlink()
    return DONE


def _request(settings: Settings) -> PrepareRequest:
    """Checks the flags, and turns them into a request for the data sets that they select."""
    selection = {name: settings.all or getattr(settings, name) for name in recipes.DATASETS}
    selection["imagenet_v2"] = (
        selection["imagenet"] if settings.imagenet_v2 is None else settings.imagenet_v2
    )
    if not any(selection.values()):
        raise UsageError(f"Name a data set: --{', --'.join(recipes.DATASETS)} or --all.")
    if settings.mirror and not is_link(settings.mirror):
        raise UsageError(f"--mirror={settings.mirror} must start with http:// or https://.")
    if settings.imagenet_labels and not settings.raw_dir:
        raise UsageError("--imagenet_labels needs --raw_dir, the folder that holds the images.")
    temp_dir = settings.temp_dir or settings.data_dir / "downloads"
    require_writable(settings.data_dir, "--data_dir")
    require_writable(temp_dir, "--temp_dir")
    return PrepareRequest(
        datasets=[name for name, is_selected in selection.items() if is_selected],
        optional=[name for name in selection if not getattr(settings, name)],
        raw_dir=InputOptions().locate(settings.raw_dir) if settings.raw_dir else None,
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
        imagenet_labels=settings.imagenet_labels,
        mirror=settings.mirror,
        checksums=settings.checksums,
        skip_download=settings.skip_download,
        threads=settings.num_decompression_threads,
    )
