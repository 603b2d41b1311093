import json
import tarfile

import pytest

from tests import real_data


@pytest.fixture(scope="session")
def expected():
    folder = real_data.real_sample("leaderboard-logs")
    return json.loads((folder / "expected.json").read_text())


@pytest.fixture(scope="session")
def archive(expected, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    with tarfile.open(real_data.real_sample("leaderboard-logs") / "v05-external.tar.xz") as packed:
        packed.extractall(folder, filter="data")
    return folder / "external_tuning"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
