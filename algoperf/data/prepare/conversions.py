"""The data sets that `algoperf data prepare` converts to tables."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from absl import logging

from algoperf.data.datasets.finewebedu import TRAIN_BLOCKS
from algoperf.data.datasets.librispeech import UTTERANCES
from algoperf.data.formats.tables import FilePart
from algoperf.data.prepare import (
    criteo,
    fastmri,
    finewebedu,
    finewebedu_documents,
    librispeech,
    ogbg,
    wmt,
)
from algoperf.data.prepare.tables import Entries, Unit


@dataclass(frozen=True, kw_only=True)
class Conversion:
    package: str  # That reads the raw format.
    find: Callable[..., list[Unit]]  # What a folder has of the raw files.
    of_archives: Callable[..., list[Unit]] | None = None  # Those of files.toml.
    tool: str = ""  # A group of files.toml. Those two are also given the paths of its files.
    then: Callable[[Sequence[FilePart]], list[Unit]] | None = None  # A second stage.
    rows: Mapping[str, int] = field(default_factory=dict)  # The published count of each split.
    check: Callable[[Entries], None] = lambda splits: None
    unofficial: Callable[[Sequence[Path]], list[str]] = lambda files: []  # Beyond their counts.
    advice: str = ""  # Where there is no public address.

    def inspect(self, splits: Entries) -> None:
        self.check(splits)
        for split, published in self.rows.items():
            if (rows := sum(part["rows"] for part in splits[split])) != published:
                message = "The %s split has %s rows, not the published %s. Runs will be unofficial."
                logging.warning(message, split, f"{rows:,}", f"{published:,}")


CONVERSIONS = {
    "criteo1tb": Conversion(
        package="pyarrow",
        find=criteo.find,
        rows=criteo.ROWS,
        advice="Get day_0.gz to day_23.gz from Criteo, and put them there",
    ),
    "fastmri": Conversion(
        package="h5py",
        find=fastmri.find,
        of_archives=lambda paths: list(map(fastmri.of_archive, fastmri.ARCHIVES, paths)),
        rows=fastmri.ROWS,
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
        rows=UTTERANCES,
        check=librispeech.check,
    ),
    "ogbg": Conversion(
        package="pyarrow", find=ogbg.find, of_archives=lambda paths: [ogbg.of_archive(*paths)]
    ),
    "wmt": Conversion(
        package="sentencepiece", find=wmt.find, of_archives=wmt.of_archives, rows=wmt.ROWS
    ),
    "finewebedu": Conversion(
        package="pyarrow",
        find=finewebedu_documents.find,
        of_archives=finewebedu_documents.of_texts,
        tool="gpt2",
        then=finewebedu.into_blocks,
        rows={"train": TRAIN_BLOCKS},
        unofficial=finewebedu_documents.departures,
    ),
}
