import pytest

from algoperf.cli.main import main


@pytest.fixture(scope="session")
def packed(imagenet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    assert (
        main(["data", "pack", f"--data_dir={imagenet}", f"--output_dir={folder}", "--num_shards=4"])
        == 0
    )
    return folder
