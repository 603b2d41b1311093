import json
import tarfile

import pytest

from tests import support

FOLDER = support.REAL_DATA / "leaderboard-logs"


@pytest.fixture(scope="session")
def expected():
    if not FOLDER.is_dir():
        pytest.skip(f"the published logs are not at {FOLDER}; see docs/development.md")
    return json.loads((FOLDER / "expected.json").read_text())


@pytest.fixture(scope="session")
def archive(expected, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    with tarfile.open(FOLDER / "v05-external.tar.xz") as packed:
        packed.extractall(folder, filter="data")
    return folder / "external_tuning"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
