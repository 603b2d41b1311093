"""The data sets that `algoperf data prepare` converts to tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from algoperf.data.prepare import criteo, documents, fastmri, finewebedu, librispeech, ogbg, wmt
from algoperf.data.prepare.tables import Entries, Unit
from algoperf.data.tables import FilePart


@dataclass(frozen=True, kw_only=True)
class Conversion:
    package: str  # That reads the raw format.
    find: Callable[..., list[Unit]]  # What a folder has of the raw files.
    of_archives: Callable[..., list[Unit]] | None = None  # Those of files.toml.
    tool: str = ""  # A group of files.toml. Those two are also given the paths of its files.
    then: Callable[[Sequence[FilePart]], list[Unit]] | None = None  # A second stage.
    check: Callable[[Entries], None] = lambda splits: None
    unofficial: Callable[[Sequence[Path]], list[str]] = lambda files: []  # Beyond their counts.
    advice: str = ""  # Where there is no public address.


CONVERSIONS = {
    "criteo1tb": Conversion(
        package="pyarrow",
        find=criteo.find,
        check=criteo.check,
        advice="Get day_0.gz to day_23.gz from Criteo, and put them there",
    ),
    "fastmri": Conversion(
        package="h5py",
        find=fastmri.find,
        of_archives=lambda paths: list(map(fastmri.of_archive, fastmri.ARCHIVES, paths)),
        check=fastmri.check,
        advice=(
            "Give your links from fastmri.med.nyu.edu in --fastmri_knee_singlecoil_train_url and "
            "--fastmri_knee_singlecoil_val_url, or put the two archives there"
        ),
    ),
    "librispeech": Conversion(
        package="soundfile",
        find=librispeech.find,
        of_archives=librispeech.of_archives,
        check=librispeech.check,
    ),
    "ogbg": Conversion(
        package="pyarrow", find=ogbg.find, of_archives=lambda paths: [ogbg.of_archive(*paths)]
    ),
    "wmt": Conversion(
        package="sentencepiece", find=wmt.find, of_archives=wmt.of_archives, check=wmt.check
    ),
    "finewebedu": Conversion(
        package="pyarrow",
        find=documents.find,
        of_archives=documents.of_texts,
        tool="gpt2",
        then=finewebedu.into_blocks,
        check=finewebedu.check,
        unofficial=documents.departures,
    ),
}
