"""`algoperf data prepare`, on miniature archives from a loopback server."""

import gzip
import io
import os
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pytest

from algoperf.data.prepare import recipes
from tests import support
from tests.data import raw_speech, raw_tables, raw_text
from tests.data.prepare import sites
from tests.support import command, contents, labelled_crops, opened

TRAIN, VAL = f"/imagenet/{recipes.TRAIN_TAR}", f"/imagenet/{recipes.VAL_TAR}"
LABELS, V2 = f"/imagenet_labels/{recipes.LABELS}", f"/imagenet_v2/{recipes.V2_TAR}"


def tar(files):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):
                entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return packed.getvalue()


@pytest.fixture(scope="module")
def published(imagenet, tmp_path_factory):
    small = tmp_path_factory.mktemp("small")
    for name, prefix in ((n, p) for n in ("mnist", "fashion_mnist") for p in ("train", "t10k")):
        support.write_idx(small / name, prefix, 60)
    files = {f"/{name}": content for name, content in contents(small).items()}
    support.write_binary_cifar(small / "cifar" / "cifar-10-batches-bin")
    files |= raw_text.published()
    validation = list(contents(imagenet / "val").items())[::-1]
    spoken = raw_speech.archives(raw_speech.write_folders(small / "spoken"))
    return files | {
        "/cifar/cifar-10-binary.tar.gz": gzip.compress(tar(contents(small / "cifar"))),
        "/ogbg/pcba.zip": raw_tables.zipped(raw_tables.write_ogbg(small / "pcba")),
        **{f"/librispeech/{name}": content for name, content in spoken.items()},
        TRAIN: tar({f"{c.name}.tar": tar(contents(c)) for c in (imagenet / "train").iterdir()}),
        VAL: tar({f"val_{n:08}.JPEG": content for n, (_, content) in enumerate(validation)}),
        LABELS: "".join(f"{name.split('/')[0]}\r\n" for name, _ in validation).encode("utf-8-sig"),
        V2: gzip.compress(
            tar({f"{support.V2}/{n}": c for n, c in contents(imagenet / support.V2).items()})
        ),
    }


@pytest.fixture
def site(published, tmp_path, capsys):
    with sites.serving() as server:
        server.files, server.data = dict(published), tmp_path / "data"
        flags = ["data", "prepare", "--data_dir", server.data, "--mirror", server.url]
        server.prepare = lambda *more, expect=0: command(capsys, *flags, *more, expect=expect)
        yield server
    assert set(os.listdir(tmp_path)) <= {"data", "sums"}


@pytest.mark.parametrize("layout", ["pytorch", "jax"])
def test_everything_is_prepared_where_a_run_finds_it(site, imagenet, layout):
    assert "not the published file" in site.prepare("--all", f"--framework={layout}").err
    prepared, original = (
        opened("imagenet_resnet", f) for f in (site.data / "imagenet" / layout, imagenet)
    )
    for split in ("train", "validation", "test"):
        assert labelled_crops(prepared.whole[split]) == labelled_crops(original.whole[split])
    assert prepared.facts["layout"] == {"pytorch": "class folders", "jax": "TFDS records"}[layout]
    names = ("mnist", "fashion_mnist", "cifar", "imagenet_vit", "ogbg")
    assert [len(opened(name, site.data).whole["test"]) for name in names] == [60, 60, 8, 6, 20]
    assert len(opened("librispeech_conformer", site.data).whole["train"]) == 21
    assert [len(opened(name, site.data).whole["validation"]) for name in raw_text.NAMES] == [11, 4]

    before, site.is_down = contents(site.data), True
    site.prepare("--all", f"--framework={layout}")
    assert contents(site.data) == before


def test_all_downloads_what_is_public_and_not_among_the_raw_files(site, tmp_path):
    site.prepare("--all", f"--raw_dir={tmp_path}")
    assert len(opened("ogbg", site.data).whole["test"]) == 20


def test_unpacking_that_was_killed_is_not_taken_for_data_and_is_finished_later(site):
    site.prepare("--imagenet")
    before, root = contents(site.data), site.data / "imagenet" / "pytorch"
    draft = (root / "train").rename(root / ".train.draft")
    shutil.rmtree(draft / "n01484850")
    (draft / "n01443537" / "1.JPEG").write_bytes(b"\xff")
    with pytest.raises(Exception, match="no train/ folder"):
        opened("imagenet_resnet", root)
    site.prepare("--imagenet", "--skip_download")
    assert contents(site.data) == before


def test_a_flat_folder_in_the_way_is_not_called_ready(site):
    support.write(site.data / "imagenet/pytorch/val/1.JPEG", "")
    assert "Move it away" in site.prepare("--imagenet", expect=2).err


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        (TRAIN, tar({"n01.tar": tar({"../../../../x.JPEG": b"x"})}), "unsafe name"),
        (TRAIN, tar({"../n01.tar": tar({"x.JPEG": b"x"})}), "unsafe name"),
        (VAL, tar({"/tmp/x.JPEG": b"x"}), "unsafe name"),
        (VAL, tar({"x.JPEG": "../elsewhere"}), "is a link"),
        (VAL, tar({"a.JPEG": bytes(512), "b.JPEG": b"x"})[:1024], "cut short"),
        (VAL, b"\0\0 is no tar file", "not a whole tar"),
        (LABELS, b"n01440764\n", "labels for 1 images"),
        (LABELS, b"../..\n" * 21, "is no class"),
        (V2, gzip.compress(bytes(50_000_000)), "expands more than"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_a_bad_archive_is_refused_and_nothing_is_written_outside(site, name, content, complaint):
    site.files[name] = content
    assert complaint in site.prepare("--imagenet", expect=2).err
    assert not list(site.data.rglob("x.JPEG"))


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ([], "Name a data set"),
        (["--mnist", "--skip_download"], "Drop --skip_download"),
        (["--mnist", "--imagenet", "--mirror="], "your link from image-net.org"),
    ],
)
def test_a_mistake_is_reported_first(site, flags, advice):
    assert advice in site.prepare(*flags, expect=2).err
    assert not site.data.exists()


def test_the_references_script_takes_tar_files_that_are_already_there(site, published, imagenet):
    for name in (TRAIN, VAL):
        (folder := site.data / "imagenet" / "jax").mkdir(parents=True, exist_ok=True)
        (folder / name.rpartition("/")[2]).write_bytes(published[name])
    synsets = published[LABELS].decode("utf-8-sig").split()
    rows = (f"val_{n:08},{synset} 1 2 3 4" for n, synset in reversed(list(enumerate(synsets))))
    labels = support.write(site.data / "solution.csv", "\n".join(["ImageId,Prediction", *rows]))
    flags = (
        "--imagenet --noimagenet_v2 --framework jax --skip_download --interactive_deletion=False"
    )
    script = [sys.executable, support.ROOT / "datasets" / "dataset_setup.py", *flags.split()]
    subprocess.run([*script, "--data_dir", site.data, "--imagenet_val_labels", labels], check=True)
    prepared, original = (
        opened("imagenet_resnet", f).whole["validation"] for f in (folder, imagenet)
    )
    np.testing.assert_equal(labelled_crops(prepared), labelled_crops(original))
