"""Holds the choices that the flags of `algoperf data prepare` make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from algoperf.storage.paths import Location


@dataclass(frozen=True, kw_only=True)
class PrepareRequest:
    """What the user asked `algoperf data prepare` to do."""

    datasets: Sequence[str]
    optional: Sequence[str]  # These data sets are skipped if their raw files are not found.
    raw_dir: Location | None  # Only ImageNet's raw files may be in a bucket.
    data_dir: Path
    temp_dir: Path
    as_records: bool
    sources: Mapping[str, str | None]  # Maps a published file name to the user's link or path.
    imagenet_labels: Path | None
    mirror: str | None
    checksums: Path | None
    skip_download: bool
    threads: int

    @property
    def imagenet_dir(self) -> Path:
        """Returns the folder in which the reference's set-up puts the chosen layout of ImageNet."""
        return self.data_dir / "imagenet" / ("jax" if self.as_records else "pytorch")
