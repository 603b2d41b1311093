import pytest

from algoperf.data.layouts.classes import imagenet_synsets
from tests import support
from tests.data.layouts import writers


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """Class folders of three synsets that are not ImageNet's first, and so are numbered afresh."""
    synsets = [imagenet_synsets()[label] for label in (4, 30, 999)]
    return writers.class_folders(tmp_path_factory.mktemp("original"), synsets)


@pytest.fixture
def splits(original):
    return writers.samples(original)


@pytest.fixture
def raw(tmp_path):
    return tmp_path / "my raw $files"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def prepare(capsys, raw, out):
    """Converts `raw` into `out`, with no network."""
    flags = ["--imagenet", "--skip_download", f"--raw_dir={raw}", f"--data_dir={out}"]
    return lambda *more, expect=0: support.command(
        capsys, "data", "prepare", *flags, *more, expect=expect
    )
