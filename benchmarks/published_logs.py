"""Unpacks and scores MLCommons' published logs, which are among the real sample data."""

import tarfile
import tempfile
from pathlib import Path
from typing import Any

from algoperf import scoring
from benchmarks.common import REAL_DATA, exit_without_data

# Each is an archive, and the folder in it to score.
LEADERBOARD_05 = "leaderboard-logs/v05-external.tar.xz", "external_tuning"
BASELINE_05 = LEADERBOARD_05[0], "external_tuning/baseline"
BASELINE_06 = "baseline-curves/nadamw-baseline.tar.xz", "v06/baseline"


def board_of(archive: str, folder: str, **options: Any) -> scoring.Board:
    """Returns the leaderboard of a folder in an archive. `options` are those of `scoring.score`."""
    if not (path := REAL_DATA / archive).is_file():
        exit_without_data(path)
    with tarfile.open(path) as packed, tempfile.TemporaryDirectory() as root:
        members = (member for member in packed if f"{folder}/" in member.name)
        packed.extractall(root, members, filter="data")
        return scoring.score(Path(root, folder), **options)
