import pytest

from tests.suites.common import Bench


@pytest.fixture
def bench(tmp_path, capsys):
    return Bench(tmp_path, capsys)
