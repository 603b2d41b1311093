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
    from_archives: Callable[..., list[Unit]] | None = None  # Those of files.toml.
    tokenizer_group: str = (
        ""  # A group of files.toml. Those two are also given the paths of its files.
    )
    second_stage: Callable[[Sequence[FilePart]], list[Unit]] | None = None  # A second stage.
    rows: Mapping[str, int] = field(default_factory=dict)  # The published count of each split.
    check: Callable[[Entries], None] = lambda splits: None
    unofficial: Callable[[Sequence[Path]], list[str]] = lambda files: []  # Beyond their counts.
    advice: str = ""  # Where there is no public address.

    def inspect(self, splits: Entries) -> None:
        self.check(splits)
        for split, published_rows in self.rows.items():
            if (rows := sum(part["rows"] for part in splits[split])) != published_rows:
                message = "The %s split has %s rows, not the published %s. Runs will be unofficial."
                logging.warning(message, split, f"{rows:,}", f"{published_rows:,}")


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
        from_archives=lambda paths: list(map(fastmri.from_archive, fastmri.ARCHIVES, paths)),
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
        from_archives=librispeech.from_archives,
        rows=UTTERANCES,
        check=librispeech.check,
    ),
    "ogbg": Conversion(
        package="pyarrow", find=ogbg.find, from_archives=lambda paths: [ogbg.from_archive(*paths)]
    ),
    "wmt": Conversion(
        package="sentencepiece", find=wmt.find, from_archives=wmt.from_archives, rows=wmt.ROWS
    ),
    "finewebedu": Conversion(
        package="pyarrow",
        find=finewebedu_documents.find,
        from_archives=finewebedu_documents.from_texts,
        tokenizer_group="gpt2",
        second_stage=finewebedu.into_blocks,
        rows={"train": TRAIN_BLOCKS},
        unofficial=finewebedu_documents.unofficial_reasons,
    ),
}
