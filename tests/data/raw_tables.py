"""Small synthetic raw files in the published formats, and plain readers to compare with."""

import gzip
import io
import tarfile
import zipfile

import h5py
import numpy as np

from algoperf.cli.main import main
from algoperf.data.pipeline.stream import Stream
from algoperf.data.pipeline.worker_pool import WorkerPool

NAMES = ("criteo1tb", "fastmri", "ogbg")


def prepare(name, raw_dir, data_dir):
    assert (
        main(["data", "prepare", f"--{name}", f"--raw_dir={raw_dir}", f"--data_dir={data_dir}"])
        == 0
    )
    return data_dir


def batches(stream: Stream, count):
    blocks = stream.blocks(WorkerPool(0))
    return [
        {k: a[0] for k, a in block.items()} for _, block in zip(range(count), blocks, strict=False)
    ]


def click_lines(count, first=0):
    """Returns lines of Criteo whose first feature is the line's number, counted from `first`."""
    generator = np.random.default_rng(first)
    lines = []
    for number in range(first, first + count):
        fields = [
            *generator.integers(-2, 99, 12),
            *map("{:08x}".format, generator.integers(0, 2**32, 26)),
        ]
        fields = ["" if generator.random() < 0.1 else field for field in fields]
        lines.append("\t".join(map(str, [generator.integers(2), number, *fields])) + "\n")
    return lines


def line_numbers(inputs):
    return np.rint(np.expm1(inputs[..., 0].astype(float))).astype(int).tolist()


def write_criteo(folder):
    """Writes days 0 to 2 with the lines 0 to 89, and day 23 with the lines 1000 to 1044."""
    folder.mkdir(parents=True)
    (folder / "day_0.gz").write_bytes(gzip.compress("".join(click_lines(30)).encode()))
    (folder / "day_1").write_text("".join(click_lines(30, 30)))
    (folder / "day_2_00").write_text("".join(click_lines(20, 60)))
    (folder / "day_2_01").write_text("".join(click_lines(10, 80)))
    (folder / "day_23").write_text("".join(click_lines(45, 1000)))
    return folder


def write_volume(path, kspace, targets, peak=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["kspace"] = kspace.astype(np.complex64)
        file["reconstruction_esc"] = targets.astype(np.float32)
        if peak is not None:
            file.attrs["max"] = peak


def write_fastmri(folder, size=32, slices=5, volumes=4):
    """Writes smooth images at the scanner's scale. Each volume has its own width and `max`."""
    generator = np.random.default_rng(0)
    for split, number in ((s, n) for s in ("train", "val") for n in range(volumes)):
        shape = (slices, 2 * size, size + size // 8 + number)
        images = 1e-6 * np.abs(generator.normal(size=shape).cumsum(1).cumsum(2))
        kspace = np.fft.fftshift(
            np.fft.fft2(np.fft.ifftshift(images, (1, 2)), norm="ortho"), (1, 2)
        )
        top, left = size // 2, (shape[2] - size) // 2
        targets = images[:, top : top + size, left : left + size]
        path = folder / f"knee_singlecoil_{split}" / f"file{number:03}.h5"
        write_volume(path, kspace, targets, targets.max())
    return folder


def tar_xz(folder):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:xz", preset=0) as archive:
        for path in sorted(folder.iterdir(), reverse=True):
            archive.add(path, f"{folder.name.removeprefix('knee_')}/{path.name}")
    return packed.getvalue()


def molecules(count=100, tasks=128):
    """Returns chains of atoms, where each atom's first feature is the number of its graph."""
    generator = np.random.default_rng(0)
    graphs = []
    for number, atoms in enumerate(generator.integers(1, 45, count).tolist()):
        features = generator.integers(0, 5, (atoms, 9))
        features[:, 0] = number
        labels = generator.integers(0, 3, tasks).tolist()
        graph = {
            "node_feat": features.tolist(),
            "edge_index": [[atom, atom + 1] for atom in range(atoms - 1)],
            "edge_feat": generator.integers(0, 4, (atoms - 1, 3)).tolist(),
            "labels": [None if label == 2 else label for label in labels],
        }
        graphs.append(graph)
    return graphs


def write_ogbg(folder, graphs=None, splits=None):
    graphs = graphs or molecules()
    splits = splits or {"train": range(60), "valid": range(60, 80), "test": range(80, 100)}
    tables = {
        "raw/num-node-list": [[len(g["node_feat"])] for g in graphs],
        "raw/num-edge-list": [[len(g["edge_feat"])] for g in graphs],
        "raw/node-feat": [row for g in graphs for row in g["node_feat"]],
        "raw/edge-feat": [row for g in graphs for row in g["edge_feat"]],
        "raw/edge": [row for g in graphs for row in g["edge_index"]],
        "raw/graph-label": [["" if y is None else float(y) for y in g["labels"]] for g in graphs],
        **{f"split/scaffold/{name}": [[n] for n in indices] for name, indices in splits.items()},
    }
    for name, rows in tables.items():
        (path := folder / f"{name}.csv.gz").parent.mkdir(parents=True, exist_ok=True)
        lines = "".join(",".join(map(str, row)) + "\n" for row in rows)
        path.write_bytes(gzip.compress(lines.encode(), mtime=0))
    return folder


def zipped(folder):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for path in sorted(folder.rglob("*.gz")):
            archive.write(path, f"pcba/{path.relative_to(folder)}")
    return packed.getvalue()


def graph_numbers(batch):
    """Returns the numbers of the graphs, other than padding, in a batch of `molecules`."""
    first_nodes = np.cumsum(batch["inputs/n_node"]) - batch["inputs/n_node"]
    return batch["inputs/nodes"][first_nodes[batch["weights"].any(axis=1)], 0].astype(int).tolist()


WRITERS = {"criteo1tb": write_criteo, "fastmri": write_fastmri, "ogbg": write_ogbg}


def write_miniature(name, folder):
    """Writes the raw files from which tests/formats/tables_1 was prepared."""
    if name == "fastmri":
        return write_fastmri(folder, size=8, slices=1, volumes=2)
    if name == "ogbg":
        return write_ogbg(folder, molecules(4, 3), {"train": [0, 1], "valid": [2], "test": [3]})
    folder.mkdir()
    for day in (0, 23):
        (folder / f"day_{day}").write_text("".join(click_lines(3, day)))
    return folder
