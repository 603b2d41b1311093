"""Reads Criteo's click logs in their prepared form."""

import numpy as np

from algoperf.data.formats.tables import MemoryPart, RowTable, open_prepared
from algoperf.data.options import DataOptions
from algoperf.data.pipeline import rng
from algoperf.data.source import Arrays, Splits
from algoperf.errors import UsageError

NUMBERS, CATEGORIES = 13, 26
COLUMNS = 1 + NUMBERS + CATEGORIES
TRAIN_ROWS, TEST_ROWS, VALIDATION_ROWS = 4_195_197_692, 95_000_000, 83_274_637
# The ids of each categorical feature lie below its count here.
ID_COUNTS = (
    *(39884406, 39043, 17289, 7420, 20263, 3, 7120, 1543, 63, 38532951, 2953546, 403346, 10),
    *(2208, 11938, 155, 4, 976, 14, 39979771, 25641295, 39664984, 585935, 12972, 108, 36),
)

_FAKE_ROWS = 1 << 16


class CriteoSource(RowTable):
    """Criteo's examples. A part has one float32 array, `rows`: the label, then the features."""

    fields = {  # noqa: RUF012
        "inputs": ((COLUMNS - 1,), np.dtype(np.float32)),
        "targets": ((), np.dtype(np.float32)),
    }

    def load(self, arrays: Arrays, rows: slice, seeds: np.ndarray | None, out: Arrays) -> None:
        out["inputs"][:] = arrays["rows"][rows, 1:]
        out["targets"][:] = arrays["rows"][rows, 0]


def open_criteo(data: DataOptions) -> Splits:
    """Opens the splits. The last day's first rows are the test split, and the rest validation."""
    prepared = open_prepared(data, "criteo1tb", {"train": {"rows"}, "last_day": {"rows"}})
    last_day = CriteoSource(prepared.splits["last_day"])
    if (count := len(last_day)) < 2:
        raise UsageError(
            f"{prepared.folder} has 1 row of day 23, too few for validation and test. Prepare the "
            "data again with more of that day."
        )
    # If only a sample of the last day is present, it is divided in the same proportion.
    cut = TEST_ROWS if count > TEST_ROWS else count * TEST_ROWS // (TEST_ROWS + VALIDATION_ROWS)
    train = CriteoSource(prepared.splits["train"])
    return prepared.as_splits(train, last_day.section(cut, count), last_day.section(0, cut))


def fake_criteo(split: str, count: int) -> CriteoSource:
    """Returns a source of `count` random rows, for --fake_data."""
    distinct = min(count, _FAKE_ROWS)
    seeds = rng.hashes(rng.derive_seed("fake", split), np.arange(distinct))
    rows = np.floor(rng.uniforms(seeds, COLUMNS) * (2, *[8] * NUMBERS, *ID_COUNTS))
    part = MemoryPart(distinct, {"rows": rows.astype(np.float32)})
    return CriteoSource([part]).repeated_to(count)
