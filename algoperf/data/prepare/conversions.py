"""Lists the data sets that `algoperf data prepare` converts to tables, and how each is done."""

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
    """Describes how one data set's raw files are found, converted to tables and checked."""

    # This package must be installed to read the raw format.
    package: str
    # Returns the units of work for the raw files in a folder, or [] if it has none.
    find: Callable[..., list[Unit]]
    # Returns the units of work for the downloaded files that files.toml lists.
    from_archives: Callable[..., list[Unit]] | None = None
    # Names the group in files.toml whose paths are also passed to `find` and `from_archives`.
    tokenizer_group: str = ""
    # Makes the final units from the parts that the first units wrote, if there are two stages.
    second_stage: Callable[[Sequence[FilePart]], list[Unit]] | None = None
    # Gives the published number of rows in each split.
    rows: Mapping[str, int] = field(default_factory=dict)
    # Raises a UsageError if the converted splits cannot be used.
    check: Callable[[Entries], None] = lambda splits: None
    # Returns any reasons, other than row counts, why runs on these raw files are unofficial.
    unofficial: Callable[[Sequence[Path]], list[str]] = lambda files: []
    # Tells the user how to get the raw files, if they have no public address.
    advice: str = ""

    def inspect(self, splits: Entries) -> None:
        """Checks the converted splits, and warns if a split's size is not the published one."""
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
