"""Converts OGB's molecules, from its CSV files or from tensorflow-datasets' records."""

import functools
import hashlib
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from algoperf.data.datasets import ogbg
from algoperf.data.datasets.ogbg import ATOM_FEATURES, BOND_FEATURES, MISSING, SPLITS, TASKS
from algoperf.data.formats import tfds, tfrecord
from algoperf.data.prepare import delimited_text
from algoperf.data.prepare.common import Advance, parse_shards, shard_files
from algoperf.data.prepare.tables import NewPart, Unit
from algoperf.data.source import Arrays
from algoperf.errors import UsageError

ARCHIVE = "pcba.zip"

_Folder: TypeAlias = Path | zipfile.Path

_DTYPES = {
    "counts": np.int32,
    "labels": np.int8,
    "atoms": np.uint8,
    "bonds": np.uint8,
    "bond_ends": np.int32,
}
_SPLIT_FILES = dict(zip(SPLITS, ("train", "valid", "test"), strict=True))
_FEATURE, _INDEX = delimited_text.whole_numbers(0, 255), delimited_text.whole_numbers(0, 2**31 - 1)


def find(folder: Path) -> list[Unit]:
    """Returns one unit of work for OGB's CSV files, its archive or TFDS records, or else []."""
    for candidate in (folder, folder / "pcba", folder / "ogbg_molpcba"):
        if any(candidate.glob("raw/*-feat.csv*")):
            files = sorted(path for path in candidate.glob("[rs]*/**/*.csv*") if path.is_file())
            return [_unit(files, 25, functools.partial(_read_csv, candidate))]
    if (folder / ARCHIVE).is_file():
        return [from_archive(folder / ARCHIVE)]
    if dataset := tfds.find(folder, "ogbg_molpcba"):
        shards = {split: shard_files(dataset, split) for split in SPLITS}
        files = [path for split_shards in shards.values() for path in split_shards]
        return [
            _unit(
                files,
                1,
                lambda: {
                    split: _read_records(split_shards) for split, split_shards in shards.items()
                },
            )
        ]
    return []


def from_archive(path: Path) -> Unit:
    """Returns the unit of work that reads the CSV files straight from the zip archive."""

    def read() -> dict[str, Arrays]:
        try:
            with zipfile.ZipFile(path) as archive:
                top = zipfile.Path(archive)
                folders = (folder for folder in (top, *top.iterdir()) if (folder / "raw/").exists())
                return _read_csv(next(folders, top))
        # zipfile raises the last three for a header with a wrong method, flag, name or offset.
        except (zipfile.BadZipFile, RuntimeError, UnicodeError, OSError) as error:
            raise UsageError(
                f"{path} is cut off or damaged: {error}. Delete it, and get it again."
            ) from None

    return _unit([path], 25, read)


def stored_order(split: str, indices: np.ndarray) -> np.ndarray:
    """Returns a split's graph indices in the order in which tensorflow-datasets stores them.

    The order matters because it decides which graphs the published results were scored on.
    """

    def key(index: int) -> bytes:
        return hashlib.md5(f"{split}{index}".encode(), usedforsecurity=False).digest()

    return np.array(sorted(indices.tolist(), key=key))


def _unit(files: Sequence[Path], growth: float, read: Callable[[], dict[str, Arrays]]) -> Unit:
    def convert(advance: Advance) -> Iterator[NewPart]:
        for split, arrays in read().items():
            yield NewPart(
                split,
                "graphs",
                ((name, arrays[name].astype(dtype)) for name, dtype in _DTYPES.items()),
            )
        advance(sum(path.stat().st_size for path in files))

    return Unit(name="graphs", files=files, growth=growth, convert=convert)


def _labels(values: np.ndarray) -> np.ndarray:
    """Converts labels of 0, 1 or NaN to int8, where NaN becomes MISSING."""
    if not (np.isnan(values) | (values == 0) | (values == 1)).all():
        raise ValueError("a label is not 0, 1 or missing")
    return np.nan_to_num(values, nan=MISSING).astype(np.int8)


_LABEL = delimited_text.ColumnType(
    "float32", "0, 1 or missing", lambda column: _labels(column.to_numpy(zero_copy_only=False))
)


def _read_csv(folder: _Folder) -> dict[str, Arrays]:
    """Returns the arrays of each split from OGB's CSV files, and checks that the files agree."""

    def file(name: str) -> _Folder:
        for path in (folder / f"{name}.csv.gz", folder / f"{name}.csv"):
            if path.is_file():
                return path
        raise UsageError(f"{folder} lacks {name}.csv.gz. Restore it.")

    def read(
        name: str, column_types: list[delimited_text.ColumnType], rows: int | None = None
    ) -> np.ndarray:
        with (path := file(name)).open("rb") as stream:
            blocks = delimited_text.read_columns(
                stream, path, delimited_text.TextFormat(",", column_types, ("", "nan", "NaN"))
            )
            table = np.concatenate(
                [np.empty((0, len(column_types)), np.int8), *map(np.transpose, blocks)]
            )
        has_right_length = len(table) > 0 if rows is None else len(table) == rows
        if not has_right_length:
            expectation = (
                "it must not be empty" if rows is None else f"the other files call for {rows:,}"
            )
            raise UsageError(f"{path} has {len(table):,} lines, but {expectation}. Get it again.")
        return table

    with file("raw/graph-label").open("rb") as stream:
        head = next(delimited_text.blocks(stream, file("raw/graph-label")))
        tasks = min(head.lstrip(b"\r\n").partition(b"\n")[0].count(b",") + 1, TASKS)
    atoms = read("raw/num-node-list", [_INDEX])
    bonds = read("raw/num-edge-list", [_INDEX], len(atoms))
    arrays = {
        "counts": np.hstack([atoms, bonds]),
        "labels": read("raw/graph-label", [_LABEL] * tasks, len(atoms)),
        "atoms": read("raw/node-feat", [_FEATURE] * ATOM_FEATURES, int(atoms.sum())),
        "bonds": read("raw/edge-feat", [_FEATURE] * BOND_FEATURES, int(bonds.sum())),
        "bond_ends": read("raw/edge", [_INDEX] * 2, int(bonds.sum())),
    }
    is_dangling = arrays["bond_ends"].max(axis=1) >= atoms.repeat(bonds.ravel())
    if is_dangling.any():
        line = np.argmax(is_dangling) + 1
        raise UsageError(
            f"{file('raw/edge')}, line {line:,}: its graph has no such atom. Get the file again."
        )

    splits, uses = {}, np.zeros(len(atoms), int)
    for split, stem in _SPLIT_FILES.items():
        name = f"split/scaffold/{stem}"
        indices = read(name, [delimited_text.whole_numbers(0, len(atoms) - 1)]).ravel()
        uses += np.bincount(indices, minlength=len(uses))
        if (is_repeated := uses[indices] > 1).any():
            line = np.flatnonzero(is_repeated)[-1] + 1
            raise UsageError(
                f"{file(name)}, line {line:,}: that graph is in the splits twice. Get the "
                "split files again."
            )
        splits[split] = ogbg.reordered(arrays, stored_order(split, indices))
    return splits


def _read_records(shards: dict[Path, int]) -> Arrays:
    """Returns the arrays of one split from its TFDS shards."""
    graphs = parse_shards(shards, _graph)
    return {name: np.concatenate([graph[name] for graph in graphs]) for name in _DTYPES}


def _graph(example: tfrecord.Example) -> Arrays:
    """Returns the arrays of the one graph in a TFDS example."""
    (atoms,), (bonds,) = example.integers("num_nodes"), example.integers("num_edges")
    ends = np.array(example.integers("edge_index"), np.int64).reshape(bonds, 2)
    features = {
        "atoms": example.floats("node_feat").reshape(atoms, ATOM_FEATURES),
        "bonds": example.floats("edge_feat").reshape(bonds, BOND_FEATURES),
    }
    as_uint8 = {name: values.astype(np.uint8) for name, values in features.items()}
    has_bad_feature = any((as_uint8[name] != features[name]).any() for name in features)
    if has_bad_feature or ((ends < 0) | (ends >= atoms)).any():
        raise ValueError("a feature is no whole number up to 255, or a bond has no such atom")
    labels = _labels(example.floats("labels").reshape(1, TASKS))
    return as_uint8 | {"counts": np.array([[atoms, bonds]]), "labels": labels, "bond_ends": ends}
