import tarfile

import pytest

from tests import real_data


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Returns a folder with MLCommons' runs of the baseline, in v05/ and v06/."""
    folder = tmp_path_factory.mktemp("baseline_curves")
    with tarfile.open(real_data.real_sample("baseline-curves") / "nadamw-baseline.tar.xz") as runs:
        runs.extractall(folder, filter="data")
    return folder


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
