"""The wheel, built from the sdist, has all that a run needs."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    return build_and_unpack(tmp_path_factory.mktemp("wheel"))


def build_and_unpack(folder, **environment):
    litter = shutil.ignore_patterns(
        ".*", "__pycache__", "*.egg-info", "experiments", "build", "*.so"
    )
    source = shutil.copytree(ROOT, folder / "source", ignore=litter)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source]
    subprocess.run(build, check=True, capture_output=True, env=os.environ | environment)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def files_in(folder):
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix() for path in paths if path.is_file()}


def test_the_wheel_has_every_file_and_only_its_two_top_level_names(unpacked):
    algorithms = {f"_algorithms/{name}" for name in files_in(ROOT / "algorithms")}
    assert files_in(unpacked / "algoperf") == files_in(ROOT / "algoperf") | algorithms
    names = {path.name for path in unpacked.iterdir() if path.suffix != ".dist-info"}
    assert names == {"algoperf", "algorithmic_efficiency"}


def test_a_built_in_algorithm_runs_from_the_wheel_with_no_checkout(unpacked, run):
    arguments = run.arguments(tuning_ruleset="self")
    subprocess.run([sys.executable, "-m", "algoperf", "run", *arguments], cwd=unpacked, check=True)
    (meta_data,) = run.root.rglob("meta_data_0.json")
    assert str(unpacked / "algoperf" / "_algorithms") in meta_data.read_text()
    assert '"git_commit_hash": "unknown"' in meta_data.read_text()


@pytest.mark.full
def test_with_no_compiler_it_still_installs_and_says_what_is_missing(tmp_path, run, imagenet):
    site = build_and_unpack(tmp_path, CC="no-such-compiler")
    flags = {"workload": "imagenet_vit", "workload_config": "tiny", "global_batch_size": 4}
    # With -S, Python cannot fall back on the checkout's kernel through its editable install.
    python, path = (
        [sys.executable, "-S", "-m", "algoperf"],
        {"PYTHONPATH": sysconfig.get_path("purelib")},
    )
    for arguments in (["run", *run.arguments(data_dir=imagenet, **flags)], ["doctor"]):
        done = subprocess.run(
            python + arguments,
            cwd=site,
            env=os.environ | path,
            capture_output=True,
            text=True,
            check=True,
        )
        assert "apt install gcc libjpeg-dev" in done.stdout + done.stderr
    (meta_data,) = run.root.rglob("meta_data_0.json")
    assert '"input.decoder": "pillow"' in meta_data.read_text()
