import pytest

from tests.speech import raw
from tests.tables.raw import prepare


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return raw.write_folders(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def spoken(corpus, tmp_path_factory):
    """A --data_dir."""
    return prepare("librispeech", corpus, tmp_path_factory.mktemp("spoken"))


@pytest.fixture(scope="session")
def real_speech(tmp_path_factory):
    folder = raw.write_real(tmp_path_factory.mktemp("real_speech"))
    return prepare("librispeech", folder, folder)
