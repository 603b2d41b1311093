import pytest

from tests import support
from tests.tables import raw


@pytest.fixture(scope="session")
def raw_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw")
    for name, write in raw.WRITERS.items():
        write(folder / name)
    return folder


@pytest.fixture(scope="session")
def prepared(raw_dir, tmp_path_factory):
    """A --data_dir for all three."""
    folder = tmp_path_factory.mktemp("prepared")
    for name in raw.NAMES:
        raw.prepare(name, raw_dir, folder)
    return folder


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """The same from the real samples, where Criteo's last 60 rows stand for day 23."""
    molecules, clicks = map(support.real_sample, ("ogbg-molbace-sample", "criteo-sample"))
    lines = (clicks / "sample.tsv").read_text().splitlines(keepends=True)
    folder = tmp_path_factory.mktemp("real")
    support.write(folder / "day_0", "".join(lines[:140]))
    support.write(folder / "day_23", "".join(lines[140:]))
    return raw.prepare("ogbg", molecules, raw.prepare("criteo1tb", folder, folder))
